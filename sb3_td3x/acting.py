"""From observations to actions, by the quickest way that the policy allows."""

import copy
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, override

import numpy as np
import torch

from sb3_td3x.engines.ownership import no_sharing
from sb3_td3x.engines.selection import PredictionBinding
from sb3_td3x.engines.watch import Watch
from sb3_td3x.observations.parts import from_parts, space_parts
from sb3_td3x.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, TD3XPolicy, uncompiled
from sb3_td3x.settings import Settings

type PolicyState = tuple[np.ndarray, ...] | None


class _Copy:
    """A policy's twin, to act on while the policy itself is being updated."""

    def __init__(self, original: TD3XPolicy, choice: str) -> None:
        optimizers = (vars(module).get("optimizer") for module in original.modules())
        self.original, self.policy = original, copy.deepcopy(original, dict.fromkeys(map(id, optimizers)))
        is_stock = type(original) in (MlpPolicy, CnnPolicy, MultiInputPolicy)  # Another may act on its critics too.
        source, twin = (one.actor if is_stock else one for one in (original, self.policy))
        self.watch, self.binding = Watch([source], [], ()), PredictionBinding(choice, self.policy)
        self._pairs = [
            *zip([*twin.parameters(), *twin.buffers()], [*source.parameters(), *source.buffers()], strict=True)
        ]

    @torch.no_grad()
    def refresh(self) -> None:
        with no_sharing:
            for twin, source in self._pairs:
                twin.copy_(source)


class Acting:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._binding: PredictionBinding | None = None
        self._copy: _Copy | None = None
        self._lock: AbstractContextManager[object] = nullcontext()  # Keeps the copy whole while it is read.

    def _bind(self, policy: TD3XPolicy) -> tuple[TD3XPolicy, PredictionBinding]:
        if (twin := self._copy) is not None:  # Nobody can edit it.
            return twin.policy, twin.binding
        binding, choice, policy = self._binding, self._settings.engine, uncompiled(policy)
        if binding is None or not binding.fits(choice, policy):
            self._binding = binding = PredictionBinding(choice, policy)
        return policy, binding

    def scaled(self, policy: TD3XPolicy, inputs: Any) -> np.ndarray | None:
        """The actions in [-1, 1] for the networks' own inputs, or None if only ``predict`` can give them."""
        with self._lock:
            return self._bind(policy)[1].predict(inputs)

    def predict(
        self, policy: TD3XPolicy, observation: Any, state: PolicyState, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, PolicyState]:
        """What ``policy.predict`` would give."""
        with self._lock:
            (policy, binding), scaled = self._bind(policy), None
            if (recurrence := vars(policy).get("recurrence")) is None:
                scaled = binding.predict(observation)
            elif binding.can_predict:
                scaled, state = recurrence.step(binding.predict, observation, state, episode_start)
            if scaled is not None:
                return policy.unscale_action(scaled), state
            with binding.plain_torch():
                return policy.predict(observation, state, episode_start, deterministic)

    @contextmanager
    def on_copy(self, policy: TD3XPolicy) -> Iterator[None]:
        """Act on a copy of the policy, which changes only in ``publish``. The kernels are loaded at once."""
        try:
            self._lock, self._copy = threading.RLock(), _Copy(uncompiled(policy), self._settings.engine)
            space = policy.actor.observation_space
            self.scaled(policy, from_parts({key: np.zeros(part.shape) for key, part in space_parts(space).items()}))
            yield
        finally:
            self._lock, self._copy = nullcontext(), None

    def publish(self, policy: TD3XPolicy) -> None:
        """Bring the copy up to date. An action waits for this, but never sees half of it."""
        assert self._copy is not None
        if self._copy.original is not uncompiled(policy) or not self._copy.watch.same_structure():
            self._copy = _Copy(uncompiled(policy), self._settings.engine)
        with self._lock:
            self._copy.refresh()

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_binding": None, "_copy": None, "_lock": nullcontext()}
