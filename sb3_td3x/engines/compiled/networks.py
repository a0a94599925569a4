"""The engine's verbs, as passes of the kernels over workspaces."""

import threading
from collections.abc import Sequence
from operator import attrgetter, is_, itemgetter
from typing import Any, override

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import increment_version

from sb3_td3x.engines import Observations
from sb3_td3x.engines.compiled import workspace
from sb3_td3x.engines.compiled.kernels.records import Pass
from sb3_td3x.engines.compiled.kernels.vectors import LANES
from sb3_td3x.engines.compiled.support import Mlps, Trainable
from sb3_td3x.engines.compiled.workspace import Workspace, addresses, count_rows, padded
from sb3_td3x.engines.ownership import no_sharing
from sb3_td3x.observations.parts import each

PREDICT_ROWS = 1024  # Larger batches are cut up, so scratch memory is bounded.
_gradient = attrgetter("grad")


def _zeros_like(parameter: torch.Tensor) -> np.ndarray:
    return workspace.allocate(parameter.numel()).reshape(parameter.shape)


class GradientSpace(Workspace):
    """A workspace in which gradients can also be pushed back."""

    def __init__(self, mlps: Mlps, capacity: int) -> None:
        super().__init__(mlps, capacity)
        self.output_gradients = [padded(*outputs.shape) for outputs in self.outputs]
        self.action_gradients = padded(len(self.table), *self.actions.shape)
        self.table["output_gradient"] = np.transpose([addresses(matrices) for matrices in self.output_gradients])
        self.table["input_gradient"][:, 0] = addresses(self.action_gradients)
        self.table["input_gradient"][:, 1:] = self.table["output_gradient"][:, :-1]


class TrainingSpace(GradientSpace):
    """A workspace that also knows the targets, the parameters' gradients and Adam's state."""

    def __init__(self, trainable: Trainable, gradients: list[np.ndarray], capacity: int) -> None:
        super().__init__(trainable.mlps, capacity)
        self.point("target", trainable.targets.parameters())
        self.point("gradient", [torch.from_numpy(gradient) for gradient in gradients])
        for field in ("step", "exp_avg", "exp_avg_sq"):
            self.point(field, [trainable.optimizer.state[parameter][field] for parameter in self.mlps.parameters()])
        # Products write whole vectors, so a weight's gradient takes a detour unless its rows are whole vectors too.
        shapes = {index: layer.weight.shape for index, layer in enumerate(self.mlps.networks[0])}
        self.detours = {index: padded(len(self.table), *shape) for index, shape in shapes.items() if shape[1] % LANES}
        for index, matrices in self.detours.items():
            self.table["padded_gradient"][:, index] = addresses(matrices)
        self.sums, self.sum_gradients = padded(2, *self.outputs[-1].shape)  # The last layer's, if it has a tanh.
        if self.mlps.networks[0][-1].activation is nn.Tanh:
            self.table["sums"][:, -1], self.table["sum_gradient"][:, -1] = map(
                addresses, (self.sums, self.sum_gradients)
            )


class _Network:
    """MLPs and their targets, which take turns in one workspace."""

    def __init__(self, trainable: Trainable) -> None:
        self.trainable, self.parameters = trainable, trainable.mlps.parameters()
        self.gradients = [_zeros_like(parameter) for parameter in self.parameters]
        for parameter in self.parameters:
            if not trainable.optimizer.state.get(parameter):  # Torch's Adam would make the same at its first step.
                averages = {name: torch.from_numpy(_zeros_like(parameter)) for name in ("exp_avg", "exp_avg_sq")}
                trainable.optimizer.state[parameter] = {"step": torch.from_numpy(np.zeros((), np.float32)), **averages}
        self.space = TrainingSpace(trainable, self.gradients, capacity=1)
        self.shown: list[torch.Tensor] = []
        self.states = [item for state in trainable.optimizer.state.values() for item in state.values()]
        self.targets = trainable.targets.parameters()

    def _follow(self) -> None:
        self.space.follow()

    def show_gradients(self) -> None:
        """Let ``parameter.grad`` be the gradient of the last step, as it is after torch's."""
        if not (self.shown and all(map(is_, map(_gradient, self.parameters), self.shown, strict=False))):
            self.shown = [torch.from_numpy(gradient) for gradient in self.gradients]
            for parameter, gradient in zip(self.parameters, self.shown, strict=True):
                parameter.grad = gradient

    def _room(self, rows: int) -> TrainingSpace:
        if rows > self.space.capacity:
            self.space = TrainingSpace(self.trainable, self.gradients, rows)
        return self.space

    def _descend(self) -> None:
        space, group = self.space, self.trainable.optimizer.param_groups[0]
        decays = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
        space.adam_settings[:] = (group["lr"], *group["betas"], group["eps"], *decays)
        space.run(Pass.BACKWARD)
        with no_sharing:
            self._follow()
            space.run(Pass.STEP)
        increment_version(self.parameters + self.states)

    def move_target(self, tau: float) -> None:
        self.space.task["tau"] = tau
        with no_sharing:
            self._follow()
            self.space.run(Pass.MOVE_TARGET)
        increment_version(self.targets)


class CompiledActor(_Network):
    def evaluate(self, observations: Observations) -> np.ndarray:
        return self._room(count_rows(observations)).evaluate(Pass.FORWARD, observations)[0]

    def evaluate_with_sums(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        actions = self.evaluate(observations)
        return actions, self.space.sums[0, : len(actions)].copy()

    def evaluate_target(self, observations: Observations) -> np.ndarray:
        return self._room(count_rows(observations)).evaluate(Pass.FORWARD_TARGET, observations)[0]

    def descend(self, gradient: np.ndarray, sum_gradient: np.ndarray | None = None) -> None:
        self.space.output_gradients[-1][0, : len(gradient)] = gradient
        self.space.sum_gradients[0, : len(gradient)] = 0 if sum_gradient is None else sum_gradient
        self._descend()


class CompiledCritics(_Network):
    def __init__(self, trainable: Trainable) -> None:
        super().__init__(trainable)
        # Threads share one critic by rows, but all critics by networks. Separate memory stays in each core's cache.
        self.singles: dict[int, GradientSpace] = {}

    @override
    def _follow(self) -> None:
        for space in (self.space, *self.singles.values()):
            space.follow()

    def evaluate(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        return self.evaluate_with_forecasts(observations, actions)[0]

    def evaluate_with_forecasts(self, observations: Observations, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._room(len(actions)).evaluate(Pass.FORWARD, observations, actions)
        return outputs[..., 0], outputs[..., 1:]

    def evaluate_target(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        return self._room(len(actions)).evaluate(Pass.FORWARD_TARGET, observations, actions)[..., 0]

    def descend(self, gradient: np.ndarray, forecast_gradient: np.ndarray | None = None) -> None:
        gradients = self.space.output_gradients[-1][:, : gradient.shape[1]]
        gradients[..., 0], gradients[..., 1:] = gradient, 0 if forecast_gradient is None else forecast_gradient
        self._descend()

    def evaluate_one(self, index: int, observations: Observations, actions: np.ndarray) -> np.ndarray:
        if index not in self.singles or len(actions) > self.singles[index].capacity:
            mlps = self.trainable.mlps
            self.singles[index] = GradientSpace(mlps._replace(networks=[mlps.networks[index]]), len(actions))
        self.single = self.singles[index]
        return self.single.evaluate(Pass.FORWARD, observations, actions)[0, :, 0]

    def action_gradient(self, gradient: np.ndarray) -> np.ndarray:
        self.single.output_gradients[-1][0, : len(gradient), 0] = gradient
        self.single.run(Pass.BACKWARD_TO_ACTIONS)
        return self.single.action_gradients[0, : len(gradient)].copy()


class CompiledEngine:
    """Trains in the memory of the modules and optimisers. It is valid only while their structure stays the same."""

    xp = np

    def __init__(self, actors: Sequence[Trainable], critics: Trainable) -> None:
        self.actors = [CompiledActor(actor) for actor in actors]
        self.critics = CompiledCritics(critics)

    def asarray(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return values
        return each(self.asarray, values) if isinstance(values, dict) else values.numpy(force=True)

    def prepare(self) -> None:
        for network in (*self.actors, self.critics):
            network.show_gradients()


class CompiledPredictor:
    """Evaluates one MLP, for any thread."""

    def __init__(self, mlps: Mlps) -> None:
        self.space = Workspace(mlps, capacity=1)
        self.lock = threading.Lock()

    def __call__(self, observations: Observations) -> np.ndarray:
        rows = count_rows(observations)
        if rows > PREDICT_ROWS:
            chunks = [slice(start, start + PREDICT_ROWS) for start in range(0, rows, PREDICT_ROWS)]
            return np.concatenate([self(each(itemgetter(chunk), observations)) for chunk in chunks])
        with self.lock:
            if rows > self.space.capacity:
                self.space = Workspace(self.space.mlps, rows)
            return self.space.evaluate(Pass.FORWARD, observations)[0]
