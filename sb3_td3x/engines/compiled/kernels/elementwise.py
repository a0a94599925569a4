"""Kernels that are plain loops, which LLVM vectorises: activations, sums, Adam and Polyak averaging."""

import math
from typing import Any

import numpy as np
from numba import njit

from sb3_td3x.engines.compiled.kernels.memory import FLOAT, OPTIONS, Matrix, at, floats, kernel, summing_kernel
from sb3_td3x.engines.compiled.kernels.records import ELU, RELU, TANH, settings_at

f32 = np.float32
ROUNDER = f32(1.5 * 2**23 + 127)  # Adding it rounds to a whole n, and leaves the exponent of 2 ** n in the low bits.
LN2_HIGH = f32(0.693359375)  # Few enough bits that its small multiples are exact.
LN2_LOW = f32(math.log(2) - 0.693359375)
# Adam's averages for dead units decay into denormal numbers, which many processors handle a hundred times slower.
SMALLEST = np.finfo(f32).smallest_normal
formula = njit(fastmath={"contract"}, forceinline=True, **OPTIONS)


@formula
def _split_exp(y: Any) -> tuple[Any, Any]:
    """``(2 ** n, exp(r) - 1)``, where ``exp(y) = 2 ** n * exp(r)``, for y from -87 to 88. Libm does not vectorise."""
    rounded = y * f32(1 / math.log(2)) + ROUNDER
    n = rounded - ROUNDER
    r = y - n * LN2_HIGH - n * LN2_LOW  # Small enough for Taylor's series.
    r2 = r * r
    series = r + r2 * (f32(1 / 2) + r * f32(1 / 6))
    series += r2 * r2 * (f32(1 / 24) + r * f32(1 / 120) + r2 * (f32(1 / 720) + r * f32(1 / 5040)))
    return np.int32(f32(rounded).view(np.int32) << 23).view(f32), series


@formula
def _expm1(y: Any) -> Any:
    scale, series = _split_exp(y)
    return scale * series + (scale - f32(1))


@formula
def exp(y: Any) -> Any:
    """The square of ``exp(y / 2)``, which overflows and underflows as it should."""
    scale, series = _split_exp(np.copysign(f32(60), y) if abs(y) > f32(120) else y * f32(0.5))
    root = scale * series + scale
    return root * root


@formula
def tanh(x: Any) -> Any:
    """``e / (e + 2)`` with ``e = expm1(2|x|)``, good to 3 units in the last place."""
    e = _expm1(f32(20) if abs(x) > f32(10) else f32(2) * abs(x))
    return np.copysign(e / (e + f32(2)), x)


@formula
def _elu(x: Any) -> Any:
    """A choice between ``x`` and the curve would become a masked store, which is slow on AMD's Zen 3."""
    below = f32(-20) if x < f32(-20) else x
    return (f32(0) if x < 0 else x) + _expm1(f32(0) if below > 0 else below)


@kernel
def apply_curve(values: Matrix, activation: int) -> None:
    """Apply tanh or ELU, into the padding as far as a multiple of 8, which spares a scalar loop."""
    columns = (values.columns + 7) & ~7
    for i in range(values.rows):
        row = floats(at(values, i, 0))
        if activation == TANH:
            for j in range(columns):
                row[j] = tanh(row[j])
        else:
            for j in range(columns):
                row[j] = _elu(row[j])


@kernel
def apply_slope(gradient: Matrix, outputs: Matrix, activation: int) -> None:
    """Carry ``gradient`` back through the activation that gave ``outputs``."""
    columns = (outputs.columns + 7) & ~7
    for i in range(outputs.rows):
        row, output = floats(at(gradient, i, 0)), floats(at(outputs, i, 0))
        if activation == RELU:
            for j in range(columns):
                row[j] = f32(0) if output[j] <= 0 else row[j]
        elif activation == TANH:
            for j in range(columns):
                row[j] *= f32(1) - output[j] * output[j]
        elif activation == ELU:
            for j in range(columns):
                row[j] *= f32(1) if output[j] > 0 else output[j] + f32(1)


@summing_kernel
def multiply_in_place(out: Matrix, a: Matrix, weight: Matrix, bias: int, floor: np.float32) -> None:
    """``out = maximum(bias + a @ weight.T, floor)`` as dot products: for too few rows or units to repay a tile."""
    for j in range(weight.rows):
        unit = floats(at(weight, j, 0))
        for i in range(a.rows):
            row, total = floats(at(a, i, 0)), floats(bias)[j]
            for k in range(a.columns):
                total += row[k] * unit[k]
            floats(at(out, i, j))[0] = floor if total < floor else total


@kernel
def sum_rows(out: int, values: Matrix, adds: int) -> None:
    """``out = values.sum(axis=0)``, or ``+=`` if ``adds``."""
    total = floats(out)
    for j in range(0 if adds else values.columns):
        total[j] = 0
    for i in range(values.rows):
        row = floats(at(values, i, 0))
        for j in range(values.columns):
            total[j] += row[j]


@kernel
def copy_rows(out: Matrix, values: Matrix) -> None:
    """``out = values``."""
    for i in range(values.rows):
        target, row = floats(at(out, i, 0)), floats(at(values, i, 0))
        for j in range(values.columns):
            target[j] = row[j]


@kernel
def adam(parameter: Any, begin: int, end: int) -> None:
    """One step of ``torch.optim.Adam`` on ``parameter[begin:end]``. The step has been counted already."""
    step, settings = np.float64(floats(parameter.step)[0]), settings_at(parameter.settings)
    rate = f32(settings.lr / (1 - settings.beta1**step))
    correction = f32(1 / math.sqrt(1 - settings.beta2**step))
    pull, keep, add = f32(1 - settings.beta1), f32(settings.beta2), f32(1 - settings.beta2)
    eps, l2_decay, shrink = f32(settings.eps), f32(settings.l2_decay), f32(1 - settings.lr * settings.decoupled_decay)
    values, gradients = floats(parameter.value + begin * FLOAT), floats(parameter.gradient + begin * FLOAT)
    means, squares = floats(parameter.exp_avg + begin * FLOAT), floats(parameter.exp_avg_sq + begin * FLOAT)
    for i in range(end - begin):
        value = values[i]
        gradient = gradients[i] + l2_decay * value
        mean = means[i] + pull * (gradient - means[i])
        square = keep * squares[i] + add * gradient * gradient
        means[i] = mean = f32(0) if abs(mean) < SMALLEST else mean
        squares[i] = square = f32(0) if square < SMALLEST else square
        values[i] = shrink * value - rate * mean / (math.sqrt(square) * correction + eps)


@kernel
def polyak(parameter: Any, begin: int, end: int, tau: int) -> None:
    """``target[begin:end] = (1 - tau) * target[begin:end] + tau * value[begin:end]``, given the address of tau."""
    targets, values = floats(parameter.target + begin * FLOAT), floats(parameter.value + begin * FLOAT)
    keep, take = f32(1) - floats(tau)[0], floats(tau)[0]
    for i in range(end - begin):
        targets[i] = keep * targets[i] + take * values[i]
