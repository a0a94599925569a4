"""Evaluates one MLP on NumPy observations, for any thread."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sb3_td3x.engines.compiled.program import Program
from sb3_td3x.engines.compiled.support import Mlps, Shapes
from sb3_td3x.engines.compiled.tables import Tables
from sb3_td3x.engines.compiled.workspace import Workspace
from sb3_td3x.engines.switches import plain_torch
from sb3_td3x.observations.parts import from_parts

CPU = torch.device("cpu")
MOST_ROWS = 1024  # Larger batches are cut up, so scratch memory is bounded.


class Predictor:
    def __init__(self, mlps: Mlps) -> None:
        self._tables, self._shapes = Tables(mlps), list(mlps.shapes.values()) if mlps.shapes else [(mlps.n_features,)]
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


class ExtractingPredictor:
    """Runs an actor's extractor in torch, on observations whose parts have the given shapes, and then its MLP."""

    def __init__(self, mlps: Mlps, policy: Any, shapes: Shapes) -> None:
        self._head, self._width, self._policy, self._shapes = Predictor(mlps), mlps.n_features, policy, shapes

    def __call__(self, parts: Sequence[np.ndarray], rows: int) -> np.ndarray:
        self._policy.set_training_mode(False)
        actor, named = self._policy.actor, zip(self._shapes.items(), parts, strict=True)
        given = {key: torch.from_numpy(part.astype(np.float32).reshape(rows, *shape)) for (key, shape), part in named}
        with plain_torch(CPU, gradients=False), torch.no_grad():
            features = actor.extract_features(from_parts(given), actor.features_extractor)
        return self._head([features.numpy(force=True).reshape(rows, self._width)], rows)
