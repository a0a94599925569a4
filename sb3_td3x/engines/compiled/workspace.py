"""Scratch memory: the activations of one call of some MLPs, and the gradients of one backward pass through it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from sb3_td3x.engines.compiled.kernels.memory import CACHE_LINE, FLOAT
from sb3_td3x.engines.compiled.kernels.records import MATRICES, row_stride
from sb3_td3x.engines.compiled.support import Layer


def allocate(size: int) -> np.ndarray:
    """``size`` float32 zeros that start on a cache line. All memory that the engine owns comes from here."""
    memory = np.zeros(size + CACHE_LINE // FLOAT, np.float32)
    start = -memory.ctypes.data % CACHE_LINE // FLOAT
    return memory[start : start + size]


def zeros(shape: Sequence[int]) -> np.ndarray:
    return allocate(math.prod(shape)).reshape(shape)


def padded(rows: int, columns: int) -> np.ndarray:
    """A matrix of zeros, in rows that are ``row_stride`` apart."""
    return zeros((rows, row_stride(columns) // FLOAT))[:, :columns]


class Workspace:
    """A matrix for the inputs of ``count`` MLPs and for each layer's outputs, with room for ``capacity`` rows.

    :param wanted: None for activations, which all start from the same inputs. Otherwise the matrices are for
        gradients, and each network has its own for the last ``wanted`` inputs.
    """

    def __init__(self, layers: Sequence[Layer], count: int, capacity: int, wanted: int | None = None) -> None:
        self.capacity = capacity
        if wanted is None:
            self.inputs = [padded(capacity, layers[0].n_in)] * count
        else:
            self.inputs = [padded(capacity if wanted else 1, max(wanted, 1)) for _ in range(count)]
        self.outputs: list[np.ndarray] = []  # Of each network's last layer.
        self._matrices: list[np.ndarray] = []
        self._table = np.zeros((count, len(layers)), MATRICES)
        for entries, below in zip(self._table, self.inputs, strict=True):
            for entry, layer in zip(entries, layers, strict=True):
                entry["inputs"], below = below.ctypes.data, self._add(entry, "outputs", layer.n_out)
                if wanted is None and layer.epsilon is not None:
                    self._add(entry, "standardized", layer.n_out)
                    self._add(entry, "gains", 1)
            self.outputs.append(below)
        self.tables = [entries.ctypes.data for entries in self._table]
        self.input_tensors = [*map(torch.from_numpy, self.inputs)]
        self.output_tensors = [*map(torch.from_numpy, self.outputs)]
        self.input_addresses = [matrix.ctypes.data for matrix in self.inputs]
        self.output_addresses = [matrix.ctypes.data for matrix in self.outputs]

    def _add(self, entry: np.void, field: str, columns: int) -> np.ndarray:
        self._matrices.append(matrix := padded(self.capacity, columns))
        entry[field] = matrix.ctypes.data
        return matrix


class Loan:
    """A workspace that goes back to its pool when nothing refers to the loan any more."""

    def __init__(self, pool: list[Workspace], rows: int, make: Callable[[], Workspace]) -> None:
        while pool and pool[-1].capacity < rows:
            pool.pop()
        self.pool, self.space = pool, pool.pop() if pool else make()

    def __del__(self) -> None:
        if hasattr(self, "space"):
            self.pool.append(self.space)
