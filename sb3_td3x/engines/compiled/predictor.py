"""Evaluates one MLP on NumPy observations, for any thread."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from sb3_td3x.engines.compiled.program import Program
from sb3_td3x.engines.compiled.support import Mlps
from sb3_td3x.engines.compiled.tables import Tables
from sb3_td3x.engines.compiled.workspace import Workspace

MOST_ROWS = 1024  # Larger batches are cut up, so scratch memory is bounded.


class Predictor:
    def __init__(self, mlps: Mlps) -> None:
        assert mlps.shapes is not None
        self._tables, self._shapes = Tables(mlps), list(mlps.shapes.values())
        self._space = Workspace(self._tables.layers, 1, capacity=1)
        self._lock = threading.Lock()
        self._rows = -1

    def _arrange(self, rows: int) -> None:
        """Make the program for this many rows, and find where it takes its inputs and leaves its outputs."""
        self._rows = -1
        if rows > self._space.capacity:
            self._space = Workspace(self._tables.layers, 1, rows)
        tables, space, self._places, column = self._tables, self._space, [], 0
        for shape in self._shapes:
            columns = space.inputs[0][:rows, column : (column := column + math.prod(shape))]
            self._places.append(columns.reshape(rows, *shape, copy=False))
        self._outputs = space.outputs[0][:rows]
        self._program = Program(tables.normalize(space, rows) + tables.forward([0], space, rows, of_target=False))
        self._rows = rows

    def __call__(self, parts: Sequence[np.ndarray], rows: int) -> np.ndarray:
        """The outputs, of shape (rows, outputs), given each part of the observations in the order of the features."""
        if rows > MOST_ROWS:
            chunks = ([part[start : start + MOST_ROWS] for part in parts] for start in range(0, rows, MOST_ROWS))
            return np.concatenate([self(chunk, len(chunk[0])) for chunk in chunks])
        with self._lock:
            if rows != self._rows:
                self._arrange(rows)
            for place, part in zip(self._places, parts, strict=True):
                place[...] = part
            self._program.run()
            return self._outputs.copy()
