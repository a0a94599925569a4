"""Each derivative against autograd, and each loss against its paper."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from sb3_td3x.algorithm import losses
from sb3_td3x.algorithm.update import squared_error

errors = st.builds(
    lambda seed, critics, size, scale: np.random.default_rng(seed).normal(0, scale, (critics, size)),
    st.integers(0, 99),
    st.integers(1, 3),
    st.integers(1, 9),
    st.sampled_from([0.3, 3, 300]),
)


def huber(errors):
    return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")


def under_priorities(errors):
    """LAP's loss, in expectation over its own draws."""
    priorities = errors.detach().abs().amax(0).clamp(min=1) ** 0.4
    return (huber(errors) * priorities / priorities.sum()).sum()


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (squared_error, lambda errors: errors.square().mean(1).sum()),
        (losses.lap, lambda errors: huber(errors).mean(1).sum()),
        (losses.pal, under_priorities),
        (lambda _, errors: losses.mean_square(errors, 3), lambda errors: 3 * errors.square().mean()),
    ],
)
@given(errors=errors)
def test_loss_and_derivative_match_autograd(xp, loss, reference, errors):
    tensor = torch.tensor(errors, requires_grad=True)
    expected = reference(tensor)
    expected.backward()
    value, gradient = loss(xp, xp.asarray(errors))
    assert float(value) == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, tensor.grad, atol=1e-12)


def test_priorities_worked_by_hand():
    assert losses.priorities(np, np.array([[0.2, -32, 1e9], [0, 5, 0]])).tolist() == pytest.approx([1, 4, 100])
