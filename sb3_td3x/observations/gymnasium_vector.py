"""Gives a Gymnasium ``VectorEnv`` the interface of SB3's, in each autoreset mode."""

import time
import warnings
from typing import Any, override

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_td3x.observations.parts import each, parts
from sb3_td3x.observations.wrappers import Outcome

NO_STEP = "autoreset"  # In an env's info: it spent this step on its reset, and ignored the action.
OVERWRITTEN = (
    "An episode ended on the very observation that the next began with. If the env reuses its observation array, "
    "AsyncVectorEnv loses the last one in same-step mode, and a false step is stored. "
    "Return a copy, or use another mode."
)


def as_vec_env(env: VectorEnv) -> VecEnv:
    """A bare ``SyncVectorEnv`` is only a list of envs, which SB3's own class can step and a resumed run can replay."""
    if type(env) is not SyncVectorEnv:
        return GymnasiumVecEnv(env)
    return DummyVecEnv([lambda one=one: one if is_wrapped(one, Monitor) else Monitor(one) for one in env.envs])  # type: ignore[misc]


def _info_of(infos: dict[str, Any], index: int, count: int) -> dict[str, Any]:
    """One env's share of Gymnasium's dict of arrays, in which ``_key`` says which envs have a ``key``."""
    found = {}
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if not is_mask and (f"_{key}" not in infos or infos[f"_{key}"][index]):
            if isinstance(values, dict):
                found[key] = _info_of(values, index, count)
            else:
                found[key] = values[index] if getattr(values, "shape", ())[:1] == (count,) else values
    return found


class GymnasiumVecEnv(VecEnv):
    """It also does the work of SB3's ``Monitor``.

    In next-step mode an env that has ended needs a step of its own to reset, while the others go on. Its info then has
    ``NO_STEP``. Gymnasium's bare ``AsyncVectorEnv`` can reset some of its envs at once, and is spared that step.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env = env
        declared = vars(env.unwrapped).get("autoreset_mode", env.metadata.get("autoreset_mode", "NextStep"))
        self.mode = AutoresetMode(declared)
        if self.mode is AutoresetMode.NEXT_STEP and type(env) is AsyncVectorEnv:
            self.mode = AutoresetMode.DISABLED
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._started, self._resetting = time.time(), np.zeros(env.num_envs, bool)
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)

    @override
    def reset(self) -> Any:
        observations, infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = [_info_of(infos, index, self.num_envs) for index in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        self._resetting[:] = self._returns[:] = self._lengths[:] = 0
        return each(np.array, observations)

    @override
    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    @override
    def step_wait(self) -> Outcome:
        observations, *columns, batched_infos = self.vector_env.step(self._actions)
        for name, column in zip(("rewards", "terminations", "truncations"), columns, strict=True):
            if np.size(column) != self.num_envs:
                raise ValueError(f"{name} of the shape {np.shape(column)} came from {self.num_envs} envs.")
        rewards, terminated, truncated = (np.array(column).reshape(-1) for column in columns)
        observations, dones = each(np.array, observations), np.logical_or(terminated, truncated)
        infos = [_info_of(batched_infos, index, self.num_envs) for index in range(self.num_envs)]
        self._returns += rewards
        self._lengths += ~self._resetting
        for index in np.flatnonzero(self._resetting):
            infos[index][NO_STEP] = True
        for index in np.flatnonzero(dones):
            self._end_episode(index, infos, observations, is_cut=not terminated[index])
        self._resetting[:] = False
        return self._after_resets(observations, dones), rewards.astype(np.float32), dones, infos

    def _end_episode(self, index: Any, infos: list[dict[str, Any]], observations: Any, is_cut: bool) -> None:
        final = each(lambda part: part[index].copy(), observations)
        if self.mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in infos[index]:
                raise ValueError(f"Env {index} ended in same-step mode, but its info has no 'final_obs'.")
            first, final = final, infos[index]["final_obs"]
            infos[index] = dict(infos[index].get("final_info") or {})
            if (
                is_cut
                and isinstance(self.vector_env.unwrapped, AsyncVectorEnv)
                and data_equivalence(first, final, True)
            ):
                warnings.warn(OVERWRITTEN, stacklevel=2)
        episode = {"r": float(self._returns[index]), "l": int(self._lengths[index]), "t": time.time() - self._started}
        infos[index] |= {"terminal_observation": final, "TimeLimit.truncated": is_cut}
        infos[index].setdefault("episode", episode)  # RecordEpisodeStatistics may have seen the rewards unscaled.
        self._returns[index] = self._lengths[index] = 0

    def _after_resets(self, observations: Any, dones: np.ndarray) -> Any:
        if self.mode is AutoresetMode.SAME_STEP or not dones.any():
            return observations
        if self.mode is AutoresetMode.DISABLED:
            firsts = self.vector_env.reset(options={"reset_mask": dones.copy()})[0]
        elif dones.all():
            firsts = self.vector_env.step(self._actions)[0]
        else:
            self._resetting[:] = dones
            return observations
        for key, part in parts(observations).items():
            part[dones] = np.asarray(parts(firsts)[key])[dones]
        return observations

    @override
    def close(self) -> None:
        self.vector_env.close()

    @override
    def get_images(self) -> Any:
        return self.vector_env.render()

    def _has_own_envs(self, name: str) -> bool:
        inner = self.vector_env.unwrapped  # Asking a process for what it lacks would end it.
        return isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name))

    @override
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        inner: Any = self.vector_env.unwrapped
        if self._has_own_envs(attr_name):
            values = inner.call("get_wrapper_attr", attr_name)
        else:
            values = [getattr(inner, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    @override
    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        inner = self.vector_env.unwrapped
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            inner.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(inner, attr_name, value)

    @override
    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name != "compute_reward":  # HER asks the first env alone, and asking all does no harm.
            self._require_all(indices)
        inner: Any = self.vector_env.unwrapped
        if self._has_own_envs(method_name):
            results = inner.call(method_name, *args, **kwargs)
        else:
            results = [getattr(inner, method_name)(*args, **kwargs)] * self.num_envs
        return [results[index] for index in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise ValueError("A Gymnasium vector env can only change all of its envs at once: leave out indices.")

    @override
    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
