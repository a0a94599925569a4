"""Holds the convolutions to torch's, in float64. ``test_portability`` runs it again."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from sb3_td3x.engines.compiled.convolution import KernelLayers

pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


def results(layer, images, create_graph=False):
    outputs = layer(images := images.detach().requires_grad_())
    slopes = torch.autograd.grad(
        outputs.relu().square().sum(), [images, *layer.parameters()], create_graph=create_graph
    )
    return [outputs, *slopes]


def assert_as_in_torch(layer, images, compute=results):
    with KernelLayers():
        found = compute(layer, images)
    for ours, theirs in zip(found, compute(layer.double(), images.double()), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-5, atol=2e-5 * theirs.abs().max().item())
    layer.float()
    return found


def is_ours(outputs):
    return "_Layer" in outputs.grad_fn.name()


@given(
    channels=st.sampled_from([16, 32, 48]),
    units=st.sampled_from([16, 32, 64, 176]),
    window=pairs,
    stride=pairs,
    margins=st.tuples(st.integers(0, 12), st.integers(0, 12)),
    count=st.integers(1, 9),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
@example(channels=3, units=32, window=(8, 8), stride=(4, 4), margins=(57, 50), count=5, layout=torch.contiguous_format)
@example(channels=1, units=32, window=(8, 8), stride=(4, 4), margins=(28, 28), count=2, layout=torch.channels_last)
def test_convolution_and_its_gradients_match_torch_on_any_number_of_threads(
    memory, channels, units, window, stride, margins, count, layout
):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    values = torch.randn(count, channels, *np.add(window, margins)).relu()
    images = memory.tensor(values.numpy()).contiguous(memory_format=layout)
    alone = assert_as_in_torch(layer := nn.Conv2d(channels, units, window, stride), images)
    assert is_ours(alone[0])
    torch.set_num_threads(2)
    with KernelLayers():
        torch.testing.assert_close(results(layer, images), alone, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_linear_layer_matches_torch(memory, rows):
    torch.manual_seed(0)
    assert is_ours(assert_as_in_torch(nn.Linear(1024, 512), torch.randn(rows, 1024).relu())[0])


def test_second_derivative_matches_torch():
    def second(layer, images):
        return torch.autograd.grad(results(layer, images, create_graph=True)[1].square().sum(), [*layer.parameters()])

    torch.manual_seed(0)
    assert_as_in_torch(nn.Conv2d(16, 16, 3), torch.randn(2, 16, 5, 5), second)
    assert_as_in_torch(nn.Linear(32, 16), torch.randn(5, 32), second)


@pytest.mark.parametrize(
    "changes",
    [{"padding": 1}, {"dilation": 2}, {"groups": 2}, {"bias": False}, {"out_channels": 20}, {"in_channels": 3}],
)
def test_other_convolutions_are_left_to_torch(changes):
    layer = nn.Conv2d(**{"in_channels": 32, "out_channels": 32, "kernel_size": 3} | changes)
    assert not is_ours(assert_as_in_torch(layer, torch.randn(2, layer.in_channels, 6, 6))[0])


@pytest.mark.parametrize("shape", [(1, 32, 5, 5), (1, 16, 2, 5)])
def test_images_that_do_not_fit_get_torchs_error(shape):
    with KernelLayers(), pytest.raises(RuntimeError, match=r"channels|size"):
        nn.Conv2d(16, 16, 3)(torch.zeros(shape))
