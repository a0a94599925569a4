"""The engine's verbs, as passes of the kernels over workspaces."""

import threading
from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch

from sb3_td3x.engines import Observations
from sb3_td3x.engines.compiled import workspace
from sb3_td3x.engines.compiled.kernels.records import Pass
from sb3_td3x.engines.compiled.kernels.vectors import LANES
from sb3_td3x.engines.compiled.support import Mlps, Trainable
from sb3_td3x.engines.compiled.workspace import Job, Workspace, addresses, padded

PREDICT_ROWS = 1024  # Larger batches are cut up, so scratch memory is bounded.
_gradient = attrgetter("grad")


def _zeros_like(parameter: torch.Tensor) -> np.ndarray:
    return workspace.allocate(parameter.numel()).reshape(parameter.shape)


def _count_rows(observations: Observations) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


class TrainingSpace(Workspace):
    """A workspace that also holds gradients, and knows the targets and Adam's state."""

    def __init__(self, trainable: Trainable, gradients: list[np.ndarray], capacity: int) -> None:
        super().__init__(trainable.mlps, capacity)
        self.point("target", trainable.targets.parameters())
        self.point("gradient", [torch.from_numpy(gradient) for gradient in gradients])
        for field in ("step", "exp_avg", "exp_avg_sq"):
            self.point(field, [trainable.optimizer.state[parameter][field] for parameter in self.mlps.parameters()])

        table, count = self.table, len(self.table)
        self.output_gradients = [padded(*outputs.shape) for outputs in self.outputs]
        self.action_gradients = padded(count, *self.actions.shape)
        table["output_gradient"] = np.transpose([addresses(matrices) for matrices in self.output_gradients])
        table["input_gradient"][:, 0] = addresses(self.action_gradients)
        table["input_gradient"][:, 1:] = table["output_gradient"][:, :-1]
        # Products write whole vectors, so a weight's gradient takes a detour unless its rows are whole vectors too.
        shapes = {index: layer.weight.shape for index, layer in enumerate(self.mlps.networks[0])}
        self.detours = {index: padded(count, *shape) for index, shape in shapes.items() if shape[1] % LANES}
        for index, matrices in self.detours.items():
            table["padded_gradient"][:, index] = addresses(matrices)
        self.each = [Job(self, table[index : index + 1]) for index in range(count)]


class _Network:
    """MLPs and their targets, which take turns in one workspace."""

    def __init__(self, trainable: Trainable) -> None:
        self.trainable, self.parameters = trainable, trainable.mlps.parameters()
        self.gradients = [_zeros_like(parameter) for parameter in self.parameters]
        for parameter in self.parameters:
            if not trainable.optimizer.state.get(parameter):  # Torch's Adam would make the same at its first step.
                averages = {name: torch.from_numpy(_zeros_like(parameter)) for name in ("exp_avg", "exp_avg_sq")}
                trainable.optimizer.state[parameter] = {"step": torch.zeros((), dtype=torch.float32), **averages}
        self.space = TrainingSpace(trainable, self.gradients, capacity=1)
        self.shown: list[torch.Tensor] = []
        self.rows = 1

    def show_gradients(self) -> None:
        """Let ``parameter.grad`` be the gradient of the last step, as it is after torch's."""
        if not (self.shown and all(map(is_, map(_gradient, self.parameters), self.shown))):
            self.shown = [torch.from_numpy(gradient) for gradient in self.gradients]
            for parameter, gradient in zip(self.parameters, self.shown, strict=True):
                parameter.grad = gradient

    def _write(self, observations: Observations) -> None:
        self.rows = _count_rows(observations)
        if self.rows > self.space.capacity:
            self.space = TrainingSpace(self.trainable, self.gradients, self.rows)
        self.space.write(observations, self.rows)

    def _descend(self) -> None:
        job, settings = self.space.all, self.trainable.optimizer.param_groups[0]
        task, decay = job.task, settings["weight_decay"]
        task["lr"], task["eps"] = settings["lr"], settings["eps"]
        task["beta1"], task["beta2"] = settings["betas"]
        task["l2_decay"], task["decoupled_decay"] = (0, decay) if settings["decoupled_weight_decay"] else (decay, 0)
        job.run(Pass.BACKWARD, self.rows)
        job.run(Pass.STEP, self.rows)

    def move_target(self, tau: float) -> None:
        self.space.all.task["tau"] = tau
        self.space.all.run(Pass.MOVE_TARGET, self.rows)


class CompiledActor(_Network):
    def _evaluate(self, kind: Pass, observations: Observations) -> np.ndarray:
        self._write(observations)
        self.space.all.run(kind, self.rows)
        return self.space.outputs[-1][0, : self.rows].copy()

    def evaluate(self, observations: Observations) -> np.ndarray:
        return self._evaluate(Pass.FORWARD, observations)

    def evaluate_target(self, observations: Observations) -> np.ndarray:
        return self._evaluate(Pass.FORWARD_TARGET, observations)

    def descend(self, gradient: np.ndarray) -> None:
        self.space.output_gradients[-1][0, : self.rows] = gradient
        self._descend()


class CompiledCritics(_Network):
    def _evaluate(self, kind: Pass, index: int | None, observations: Observations, actions: np.ndarray) -> np.ndarray:
        self._write(observations)
        space, self.index = self.space, index or 0
        space.actions[: self.rows] = actions
        (space.all if index is None else space.each[index]).run(kind, self.rows)
        return space.outputs[-1][slice(None) if index is None else index, : self.rows, 0].copy()

    def evaluate(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        return self._evaluate(Pass.FORWARD, None, observations, actions)

    def evaluate_target(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        return self._evaluate(Pass.FORWARD_TARGET, None, observations, actions)

    def descend(self, gradient: np.ndarray) -> None:
        self.space.output_gradients[-1][:, : self.rows, 0] = gradient
        self._descend()

    def evaluate_one(self, index: int, observations: Observations, actions: np.ndarray) -> np.ndarray:
        return self._evaluate(Pass.FORWARD, index, observations, actions)

    def action_gradient(self, gradient: np.ndarray) -> np.ndarray:
        self.space.output_gradients[-1][self.index, : self.rows, 0] = gradient
        self.space.each[self.index].run(Pass.BACKWARD_TO_ACTIONS, self.rows)
        return self.space.action_gradients[self.index, : self.rows].copy()


class CompiledEngine:
    """Trains in the memory of the modules and optimisers. It is valid only while their structure stays the same."""

    xp = np

    def __init__(self, actors: Sequence[Trainable], critics: Trainable) -> None:
        self.actors = [CompiledActor(actor) for actor in actors]
        self.critics = CompiledCritics(critics)

    def asarray(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return values
        if isinstance(values, dict):
            return {key: self.asarray(value) for key, value in values.items()}
        return values.numpy(force=True)

    def prepare(self) -> None:
        for network in (*self.actors, self.critics):
            network.show_gradients()


class CompiledPredictor:
    """Evaluates one MLP, for any thread."""

    def __init__(self, mlps: Mlps) -> None:
        self.space = Workspace(mlps, capacity=1)
        self.lock = threading.Lock()

    def __call__(self, observations: dict[str | None, np.ndarray], rows: int) -> np.ndarray:
        """The outputs for ``rows`` observations, whose parts have the keys of ``Mlps.shapes``."""
        if rows > PREDICT_ROWS:
            starts = range(0, rows, PREDICT_ROWS)
            chunks = [{key: part[at : at + PREDICT_ROWS] for key, part in observations.items()} for at in starts]
            return np.concatenate([self(chunk, _count_rows(chunk)) for chunk in chunks])
        with self.lock:
            if rows > self.space.capacity:
                self.space = Workspace(self.space.mlps, rows)
            self.space.write(observations.get(None, observations), rows)
            if rows:
                self.space.all.run(Pass.FORWARD, rows)
            return self.space.outputs[-1][0, :rows].copy()
