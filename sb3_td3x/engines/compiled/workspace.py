"""The scratch memory of a set of MLPs, and the tables that describe it and them to the kernels."""

import math
import os

import numpy as np
import torch
from torch import nn

from sb3_td3x.engines import Observations
from sb3_td3x.engines.compiled.kernels.memory import CACHE_LINE, FLOAT
from sb3_td3x.engines.compiled.kernels.records import (
    ADAM_SETTINGS,
    ELU,
    LAYER,
    LINEAR,
    RELU,
    TANH,
    TASK,
    Pass,
    row_stride,
)
from sb3_td3x.engines.compiled.kernels.team import MOST_THREADS, team
from sb3_td3x.engines.compiled.support import Mlps
from sb3_td3x.engines.ownership import Lease
from sb3_td3x.observations.normalizer import LIMIT

ACTIVATIONS: dict[type[nn.Module] | None, int] = {None: LINEAR, nn.ReLU: RELU, nn.Tanh: TANH, nn.ELU: ELU}
# Below either of these for each thread, moving the data between cores costs more than another core saves.
LEAST_PRODUCTS = 600_000
LEAST_ROWS = 16
WIDE_OBSERVATION = 64  # From here, looking for zeros in observations, such as absent contacts, costs next to nothing.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allocate(size: int) -> np.ndarray:
    """``size`` float32 zeros that start on a cache line. All memory that the engine owns comes from here."""
    memory = np.zeros(size + CACHE_LINE // FLOAT, np.float32)
    start = -memory.ctypes.data % CACHE_LINE // FLOAT
    return memory[start : start + size]


def padded(*shape: int) -> np.ndarray:
    """Zeros of the given shape, in rows that are ``row_stride`` apart."""
    *leading, columns = shape
    stride = row_stride(columns) // FLOAT
    return allocate(math.prod(leading) * stride).reshape(*leading, stride)[..., :columns]


def addresses(matrices: np.ndarray) -> list[int]:
    return [matrix.ctypes.data for matrix in matrices]


def count_rows(observations: Observations) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


class Workspace:
    """Room to evaluate some MLPs on up to ``capacity`` rows."""

    def __init__(self, mlps: Mlps, capacity: int) -> None:
        self.mlps, self.capacity = mlps, capacity
        count, layers = len(mlps.networks), mlps.networks[0]
        self._products = sum(layer.weight.numel() for layer in layers)
        self.inputs = padded(capacity, layers[0].weight.shape[1])
        self.outputs = [padded(count, capacity, len(layer.weight)) for layer in layers]
        self.columns: dict[str | None, np.ndarray] = {}
        n_features = 0
        for key, shape in mlps.shapes.items():
            self.columns[key] = self.inputs[:, n_features : n_features + math.prod(shape)]
            n_features += math.prod(shape)
        self.actions = self.inputs[:, n_features:]

        self.table = np.zeros((count, len(layers)), LAYER)
        self.table["activation"] = [ACTIVATIONS[layer.activation] for layer in layers]
        self.table["sparse_inputs"][:, 0] = n_features >= WIDE_OBSERVATION
        self.table["sparse_inputs"][:, 1:] = self.table["activation"][:, :-1] == RELU
        self.table["n_out"], self.table["n_in"] = np.transpose([layer.weight.shape for layer in layers])
        self.table["outputs"] = np.transpose([addresses(outputs) for outputs in self.outputs])
        self.table["inputs"][:, 0] = self.inputs.ctypes.data
        self.table["inputs"][:, 1:] = self.table["outputs"][:, :-1]
        self.table["sparse_gradient"] = [layer.activation is nn.ReLU and layer.epsilon is None for layer in layers]
        self._norm_records = []
        for entries, layer, outputs in zip(self.table.T, layers, self.outputs, strict=True):
            if layer.epsilon is not None:
                self._norm_records.append(records := (padded(*outputs.shape), padded(count, capacity, 1)))
                entries["standardized"], entries["gains"] = map(addresses, records)
                entries["epsilon"] = layer.epsilon
        self._leases: dict[str, Lease] = {}
        self.point("value", mlps.parameters())

        record = np.zeros(1, TASK)
        self.task, self._task_address = record[0], record.ctypes.data
        self.task["layers"], self.task["n_actions"] = self.table.ctypes.data, self.actions.shape[1]
        self.task["networks"], self.task["depth"] = self.table.shape
        if mlps.normalizer is not None:
            self._statistics = Lease([mlps.normalizer.mean, mlps.normalizer.scale])
            self.task["shift"], self.task["scale"] = self._statistics.addresses
            self.task["limit"] = LIMIT
        self.adam_settings = record.view(np.float64)[: len(ADAM_SETTINGS)]
        self.rows, self._useful_threads, self._threads = 0, 1, 1

    def point(self, field: str, tensors: list[torch.Tensor]) -> None:
        """Enter a tensor's address for each parameter, in the order of ``Mlps.parameters``."""
        self._leases[field] = Lease(tensors)
        self._enter_addresses(field)

    def follow(self) -> None:
        """Inside ``no_sharing``: enter the new addresses of tensors that have moved."""
        for field, lease in self._leases.items():
            if lease.follow():
                self._enter_addresses(field)

    def _enter_addresses(self, field: str) -> None:
        pointers = np.reshape(self._leases[field].addresses, (*self.table.shape, 2))
        self.table["weight"][field], self.table["bias"][field] = pointers[..., 0], pointers[..., 1]

    def evaluate(self, kind: Pass, observations: Observations, actions: np.ndarray | None = None) -> np.ndarray:
        """A forward pass. The result has shape (networks, rows, outputs)."""
        rows = count_rows(observations)
        if rows != self.rows:
            work = rows * len(self.table)
            useful = min(work * self._products // LEAST_PRODUCTS, work // LEAST_ROWS, MOST_THREADS, CORES)
            self.task["rows"], self._useful_threads = rows, max(useful, 1)
            self.rows = rows
        self._threads = 1 if self._useful_threads == 1 else min(self._useful_threads, torch.get_num_threads())
        for key, columns in self.columns.items():
            columns[:rows] = (observations if key is None else observations[key]).reshape(rows, columns.shape[1])
        if actions is not None:
            self.actions[:rows] = actions
        if self.mlps.normalizer is not None:
            team.run(Pass.NORMALIZE, self._task_address, 1)
        self.run(kind)
        return self.outputs[-1][:, :rows].copy()

    def run(self, kind: Pass) -> None:
        """Run a pass over the rows last evaluated."""
        team.run(kind, self._task_address, self._threads)
