"""LayerNorm (Ba, Kiros and Hinton, 2016) with no weight or bias of its own, forwards and backwards."""

import numpy as np

from sb3_td3x.engines.compiled.kernels.memory import Matrix, at, floats, summing_kernel

f32 = np.float32


@summing_kernel
def standardize(values: Matrix, standardized: Matrix, gains: Matrix, epsilon: np.float32, floor: np.float32) -> None:
    """For each row: ``gain = (var + epsilon) ** -0.5``, ``z = (values - mean) * gain``, ``values = max(z, floor)``."""
    for i in range(values.rows):
        row, z = floats(at(values, i, 0)), floats(at(standardized, i, 0))
        total = squares = f32(0)
        for j in range(values.columns):
            total += row[j]
        mean = total / f32(values.columns)
        for j in range(values.columns):
            squares += (row[j] - mean) * (row[j] - mean)
        floats(at(gains, i, 0))[0] = gain = f32(1) / np.sqrt(squares / f32(values.columns) + epsilon)
        for j in range(values.columns):
            z[j] = value = (row[j] - mean) * gain
            row[j] = floor if value < floor else value


@summing_kernel
def carry_back(gradient: Matrix, standardized: Matrix, gains: Matrix) -> None:
    """For each row g of the gradient with respect to z: ``g = gain * (g - mean(g) - z * mean(g * z))``."""
    for i in range(gradient.rows):
        row, z, gain = floats(at(gradient, i, 0)), floats(at(standardized, i, 0)), floats(at(gains, i, 0))[0]
        total = along = f32(0)
        for j in range(gradient.columns):
            total += row[j]
            along += row[j] * z[j]
        mean, mean_along = total / f32(gradient.columns), along / f32(gradient.columns)
        for j in range(gradient.columns):
            row[j] = gain * (row[j] - mean - z[j] * mean_along)
