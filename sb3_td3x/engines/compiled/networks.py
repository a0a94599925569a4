"""What a procedure calls in place of the actor and the critics. All but their calls is passed on to the modules."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sb3_td3x.engines import inner
from sb3_td3x.engines.compiled.convolution import KernelLayers, is_stock_cnn
from sb3_td3x.engines.compiled.extraction import Extraction
from sb3_td3x.engines.compiled.recorder import Recorder
from sb3_td3x.engines.compiled.stack import Call, Stack
from sb3_td3x.engines.compiled.support import ATTRIBUTES, why_not_floats
from sb3_td3x.engines.switches import is_transformed
from sb3_td3x.engines.watch import Watch
from sb3_td3x.observations.parts import parts, space_parts


def _is_matrix(values: Any, rows: int, columns: int) -> bool:
    return values.shape == (rows, columns) and rows > 0 and values.dtype == torch.float32 and values.is_cpu


def _as_matrix(values: Tensor) -> Tensor:
    if values.ndim == 2 and values.dtype == torch.float32:
        return values
    return values.float().reshape(values.shape[0], values.shape[1:].numel())


class _Network:
    """Runs a module's MLPs on the kernels. Whatever is unusual about a call sends that call to the module itself."""

    def __init__(self, module: Any, stack: Stack, is_target: bool, networks: Sequence[nn.Sequential]) -> None:
        self._module, self._stack, self._is_target, self._networks = module, stack, is_target, networks
        trainable = stack.tables.trainable
        self._mlps = trainable.targets if is_target else trainable.mlps
        self._weights = self._mlps.parameters()
        self._n_actions = stack.tables.layers[0].n_in - self._mlps.n_features
        self._layers = KernelLayers() if is_stock_cnn(module.features_extractor) else nullcontext()
        # A procedure may add a hook or swap a parameter for the length of one call.
        self._watch = Watch(networks if self._mlps.shapes is None else [module], [], ATTRIBUTES)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self._module, memo)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.forward(*arguments, **keywords)

    def _flattened(self, observations: Any) -> list[Tensor] | None:
        """The parts of the observations, if they need only be laid side by side and perhaps normalised."""
        shapes, given = self._mlps.shapes, parts(observations)
        if shapes is None or not given.keys() >= shapes.keys():
            return None
        if any(given[key].shape[1:] != shape or given[key].requires_grad for key, shape in shapes.items()):
            return None
        return [_as_matrix(given[key]) for key in shapes]

    def _extract(self, observations: Any) -> Tensor:
        with self._layers:
            return self._module.extract_features(observations, self._module.features_extractor)

    def _features(self, observations: Any, learns: bool) -> Tensor:
        if self._stack.recorder is not None and self._mlps.shapes is None:
            return self._recorded_features(self._stack.recorder, observations, learns)
        with torch.set_grad_enabled(learns and torch.is_grad_enabled()):
            return self._extract(observations)

    def _recorded_features(self, recorder: Recorder, observations: Any, learns: bool) -> Tensor:
        given = parts(observations)
        if reason := why_not_floats(self._module.observation_space):
            recorder.refuse(reason)
        for key, space in space_parts(self._module.observation_space).items():
            if given[key].shape[1:] != space.shape or given[key].requires_grad:
                recorder.refuse("it gives an extractor observations that have another shape, or need a gradient")
        parameters = [one for one in self._module.features_extractor.parameters() if learns and one.requires_grad]
        return Extraction(recorder, self._extract, observations, self._mlps.n_features, parameters).features(recorder)

    def _is_usual(self, members: range, *inputs: Tensor) -> bool:
        flags = {weight.requires_grad for weight in self._chosen_weights(members)}
        return len(flags) == 1 and not is_transformed(*inputs) and self._watch.same_structure()

    def _chosen_weights(self, members: range) -> list[Tensor]:
        return self._weights[: 2 * len(self._stack.tables.layers) * len(members)]

    def _evaluate(self, members: range, observations: Any, actions: list[Tensor], learns: bool) -> Sequence[Tensor]:
        """The outputs of the first few MLPs. ``learns`` says whether gradients reach the extractor."""
        flattened = self._flattened(observations)
        blocks = (flattened or [self._features(observations, learns)]) + actions
        rows, n_features = blocks[0].shape[0], self._mlps.n_features
        widths = [block.shape[1] for block in flattened] if flattened else [n_features]
        if not all(map(_is_matrix, blocks, [rows] * len(blocks), [*widths, self._n_actions], strict=False)):
            features = self._features(observations, learns) if flattened else blocks[0]
            return [self._networks[member](torch.cat([features, *actions], dim=1)) for member in members]
        call = Call(self._stack, members, self._is_target, blocks, normalizes=bool(flattened))
        if not torch.is_grad_enabled():
            return call.outputs()
        first = next((place for place, block in enumerate(blocks) if block.requires_grad), len(blocks))
        return call.track(self._chosen_weights(members), blocks[first:])


class CompiledActor(_Network):
    """The kernels stop short of the last tanh, which is left to the procedure's own arithmetic."""

    def __init__(self, module: Any, stack: Stack, is_target: bool) -> None:
        super().__init__(module, stack, is_target, [module.mu])
        self._networks = [module.mu[:-1]]

    def forward(self, obs: Any) -> Tensor:
        if not self._is_usual(range(1), *parts(obs).values()):
            return self._module(obs)
        return self._evaluate(range(1), obs, [], learns=True)[0].tanh()

    def actions_and_sums(self, obs: Any) -> tuple[Tensor, Tensor]:
        if not self._is_usual(range(1), *parts(obs).values()):
            return inner.actions_and_sums(self._module, obs)
        (sums,) = self._evaluate(range(1), obs, [], learns=True)
        return sums.tanh(), sums


class CompiledCritics(_Network):
    def __init__(self, module: Any, stack: Stack, is_target: bool) -> None:
        super().__init__(module, stack, is_target, module.q_networks)
        self._all = range(len(module.q_networks))

    def forward(self, obs: Any, actions: Tensor) -> tuple[Tensor, ...]:
        if not self._is_usual(self._all, *parts(obs).values(), actions):
            return self._module(obs, actions)
        return tuple(map(self._module.values_of, self._evaluate_all(obs, actions)))

    def all_outputs(self, obs: Any, actions: Tensor) -> list[Tensor]:
        if not self._is_usual(self._all, *parts(obs).values(), actions):
            return inner.all_outputs(self._module, obs, actions)
        return self._evaluate_all(obs, actions)

    def _evaluate_all(self, obs: Any, actions: Tensor) -> list[Tensor]:
        return [*self._evaluate(self._all, obs, [actions], learns=not self._module.share_features_extractor)]

    def q1_forward(self, obs: Any, actions: Tensor) -> Tensor:
        if not self._is_usual(range(1), *parts(obs).values(), actions):
            return self._module.q1_forward(obs, actions)
        return self._module.values_of(self._evaluate(range(1), obs, [actions], learns=False)[0])
