"""Holds the replay of each operation to NumPy or to torch. ``test_portability`` runs it again."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from sb3_td3x.engines import UnsupportedError
from sb3_td3x.engines.compiled.kernels.arithmetic import Function
from sb3_td3x.engines.compiled.lowering import LOWERINGS
from sb3_td3x.engines.compiled.recorder import FUNCTIONS, Recorder

pytestmark = pytest.mark.usefixtures("memory")


def replayed(function, *arrays):
    """The function is recorded on other values, so one that was frozen into the recording shows."""

    def procedure(inputs):
        return dict(enumerate(result if isinstance(result := function(*inputs), tuple) else [result]))

    recording = Recorder().record(procedure, [np.full(array.shape, 0.25) for array in arrays])
    for _ in range(2):  # The second starts from what the first left in the temporaries.
        for place, array in zip(recording.inputs, arrays, strict=True):
            place[...] = array
        for stage in recording.stages:
            stage.run()
    return list(recording.outputs.values())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def unary(function):
    return lambda a, _: function(a)


KERNELS = {  # Torch's way to reach each kernel, and its NumPy version.
    Function.ADD: (torch.add, np.add),
    Function.SUBTRACT: (torch.sub, np.subtract),
    Function.MULTIPLY: (torch.mul, np.multiply),
    Function.DIVIDE: (torch.div, np.divide),
    Function.MAXIMUM: (torch.maximum, np.maximum),
    Function.MINIMUM: (torch.minimum, np.minimum),
    Function.LESS: (torch.lt, np.less),
    Function.AT_MOST: (torch.le, np.less_equal),
    Function.EQUAL: (torch.eq, np.equal),
    Function.POWER: (torch.pow, np.power),
    Function.WHERE: (lambda a, b: torch.where(a < 0, a, b), lambda a, b: np.where(a < 0, a, b)),
    Function.CLAMP: (lambda a, b: a.clamp(b, b + 1), lambda a, b: np.clip(a, b, b + 1)),
} | {
    Function[name.upper()]: (unary(getattr(torch, name)), unary(getattr(np, name)))
    for name in ("abs", "sqrt", "floor", "tanh", "exp", "log", "log1p", "expm1", "sin", "cos", "round")
}
EDGES = np.float32([0, 1, -1, 0.5, 1.5, 2.5, 88, -80, 200, -200, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("function", Function)
@pytest.mark.parametrize("threads", [1, 3])
def test_function_matches_numpy(function, threads):
    torch.set_num_threads(threads)
    edges = np.meshgrid(EDGES, EDGES)
    a, b = (np.append(3 * normal(1500, seed=seed), edges[seed]) for seed in (0, 1))
    in_torch, in_numpy = KERNELS[function]
    with np.errstate(all="ignore"):
        expected = in_numpy(a, b).astype(np.float32)
    np.testing.assert_allclose(replayed(in_torch, a, b)[0], expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("name", ["sum", "amax", "amin"])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("shape", [(5, 3, 2), (40, 1, 19)])
def test_reduction_matches_numpy(name, axes, shape):
    values = normal(*shape)
    for _ in range(2):
        found = replayed(lambda x: getattr(torch, name)(x, axes), values)[0]
        np.testing.assert_allclose(found, getattr(np, name)(values, axes), rtol=1e-5, atol=1e-5)
        values[3, 0, 1] = np.nan


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1:, ::2, 3:],
        lambda x: x.swapaxes(0, 2),
        lambda x: x[:, 2, :17],
        lambda x: x.reshape(2, 3, 5, 5, 7).swapaxes(0, 3).swapaxes(1, 4)[:, 1:, ::2],
    ],
)
def test_copy_matches_numpy(view):
    torch.set_num_threads(2)
    values = normal(6, 5, 35)
    np.testing.assert_equal(replayed(view, values)[0], view(values))


def test_gather_and_scatter_match_numpy():
    table, values, rows = normal(7, 5), normal(7, 9, seed=1), np.arange(7)[:, None]
    indices = np.random.default_rng(0).integers(5, size=(7, 9))
    added, put = table.copy(), table.copy()
    np.add.at(added, (rows, indices), values)
    put[rows, indices[:, :1]] = values[:, :1]

    def function(table, values, indices):
        at = indices.long()
        return table.gather(1, at), table.scatter_add(1, at, values), table.scatter(1, at[:, :1], values[:, :1])

    for found, expected in zip(
        replayed(function, table, values, indices), (table[rows, indices], added, put), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("index", [-1, 5, np.nan])
def test_index_out_of_range_is_an_error(index):
    with pytest.raises(IndexError, match="out of range"):
        replayed(lambda table, at: table.gather(1, at.long()), normal(2, 5), np.float32([[0], [index]]))


def in_place(a, b):
    out = a.clone()
    out[:, 1:] += b[:, :-1]
    out[0].zero_()
    out[1].fill_(b[0, 0])
    return out.mul_(3).clamp_(-2, 2)


def order(a):
    return a.detach()[0].abs().mul(2).long().clamp(max=4)


EXPRESSIONS = {
    "scaled sums": lambda a, b: torch.add(a, b, alpha=2) * torch.sub(a, b, alpha=3) + (1 - a) * -b,
    "powers": lambda a, b: a**2 + a**3 + a**1 + b.abs() ** 0.5 + b**-1 + b.abs() ** 1.7 + 2**a + b.abs().rsqrt(),
    "reciprocal": lambda a, b: a.reciprocal() + 3 / b,
    "rounding": lambda a, b: a.ceil() + a.trunc() * b + a.sign() + a.sgn() + (3 * a).long() + a.bool(),
    "clamps": lambda a, b: a.clamp(min=0.1) + a.clamp(max=b) + b.clamp(-0.5, 0.3) + a.clip(-b.abs(), b.abs()),
    "blends": lambda a, b: a.lerp(b, 0.3) + a.addcmul(a, b, value=2),
    "products": lambda a, b: (a @ b.T).sum(1) + a @ b[0] + a[0] @ b[1],
    "comparisons": lambda a, b: a * (a > b) + b * (a >= 0.2) + (a != b) + a.isnan() + a.masked_fill(b < 0, 2.0),
    "logic": lambda a, b: (
        a * ((a > 0) & (b > 0) | ~(a < 1)) + a.logical_and(b > 0) + (a > 0).logical_or(b > 0).logical_not()
    ),
    "hinge": lambda a, b: torch.relu(a.abs() - b),
    "curves": lambda a, b: a.tanh() + a.sigmoid() * functional.softplus(15 * b) + a.sin() * b.cos() + a.expm1(),
    "softmax": lambda a, b: -(a.softmax(1) * b.log_softmax(1)).sum(1) + a.logsumexp(1),
    "moments": lambda a, b: a.mean(0) + a.var(0) * b.std() + b.var(0, correction=0) + a.mean(),
    "norms": lambda a, b: a.norm(dim=1) + b.norm(p=1) + functional.normalize(a)[:, 0],
    "extremes": lambda a, b: a.max(1).values + b.min(1).values * a.max() + b.amin(1) + a.argmax(1) + b.argmin(),
    "losses": lambda a, b: functional.mse_loss(a, b) + functional.huber_loss(a, b, reduction="none", delta=0.5),
    "smooth l1": lambda a, b: functional.smooth_l1_loss(a, b, beta=0.4, reduction="sum") + functional.l1_loss(a, b),
    "joins": lambda a, b: torch.cat([a, b[:, :2]], 1)[:, 1::2] + torch.stack([a, b])[1, :, :3],
    "repeat": lambda a, b: a.repeat(2, 1, 3) * b[0, 0],
    "selections": lambda a, b: a.index_select(1, order(a)) + b.index_add(1, order(a), a),
    "constants": lambda a, b: a * torch.linspace(-1, 1, 5) + torch.arange(5) * torch.ones_like(b) + torch.tensor(2.0),
    "in place": in_place,
}


def with_gradients(expression):
    def function(a, b):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = expression(a, b)
        return result.detach(), *torch.autograd.grad(result.sin().sum(), (a, b), materialize_grads=True)

    return function


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression_and_its_gradients_match_torch(name):
    function, arrays = with_gradients(EXPRESSIONS[name]), (normal(18, 5), normal(18, 5, seed=1))
    for found, expected in zip(replayed(function, *arrays), function(*map(torch.from_numpy, arrays)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


def test_expressions_reach_every_lowering(monkeypatch):
    seen, dispatch = set(), Recorder._dispatch
    monkeypatch.setattr(Recorder, "_dispatch", lambda *given: seen.add(given[1].overloadpacket) or dispatch(*given))
    for expression in EXPRESSIONS.values():
        replayed(with_gradients(expression), normal(18, 5), normal(18, 5))
    assert not LOWERINGS.keys() - seen
    assert set(FUNCTIONS.values()) == set(Function)


OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: x * x.tolist()[0], "reads a tensor's value"),
        (lambda x: x * x.numpy()[0], "reads a tensor's value"),
        (lambda x: x + torch.randn(3), "torch's generator"),
        (lambda x: x.double() * 2, "float64"),
        (lambda x: x.sort().values, "lack"),
        (lambda x: OUTSIDE.add_(x), "did not make"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_a_reason(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        replayed(function, normal(3))
    assert OUTSIDE.tolist() == [1, 1, 1]
