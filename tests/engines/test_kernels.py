"""Holds the kernels to NumPy, with guard values around every buffer. ``test_portability`` runs it again."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from numba import njit
from torch import nn

from sb3_td3x.engines.compiled import workspace
from sb3_td3x.engines.compiled.kernels.elementwise import apply_curve
from sb3_td3x.engines.compiled.kernels.memory import Matrix
from sb3_td3x.engines.compiled.kernels.records import ELU, TANH
from sb3_td3x.engines.compiled.networks import CompiledCritics
from sb3_td3x.engines.compiled.support import Layer, Mlps, Trainable

GUARD = np.uint32(0x7FC0BEEF)  # A NaN, so that reading it spoils the result as surely as writing over it shows.
MARGIN = 512


class Guarded:
    def __init__(self):
        self.blocks = []

    def allocate(self, size):
        self.blocks.append(np.full(size + 2 * MARGIN, GUARD))
        inside = self.blocks[-1][MARGIN:-MARGIN].view(np.float32)
        inside[:] = 0
        return inside

    def tensor(self, values):
        inside = self.allocate(values.size).reshape(values.shape)
        inside[...] = values
        return nn.Parameter(torch.from_numpy(inside))

    def intact(self):
        return all((block[:MARGIN] == GUARD).all() and (block[-MARGIN:] == GUARD).all() for block in self.blocks)


@pytest.fixture
def memory(monkeypatch):
    guarded = Guarded()
    monkeypatch.setattr(workspace, "allocate", guarded.allocate)
    for name, value in {"LEAST_PRODUCTS": 1, "LEAST_ROWS": 1, "CORES": 8}.items():  # Share out even the least work.
        monkeypatch.setattr(workspace, name, value)
    return guarded


def make_critics(memory, rng, n_features, n_actions, hidden, count, activation, shift, epsilon, **adam):
    """``shift`` moves the hidden biases, and with them the share of zeros."""
    sizes = [n_features + n_actions, *hidden, 1]

    def layer(n_in, n_out, activation):
        weight, bias = rng.normal(size=(n_out, n_in)) / np.sqrt(n_in), rng.normal(size=n_out) / 4
        bias += shift if activation else 0
        return Layer(memory.tensor(weight), memory.tensor(bias), activation, epsilon if activation else None)

    def mlps():
        shapes = list(zip(sizes, sizes[1:], [activation] * len(hidden) + [None], strict=False))
        return Mlps({None: (n_features,)}, [[layer(*shape) for shape in shapes] for _ in range(count)])

    online = mlps()
    return CompiledCritics(Trainable(online, mlps(), torch.optim.Adam(online.parameters(), **adam)))


def array(tensor):
    return tensor.detach().numpy().astype(np.float64)


def elu(values):
    return np.maximum(values, 0) + np.expm1(np.minimum(values, 0))


def reference(network, inputs, gradient):
    """In float64: the values, the gradients of the parameters and of the inputs, and the rows far from ReLU's kink."""
    outputs, clear = [inputs.astype(np.float64)], np.ones(len(inputs), bool)
    norms = []
    for weight, bias, activation, epsilon in network:
        sums, gain = outputs[-1] @ array(weight).T + array(bias), None
        if epsilon:
            gain = (sums.var(axis=1, keepdims=True) + epsilon) ** -0.5
            sums = (sums - sums.mean(axis=1, keepdims=True)) * gain
        norms.append((sums, gain))
        clear &= (np.abs(sums) > 1e-5).all(axis=1)
        outputs.append(
            {None: sums, nn.ReLU: np.maximum(sums, 0), nn.Tanh: np.tanh(sums), nn.ELU: elu(sums)}[activation]
        )
    gradients, gradient = [], gradient[:, None].astype(np.float64)
    layers = list(zip(network, outputs, outputs[1:], norms, strict=False))
    for (weight, _, activation, epsilon), below, above, (z, gain) in reversed(layers):
        slopes = {None: 1, nn.ReLU: above > 0, nn.Tanh: 1 - above**2, nn.ELU: np.exp(np.minimum(z, 0))}
        gradient = gradient * slopes[activation]
        if epsilon:
            mean, along = (values.mean(axis=1, keepdims=True) for values in (gradient, gradient * z))
            gradient = gain * (gradient - mean - z * along)
        gradients[:0] = [gradient.T @ below, gradient.sum(axis=0)]
        gradient = gradient @ array(weight)
    return outputs[-1][:, 0], gradients, gradient, clear


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5 * max(np.abs(expected).max(), 0.1))


shapes = st.fixed_dictionaries(
    {
        "n_features": st.integers(1, 140),
        "n_actions": st.integers(1, 35),
        "hidden": st.lists(st.integers(1, 270), max_size=3),
        "count": st.integers(1, 3),
        "activation": st.sampled_from([nn.ReLU, nn.ReLU, nn.Tanh, nn.ELU]),
        "shift": st.sampled_from([-1.0, 0.0, 2.0]),
        "epsilon": st.sampled_from([None, None, 0.01]),
    }
)
DEFAULT = {"n_features": 17, "n_actions": 6, "hidden": [400, 300], "count": 2, "activation": nn.ReLU, "shift": 0.0}
DEFAULT["epsilon"] = None
NORMALIZED = DEFAULT | {"epsilon": 1e-5}


def make_inputs(rng, rows, shape):
    inputs = rng.standard_normal((rows, shape["n_features"] + shape["n_actions"]), np.float32)
    inputs *= rng.random(inputs.shape) < 0.7
    return inputs, np.split(inputs, [shape["n_features"]], axis=1)


def check_passes(memory, shape, rows, threads):
    torch.set_num_threads(threads)
    rng = np.random.default_rng(rows)
    critics = make_critics(memory, rng, **shape, lr=0.0)
    online, targets, _ = critics.trainable
    inputs, split = make_inputs(rng, rows, shape)
    gradient = rng.standard_normal((shape["count"], rows), np.float32)
    gradient *= [reference(network, inputs, gradient[0])[3] for network in online.networks]
    expected = [reference(network, inputs, row) for network, row in zip(online.networks, gradient, strict=True)]

    assert_close(critics.evaluate_target(*split), [reference(net, inputs, gradient[0])[0] for net in targets.networks])
    assert_close(critics.evaluate(*split), [values for values, *_ in expected])
    critics.descend(gradient)
    for found, wanted in zip(critics.gradients, [part for _, parts, *_ in expected for part in parts], strict=True):
        assert_close(found, wanted)
    assert_close(critics.evaluate_one(shape["count"] - 1, *split), expected[-1][0])
    assert_close(critics.action_gradient(gradient[-1]), expected[-1][2][:, shape["n_features"] :])
    critics.move_target(0.5)
    assert memory.intact()


@given(shape=shapes, rows=st.integers(1, 150), threads=st.integers(1, 5))
@example(shape=DEFAULT, rows=1100, threads=2)
@example(shape=NORMALIZED, rows=600, threads=3)
@example(shape=NORMALIZED | {"activation": nn.ELU}, rows=3, threads=1)
def test_passes_match_numpy(memory, shape, rows, threads):
    check_passes(memory, shape, rows, threads)


def test_every_strip_width_matches_numpy(memory):
    for width in range(3, 140, 4):
        check_passes(memory, DEFAULT | {"hidden": [70, width, 70], "count": 1, "shift": -0.7}, rows=37, threads=1)


@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": True}])
def test_adam_and_polyak_match_torch(memory, decay):
    rng, shape = np.random.default_rng(0), DEFAULT | {"hidden": [37, 21]}
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, **decay}
    critics = make_critics(memory, rng, **shape, **settings)
    copies = [parameter.detach().clone() for parameter in critics.parameters]
    optimizer = torch.optim.Adam(copies, **settings)
    for _ in range(5):
        critics.descend(critics.evaluate(*make_inputs(rng, 9, shape)[1]))
        for copy, gradient in zip(copies, critics.gradients, strict=True):
            copy.grad = torch.tensor(gradient)
        optimizer.step()
    torch.testing.assert_close(critics.parameters, copies, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(critics.trainable.optimizer.state_dict()["state"], optimizer.state_dict()["state"])

    targets = critics.trainable.targets.parameters()
    expected = [0.7 * target + 0.3 * source for target, source in zip(targets, critics.parameters, strict=True)]
    critics.move_target(0.3)
    torch.testing.assert_close(targets, expected)
    assert memory.intact()


@given(shape=shapes, rows=st.integers(1, 150))
@example(shape=DEFAULT, rows=256)
@example(shape=NORMALIZED, rows=100)
def test_results_do_not_depend_on_the_number_of_threads(memory, shape, rows):
    def train(threads):
        torch.set_num_threads(threads)
        rng = np.random.default_rng(0)
        critics, split = make_critics(memory, rng, **shape), make_inputs(rng, rows, shape)[1]
        for _ in range(2):
            critics.descend(critics.evaluate(*split))
            critics.move_target(0.1)
        return [critics.evaluate_target(*split), critics.action_gradient(critics.evaluate_one(0, *split))]

    alone = train(1)
    for threads in (2, 3, 8):
        np.testing.assert_equal(train(threads), alone)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("value", [0.0, np.inf, -np.inf, np.nan])
def test_blank_and_diverged_networks_give_what_torch_gives(memory, activation, value):
    rng, shape = np.random.default_rng(0), DEFAULT | {"hidden": [70, 50], "activation": activation}
    critics = make_critics(memory, rng, **shape)
    for parameter in critics.parameters:
        parameter.data.fill_(value)
    values = critics.evaluate(*make_inputs(rng, 40, shape)[1])
    critics.descend(values)
    critics.move_target(0.1)
    np.testing.assert_equal(values, 0.0 if value == 0 else np.nan)
    assert memory.intact()


@pytest.mark.parametrize(("activation", "function"), [(TANH, np.tanh), (ELU, elu)])
def test_curve_is_within_three_units_in_the_last_place(activation, function):
    inputs = np.concatenate(
        [np.linspace(-25, 12, 200_000), *[sign * np.geomspace(1e-30, 1e30, 1000) for sign in (1, -1)]]
    )
    inputs = np.append(inputs, [0, -np.inf] * 4 + [np.inf, np.nan] * 4).astype(np.float32)
    found, expected = inputs.copy(), function(inputs.astype(np.float64))
    njit(lambda matrix, kind: apply_curve(matrix, kind))(Matrix(found.ctypes.data, 1, len(found), 0, 4), activation)
    np.testing.assert_equal(found[-16:], expected[-16:])
    found, expected = found[:-16], expected[:-16]
    assert (np.abs(found - expected) <= 3 * np.spacing(np.abs(expected).astype(np.float32))).all()
    assert found.min() == -1
