"""Torch's operations in terms of simpler ones, down to those that the kernels have. The recorder runs these as it
runs a procedure. An entry gives NotImplemented for the case that the kernels have themselves.
"""

import math
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)  # A loss's reduction.
MOST_PRODUCTS = 2**18  # In a matrix product, which is written out in full.

type Axes = list[int] | None


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _spread(gradient: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (gradient / slopes.numel() if reduction == MEAN else gradient)


def _huber(x: Tensor, y: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    errors = x - y
    slopes = errors.clamp(-delta, delta)
    return _reduced(slopes * (errors - 0.5 * slopes), reduction)


def _huber_backward(gradient: Tensor, x: Tensor, y: Tensor, reduction: int, delta: float) -> Tensor:
    return _spread(gradient, (x - y).clamp(-delta, delta), reduction)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or not isinstance(x, Tensor):
        return NotImplemented
    short = {1: x.clone, 2: lambda: x * x, 3: lambda: x * x * x, 0.5: x.sqrt, -1: lambda: 1 / x}
    return short[exponent]() if exponent in short else NotImplemented


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    if low is None or high is None:
        return x.clamp_max(high) if low is None else x.clamp_min(low)
    return NotImplemented


def _mean(x: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    total = x.sum(axes, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _variance(x: Tensor, axes: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    total = (x - _mean(x, axes, True)).square().sum(axes, keepdim)
    return total / max(x.numel() // total.numel() - (1 if correction is None else correction), 0)


def _norm(x: Tensor, order: float = 2, axes: Axes = None, keepdim: bool = False, *, dtype: None = None) -> Any:
    if order not in (1, 2) or dtype is not None:
        return NotImplemented
    return x.abs().sum(axes, keepdim) if order == 1 else x.square().sum(axes, keepdim).sqrt()


def _extreme(reduce: Callable[..., Tensor]) -> Callable[..., Any]:
    def extreme(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Any:
        """``x.max()``, or ``x.max(axis)`` with the first place that has it."""
        if axis is None:
            return reduce(x)
        values, length = reduce(x, axis, True), x.shape[axis]
        numbers = torch.arange(length).view(length, *[1] * (x.ndim - 1 - axis % x.ndim))
        places = torch.where((x == values) | (x != x), numbers, length).amin(axis, keepdim)
        return values if keepdim else values.squeeze(axis), places

    return extreme


def _place_of(extreme: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda x, axis=None, keepdim=False: extreme(x.flatten() if axis is None else x, axis or 0, keepdim)[1]


def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Any:
    if len({(one.dtype, one.ndim) for one in tensors}) > 1:
        return NotImplemented
    shape, lengths = list(tensors[0].shape), [one.shape[axis] for one in tensors]
    shape[axis] = sum(lengths)
    out = tensors[0].new_empty(shape)
    for place, values in zip(out.split(lengths, axis), tensors, strict=True):
        place.copy_(values)
    return out


def _embedded(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(gradient: Tensor, shape: Sequence[int], *where: int) -> Tensor:
        view(out := gradient.new_zeros(shape), *where).copy_(gradient)
        return out

    return backward


def _along(indices: Tensor, axis: int, like: Sequence[int]) -> Tensor:
    """A list of places on one axis, as the indices that ``gather`` and ``scatter`` take."""
    shape = [len(indices) if place == axis % len(like) else length for place, length in enumerate(like)]
    return indices.view(-1, *[1] * (len(like) - 1 - axis % len(like))).expand(shape).long()


def _tiled(x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = [number for pair in zip(counts, x.shape, strict=True) for number in pair]
    return x[(None, slice(None)) * x.ndim].expand(pairs).clone().view([*map(mul, counts, x.shape, strict=True)])


def _product(a: Tensor, b: Tensor) -> Any:
    return (a[:, None] * b.T).sum(2) if a.numel() * b.shape[1] <= MOST_PRODUCTS else NotImplemented


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _log_sum_exp(x: Tensor, axes: Axes, keepdim: bool = False) -> Tensor:
    top = x.amax(axes or (), True)
    top = torch.where(top.abs() == math.inf, 0, top)
    sums = (x - top).exp().sum(axes, keepdim)
    return sums.log() + top.view_as(sums)


def _softmax(x: Tensor, axis: int, _half_to_float: bool) -> Tensor:
    powers = (x - x.amax(axis, True)).exp()
    return powers / powers.sum(axis, True)


def _log_softmax(x: Tensor, axis: int, _half_to_float: bool) -> Tensor:
    shifted = x - x.amax(axis, True)
    return shifted - shifted.exp().sum(axis, True).log()


def _both(a: Tensor, b: Tensor) -> Any:
    return torch.minimum(a, b) if a.dtype == b.dtype == torch.bool else NotImplemented


def _either(a: Tensor, b: Tensor) -> Any:
    return torch.maximum(a, b) if a.dtype == b.dtype == torch.bool else NotImplemented


LOWERINGS: dict[Any, Callable[..., Any]] = {
    # Arithmetic.
    aten.add: lambda a, b, alpha=1: NotImplemented if alpha == 1 else a + alpha * b,
    aten.sub: lambda a, b, alpha=1: NotImplemented if alpha == 1 else a - alpha * b,
    aten.rsub: lambda a, b, alpha=1: aten.sub.Tensor(b, a, alpha=alpha),
    aten.neg: lambda x: x * -1,
    aten.reciprocal: lambda x: aten.div.Tensor(1.0, x),
    aten.rsqrt: lambda x: 1 / x.sqrt(),
    aten.pow: _power,
    aten.ceil: lambda x: -(-x).floor(),
    aten.trunc: lambda x: x.sign() * x.abs().floor(),
    aten.sign: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.sgn: lambda x: x.sign(),
    aten.clamp: _clamp,
    aten.lerp: lambda a, b, weight: a + weight * (b - a),
    aten.addcmul: lambda x, a, b, value=1: x + value * a * b,
    aten.mm: _product,
    aten.mv: lambda matrix, vector: (matrix * vector).sum(1),
    aten.dot: lambda a, b: (a * b).sum(),
    # Comparisons and choices.
    aten.gt: lambda a, b: torch.as_tensor(b) < a,
    aten.ge: lambda a, b: torch.as_tensor(b) <= a,
    aten.ne: lambda a, b: (a == b) == 0,
    aten.isnan: lambda x: x != x,
    aten.logical_not: lambda x: x == 0,
    aten.logical_and: lambda a, b: _both(a.bool(), b.bool()),
    aten.logical_or: lambda a, b: _either(a.bool(), b.bool()),
    aten.bitwise_not: lambda x: x == 0 if x.dtype == torch.bool else NotImplemented,
    aten.bitwise_and: _both,
    aten.bitwise_or: _either,
    aten.masked_fill: lambda x, mask, value: torch.where(mask, value, x),
    # Activations.
    aten.relu: lambda x: x.clamp_min(0),
    aten.threshold_backward: lambda gradient, x, threshold: torch.where(x <= threshold, 0, gradient),
    aten.tanh_backward: lambda gradient, y: gradient * (1 - y * y),
    aten.sigmoid: lambda x: 1 / (1 + (-x).exp()),
    aten.sigmoid_backward: lambda gradient, y: gradient * y * (1 - y),
    aten.softplus: _softplus,
    aten.softplus_backward: lambda g, x, beta, limit: torch.where(x * beta > limit, g, g * (x * beta).sigmoid()),
    aten._softmax: _softmax,
    aten._softmax_backward_data: lambda g, y, axis, _: y * (g - (g * y).sum(axis, True)),
    aten._log_softmax: _log_softmax,
    aten._log_softmax_backward_data: lambda g, y, axis, _: g - y.exp() * g.sum(axis, True),
    # Reductions and losses.
    aten.mean: _mean,
    aten.var: _variance,
    aten.std: lambda *arguments, **options: _variance(*arguments, **options).sqrt(),
    aten.linalg_vector_norm: _norm,
    aten.logsumexp: _log_sum_exp,
    aten.max: _extreme(torch.amax),
    aten.min: _extreme(torch.amin),
    aten.argmax: _place_of(_extreme(torch.amax)),
    aten.argmin: _place_of(_extreme(torch.amin)),
    aten.mse_loss: lambda x, y, reduction=MEAN: _reduced((x - y).square(), reduction),
    aten.mse_loss_backward: lambda gradient, x, y, reduction: _spread(2 * gradient, x - y, reduction),
    aten.huber_loss: _huber,
    aten.huber_loss_backward: _huber_backward,
    aten.smooth_l1_loss: lambda x, y, how=MEAN, beta=1.0: _huber(x, y, how, beta) / beta if beta else NotImplemented,
    aten.smooth_l1_loss_backward: lambda gradient, x, y, how, beta: _huber_backward(gradient / beta, x, y, how, beta),
    # Moving values about.
    aten.cat: _cat,
    aten.stack: lambda tensors, axis=0: _cat([one.unsqueeze(axis) for one in tensors], axis),
    aten.repeat: lambda x, counts: _tiled(x[(None,) * (len(counts) - x.ndim)], counts),
    aten.zero: torch.zeros_like,
    aten._efficientzerotensor: aten.zeros,
    aten.fill: lambda x, value: torch.empty_like(x).copy_(value),
    aten.slice_backward: _embedded(aten.slice),
    aten.select_backward: _embedded(aten.select),
    aten.index_select: lambda x, axis, indices: x.gather(axis, _along(indices, axis, x.shape)),
    aten.index_add: lambda x, axis, at, values, alpha=1: x.scatter_add(axis, _along(at, axis, x.shape), alpha * values),
}
