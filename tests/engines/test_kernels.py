"""Holds the kernels to NumPy, with guard values around every buffer. ``test_portability`` runs it again."""

from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from sb3_td3x.engines.compiled.stack import Call, Stack
from sb3_td3x.engines.compiled.support import Layer, Mlps, Trainable


def make_stack(memory, rng, n_features, n_actions, hidden, n_out, count, activation, shift, epsilon, **adam):
    """``shift`` moves the hidden biases, and with them the share of zeros."""
    sizes = [n_features + n_actions, *hidden, n_out]

    def layer(n_in, n_out, activation):
        weight, bias = rng.normal(size=(n_out, n_in)) / np.sqrt(n_in), rng.normal(size=n_out) / 4
        bias += shift if activation else 0
        norm = epsilon if activation else None
        return Layer(memory.tensor(weight), memory.tensor(bias), n_in, n_out, activation, norm)

    def mlps():
        shapes = list(zip(sizes, sizes[1:], [activation] * len(hidden) + [None], strict=False))
        return Mlps([[layer(*shape) for shape in shapes] for _ in range(count)], n_features, {None: (n_features,)})

    online = mlps()
    return Stack(Trainable(online, mlps(), torch.optim.Adam(online.parameters(), **adam)))


def evaluate(stack, blocks, of_target=False):
    """The outputs, of shape (networks, rows, outputs). Gradients reach the weights and the last block."""
    call = Call(stack, range(len(stack.tables.mlps.networks)), of_target, blocks, normalizes=False)
    return torch.stack(call.outputs() if of_target else call.track(stack.tables.parameters, blocks[-1:]))


def move_targets(stack, tau):
    tau = torch.tensor(tau)
    stack.run(stack.tables.move_layers(tau.data_ptr()))


def array(tensor):
    return tensor.detach().numpy().astype(np.float64)


def elu(values):
    return np.maximum(values, 0) + np.expm1(np.minimum(values, 0))


def reference(network, inputs, gradient):
    """In float64: the values, the gradients of the parameters and of the inputs, and the rows far from ReLU's kink."""
    outputs, clear = [inputs.astype(np.float64)], np.ones(len(inputs), bool)
    norms = []
    for weight, bias, _, _, activation, epsilon in network:
        sums, gain = outputs[-1] @ array(weight).T + array(bias), None
        if epsilon:
            gain = (sums.var(axis=1, keepdims=True) + epsilon) ** -0.5
            sums = (sums - sums.mean(axis=1, keepdims=True)) * gain
        norms.append((sums, gain))
        clear &= (np.abs(sums) > 1e-5).all(axis=1)
        outputs.append(
            {None: sums, nn.ReLU: np.maximum(sums, 0), nn.Tanh: np.tanh(sums), nn.ELU: elu(sums)}[activation]
        )
    gradients, gradient = [], gradient.astype(np.float64)
    layers = list(zip(network, outputs, outputs[1:], norms, strict=False))
    for (weight, *_, activation, epsilon), below, above, (z, gain) in reversed(layers):
        slopes = {None: 1, nn.ReLU: above > 0, nn.Tanh: 1 - above**2, nn.ELU: np.exp(np.minimum(z, 0))}
        gradient = gradient * slopes[activation]
        if epsilon:
            mean, along = (values.mean(axis=1, keepdims=True) for values in (gradient, gradient * z))
            gradient = gain * (gradient - mean - z * along)
        gradients[:0] = [gradient.T @ below, gradient.sum(axis=0)]
        gradient = gradient @ array(weight)
    return outputs[-1], gradients, gradient, clear


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5 * max(np.abs(expected).max(), 0.1))


shapes = st.fixed_dictionaries(
    {
        "n_features": st.integers(1, 140),
        "n_actions": st.integers(1, 35),
        "hidden": st.lists(st.integers(1, 270), max_size=3),
        "n_out": st.sampled_from([1, 1, 2, 6, 17, 51]),
        "count": st.integers(1, 3),
        "activation": st.sampled_from([nn.ReLU, nn.ReLU, nn.Tanh, nn.ELU]),
        "shift": st.sampled_from([-1.0, 0.0, 2.0]),
        "epsilon": st.sampled_from([None, None, 0.01]),
    }
)
DEFAULT = {"n_features": 17, "n_actions": 6, "hidden": [400, 300], "count": 2, "activation": nn.ReLU, "shift": 0.0}
DEFAULT |= {"n_out": 1, "epsilon": None}
NORMALIZED = DEFAULT | {"epsilon": 1e-5}


def make_inputs(rng, rows, shape):
    inputs = rng.standard_normal((rows, shape["n_features"] + shape["n_actions"]), np.float32)
    inputs *= rng.random(inputs.shape) < 0.7
    features, actions = torch.from_numpy(inputs).split([shape["n_features"], shape["n_actions"]], dim=1)
    return inputs, [features, actions.clone().requires_grad_()]


def check_passes(memory, shape, rows, threads, calls=1):
    torch.set_num_threads(threads)
    rng = np.random.default_rng(rows)
    stack = make_stack(memory, rng, **shape, lr=0.0)
    online, targets = stack.tables.trainable[:2]
    loss, totals = 0, [0] * len(online.parameters())
    for _ in range(calls):
        inputs, blocks = make_inputs(rng, rows, shape)
        gradient = rng.standard_normal((shape["count"], rows, shape["n_out"]), np.float32)
        gradient *= [reference(network, inputs, gradient[0])[3][:, None] for network in online.networks]
        expected = (reference(net, inputs, row) for net, row in zip(online.networks, gradient, strict=True))
        values, of_weights, of_inputs, _ = zip(*expected, strict=True)
        totals = [total + part for total, part in zip(totals, chain(*of_weights), strict=True)]

        assert_close(
            evaluate(stack, blocks, True), [reference(net, inputs, gradient[0])[0] for net in targets.networks]
        )
        assert_close(array(outputs := evaluate(stack, blocks)), values)
        term = (outputs * torch.from_numpy(gradient)).sum()
        (of_actions,) = torch.autograd.grad(term, blocks[-1], retain_graph=True)
        assert_close(of_actions, sum(of_inputs)[:, shape["n_features"] :])
        loss += term
    stack.descend(loss)
    for parameter, total in zip(online.parameters(), totals, strict=True):
        assert_close(parameter.grad, total)
    move_targets(stack, 0.5)


@given(shape=shapes, rows=st.integers(1, 150), threads=st.integers(1, 5), calls=st.integers(1, 3))
@example(shape=DEFAULT, rows=1100, threads=2, calls=1)
@example(shape=NORMALIZED, rows=600, threads=3, calls=2)
@example(shape=NORMALIZED | {"activation": nn.ELU}, rows=3, threads=1, calls=1)
def test_passes_match_numpy(memory, shape, rows, threads, calls):
    check_passes(memory, shape, rows, threads, calls)


def test_every_strip_width_matches_numpy(memory):
    for width in range(3, 180, 4):
        check_passes(memory, DEFAULT | {"hidden": [70, width, 70], "count": 1, "shift": -0.7}, rows=37, threads=1)


@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": True}])
def test_adam_and_polyak_match_torch(memory, decay):
    rng, shape = np.random.default_rng(0), DEFAULT | {"hidden": [37, 21]}
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, **decay}
    stack = make_stack(memory, rng, **shape, **settings)
    parameters, targets = stack.tables.parameters, stack.tables.targets
    copies = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.Adam(copies, **settings)
    for _ in range(5):
        stack.descend(evaluate(stack, make_inputs(rng, 9, shape)[1]).square().sum())
        for copy, parameter in zip(copies, parameters, strict=True):
            copy.grad = parameter.grad.clone()
        optimizer.step()
    torch.testing.assert_close(parameters, copies, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(stack.tables.optimizer.state_dict()["state"], optimizer.state_dict()["state"])

    expected = [0.7 * target + 0.3 * source for target, source in zip(targets, parameters, strict=True)]
    move_targets(stack, 0.3)
    torch.testing.assert_close(targets, expected)


@given(shape=shapes, rows=st.integers(1, 150))
@example(shape=DEFAULT, rows=256)
@example(shape=NORMALIZED, rows=100)
def test_results_do_not_depend_on_the_number_of_threads(memory, shape, rows):
    def train(threads, beside_torch=False):
        torch.set_num_threads(threads)
        rng = np.random.default_rng(0)
        stack, blocks = make_stack(memory, rng, **shape), make_inputs(rng, rows, shape)[1]
        stack.beside_torch = beside_torch
        for _ in range(2):
            stack.descend(evaluate(stack, blocks).square().sum())
            move_targets(stack, 0.1)
        (of_actions,) = torch.autograd.grad(evaluate(stack, blocks)[0].sum(), blocks[-1])
        return [array(evaluate(stack, blocks, of_target=True)), array(of_actions)]

    alone = train(1)
    for team in ((2,), (3,), (8,), (2, True)):
        np.testing.assert_equal(train(*team), alone)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("value", [0.0, np.inf, -np.inf, np.nan])
def test_blank_and_diverged_networks_give_what_torch_gives(memory, activation, value):
    rng, shape = np.random.default_rng(0), DEFAULT | {"hidden": [70, 50], "activation": activation}
    stack = make_stack(memory, rng, **shape)
    for parameter in stack.tables.parameters:
        parameter.data.fill_(value)
    values = evaluate(stack, make_inputs(rng, 40, shape)[1])
    stack.descend(values.square().sum())
    move_targets(stack, 0.1)
    np.testing.assert_equal(array(values), 0.0 if value == 0 else np.nan)


@pytest.mark.parametrize(("activation", "function"), [(nn.Tanh, np.tanh), (nn.ELU, elu)])
def test_curve_is_within_three_units_in_the_last_place(memory, activation, function):
    inputs = np.concatenate(
        [np.linspace(-25, 12, 200_000), *[sign * np.geomspace(1e-30, 1e30, 1000) for sign in (1, -1)]]
    )
    inputs = np.append(inputs, [0, -np.inf] * 4 + [np.inf, np.nan] * 4).astype(np.float32)
    identity = Mlps([[Layer(memory.tensor(np.ones((1, 1))), memory.tensor(np.zeros(1)), 1, 1, activation)]], 1, None)
    stack = Stack(Trainable(identity, identity, torch.optim.Adam(identity.parameters())))
    found = evaluate(stack, [torch.from_numpy(inputs)[:, None]], of_target=True).numpy().ravel()
    expected = function(inputs.astype(np.float64))
    np.testing.assert_equal(found[-16:], expected[-16:])
    found, expected = found[:-16], expected[:-16]
    assert (np.abs(found - expected) <= 3 * np.spacing(np.abs(expected).astype(np.float32))).all()
    assert found.min() == -1
