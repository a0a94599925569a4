"""Steps a vector env through its wrappers, and gives each transition as the replay buffer should hold it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_td3x.collect.checks import EnvError
from sb3_td3x.collect.source import Batched, source_for
from sb3_td3x.collect.usage import Usage
from sb3_td3x.observations.parts import each, parts
from sb3_td3x.observations.wrappers import Outcome, Tap, layers, replay_normalizer


def ended_envs(dones: Any) -> list[int]:
    return np.asarray(dones).nonzero()[0].tolist()


def _final_observations(dones: np.ndarray, infos: list[dict[str, Any]]) -> dict[int, Any]:
    """By env, the observations on which episodes ended. The env has already replaced them with first ones."""
    return {env: final for env in ended_envs(dones) if (final := infos[env].get("terminal_observation")) is not None}


class Stream:
    """One vector env, for the length of one ``learn()``."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self._normalizer = env, replay_normalizer(env)
        *wrappers, self.base = layers(env)
        self.source = source_for(self.base)
        self.usage = Usage(self.base, steps_itself=isinstance(self.source, Batched))
        self._calls: int | None = None  # How often the env had been used, after our own last call.
        # The latest that went into the VecNormalize. It clips the final observations, and a callback may step it again.
        self._raw_observations: Any = None
        self._raw_rewards: Any = None
        self._raw_finals: dict[int, Any] = {}
        self._outer = Batched(env) if wrappers else self.source
        inner, self._taps = unwrap_vec_normalize(env), []
        if wrappers and inner is not wrappers[-1]:
            self._taps.append(Tap(wrappers[-1], self.source.reset, self.source.step))
        if inner is not None:
            self._raw = self.source if inner is wrappers[-1] else Batched(inner.venv)
            self._taps.append(Tap(inner, self._reset_raw, self._step_raw))

    def _reset_raw(self) -> Any:
        observations = self._raw.reset()
        self._raw_observations = each(np.array, observations)
        return observations

    def _step_raw(self, actions: np.ndarray) -> Outcome:
        observations, rewards, dones, infos = outcome = self._raw.step(actions)
        self._raw_observations, self._raw_rewards = each(np.array, observations), rewards.copy()
        self._raw_finals = {env: each(np.array, final) for env, final in _final_observations(dones, infos).items()}
        return outcome

    def _call[T](self, method: Callable[..., T], timestep: int, *arguments: np.ndarray) -> T:
        self.usage.note_own_call()
        try:
            for tap in self._taps:
                tap.insert()
            result = method(*arguments)
        except EnvError as error:
            raise error.at(timestep) from error.__cause__
        finally:
            for tap in self._taps:
                tap.remove()
        self.note_usage()
        return result

    def reset(self, timestep: int) -> Any:
        return self._call(self._outer.reset, timestep)

    def step(self, actions: np.ndarray, timestep: int) -> Outcome:
        return self._call(self._outer.step, timestep, actions)

    def note_usage(self) -> None:
        self._calls = self.usage.total()

    def was_used_elsewhere(self) -> bool:
        return self._calls != self.usage.total()

    def stored_observations(self, seen: Any, raw: Any = None) -> Any:
        """The latest observations, or some final ones, for the buffer."""
        if self._normalizer is None or not (isinstance(self._normalizer, VecNormalize) and self._normalizer.norm_obs):
            return seen
        raw = self._raw_observations if raw is None else raw
        return seen | {key: raw[key] for key in self._normalizer.norm_obs_keys or ()} if isinstance(seen, dict) else raw

    def stored_outcome(self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> tuple[Any, Any]:
        """The latest step's next observations and rewards, for the buffer.

        :param observations: the result of ``stored_observations``
        """
        finals = _final_observations(dones, infos)
        next_observations = each(np.array, observations) if finals else observations
        for env, seen in finals.items():
            for key, part in parts(self.stored_observations(seen, self._raw_finals.get(env))).items():
                parts(next_observations)[key][env] = part
        return next_observations, rewards if self._normalizer is None else self._raw_rewards
