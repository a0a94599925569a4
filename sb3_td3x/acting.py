"""From observations to actions, by the quickest way that the policy allows."""

from typing import Any, override

import numpy as np

from sb3_td3x.engines.selection import PredictionBinding
from sb3_td3x.policies import TD3XPolicy, uncompiled
from sb3_td3x.settings import Settings

type PolicyState = tuple[np.ndarray, ...] | None


class Acting:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._binding: PredictionBinding | None = None

    def _bind(self, policy: TD3XPolicy) -> PredictionBinding:
        binding, choice = self._binding, self._settings.engine
        if binding is None or not binding.fits(choice, policy):
            self._binding = binding = PredictionBinding(choice, policy)
        return binding

    def scaled(self, policy: TD3XPolicy, inputs: Any) -> np.ndarray | None:
        """The actions in [-1, 1] for the networks' own inputs, or None if only ``predict`` can give them."""
        return self._bind(uncompiled(policy)).predict(inputs)

    def predict(
        self, policy: TD3XPolicy, observation: Any, state: PolicyState, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, PolicyState]:
        """What ``policy.predict`` would give."""
        binding, scaled = self._bind(policy := uncompiled(policy)), None
        if (recurrence := vars(policy).get("recurrence")) is None:
            scaled = binding.predict(observation)
        elif binding.can_predict:
            scaled, state = recurrence.step(binding.predict, observation, state, episode_start)
        if scaled is not None:
            return policy.unscale_action(scaled), state
        with binding.plain_torch():
            return policy.predict(observation, state, episode_start, deterministic)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_binding": None}
