"""Steps a vector env, refuses non-finite numbers, and gives each transition as the replay buffer should hold it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_td3x.observations.parts import LARGEST, each, fits_float32, parts
from sb3_td3x.rollout.wrappers import Tap, layers, replay_normalizer

FEW = 64  # Up to this many values, Python checks them sooner than NumPy starts up.


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype.kind != "f" or (values.size <= FEW and math.hypot(*values.ravel().tolist()) <= LARGEST):
        return True
    return bool(fits_float32(values).all())


def _final_observations(ended: list[int], infos: list[dict[str, Any]]) -> dict[int, Any]:
    """By env, the observations on which episodes ended. The env has already replaced them with first ones."""
    return {env: final for env in ended if (final := infos[env].get("terminal_observation")) is not None}


def ended_envs(dones: Any) -> list[int]:
    return np.asarray(dones).nonzero()[0].tolist()


class Stream:
    """One vector env, for the length of one ``learn()``."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.normalizer = env, replay_normalizer(env)
        self.timestep = 0
        self.base_observations: Any = None  # The latest from beneath all wrappers.
        # The latest that went into the VecNormalize. It clips the final observations, and a callback may step it again.
        self._raw_observations: Any = None
        self._raw_rewards: Any = None
        self._raw_finals: dict[int, Any] = {}
        inner, chain = unwrap_vec_normalize(env), layers(env)
        self._taps = [Tap(chain[-2], self._hear_base)] if len(chain) > 1 else []
        if inner is not None and inner is not chain[-2]:
            self._taps.append(Tap(inner, self._hear_raw))

    def _hear_base(self, observations: Any, *outcome: Any) -> None:
        self.base_observations = observations
        self._hear_raw(observations, *outcome)

    def _hear_raw(self, observations: Any, *outcome: Any) -> None:
        self._raw_finals = self._check(observations, *outcome)  # Before a NaN can reach the running statistics.
        if self.normalizer is not None:
            self._raw_observations = each(np.array, observations)
            self._raw_rewards = np.array(outcome[0]) if outcome else None

    def _check(self, observations: Any, *outcome: Any) -> dict[int, Any]:
        for key, part in parts(observations).items():
            self._require_finite("observation", key, part)
        if not outcome:
            return {}
        rewards, dones, infos = outcome
        self._require_finite("reward", None, rewards)
        finals = _final_observations(ended_envs(dones), infos)
        for env, final in finals.items():
            for key, part in parts(final).items():
                self._require_finite("terminal observation", key, [part], env)
        return finals

    def _require_finite(self, field: str, key: str | None, values: Any, first_env: int = 0) -> None:
        values = np.asarray(values)
        if not _is_finite(values):
            place = tuple(np.argwhere(~fits_float32(values))[0].tolist())
            name = field + ("" if key is None else f" {key!r}") + (f" at index {list(place[1:])}" if place[1:] else "")
            raise ValueError(
                f"Env {first_env + place[0]} returned {values[place]} as its {name} at step {self.timestep}. "
                "That is not a finite float32, so the step was not stored."
            )

    def _tapped(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            for tap in self._taps:
                tap.insert()
            return call(*arguments)
        finally:
            for tap in self._taps:
                tap.remove()

    # Observations are copied, because some envs and VecFrameStack write over the arrays that they have returned.

    def reset(self, timestep: int) -> Any:
        self.timestep = timestep
        observations = self._tapped(self.env.reset)
        (self._check if self._taps else self._hear_base)(observations)
        return each(np.array, observations)

    def step(self, actions: np.ndarray, timestep: int) -> Any:
        self.timestep = timestep
        observations, *outcome = self._tapped(self.env.step, actions)
        (self._check if self._taps else self._hear_base)(observations, *outcome)
        return each(np.array, observations), *outcome

    def _unnormalized(self, seen: Any, raw: Any) -> Any:
        if not (isinstance(self.normalizer, VecNormalize) and self.normalizer.norm_obs):
            return seen
        return seen | {key: raw[key] for key in self.normalizer.norm_obs_keys or ()} if isinstance(seen, dict) else raw

    def stored_observations(self, seen: Any) -> Any:
        """The latest observations, for the buffer."""
        return self._unnormalized(seen, self._raw_observations)

    def stored_outcome(self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> tuple[Any, Any]:
        """The latest step's next observations and rewards, for the buffer.

        :param observations: the result of ``stored_observations``
        """
        finals = _final_observations(ended_envs(dones), infos)
        next_observations = each(np.array, observations) if finals else observations
        for env, seen in finals.items():
            for key, part in parts(self._unnormalized(seen, self._raw_finals.get(env))).items():
                parts(next_observations)[key][env] = part
        return next_observations, rewards if self.normalizer is None else self._raw_rewards
