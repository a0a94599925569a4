"""Reads and writes the statistics of Gymnasium's own normalising wrappers, wherever their envs run."""

from typing import Any

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_td3x.observations.gymnasium_vector import GymnasiumVecEnv
from sb3_td3x.observations.preprocessing import Moments
from sb3_td3x.observations.wrappers import gym_layers

ATTRIBUTES = {"obs_rms": NormalizeObservation, "return_rms": NormalizeReward, "discounted_reward": NormalizeReward}
VECTOR_ATTRIBUTES = {"obs_rms": vector.NormalizeObservation, "return_rms": vector.NormalizeReward}


def _vector_owners(base: VecEnv) -> dict[str, Any]:
    found = gym_layers(base.vector_env) if isinstance(base, GymnasiumVecEnv) else []
    return {
        f"vector.{name}": getattr(layer, name)
        for name, kind in VECTOR_ATTRIBUTES.items()
        for layer in found
        if isinstance(layer, kind)
    }


def has(base: VecEnv, name: str) -> bool:
    """Whether each env has the wrapper with that attribute. Processes that are in a step cannot be asked."""
    is_known = isinstance(base, DummyVecEnv | SubprocVecEnv) and not vars(base).get("waiting")
    return is_known and name in ATTRIBUTES and all(base.env_is_wrapped(ATTRIBUTES[name]))


def _plain(value: Any) -> Moments | np.ndarray:
    return Moments.of(value) if hasattr(value, "count") else np.array(value)


def read(base: VecEnv) -> dict[str, list[Moments | np.ndarray]]:
    """By attribute, a value for each env, or a single one for a wrapper around a Gymnasium vector env."""
    found = {name: base.get_attr(name) for name in ATTRIBUTES if has(base, name)}
    found |= {name: [running] for name, running in _vector_owners(base).items()}
    return {name: list(map(_plain, values)) for name, values in found.items()}


def write_one(base: VecEnv, name: str, index: int, value: Moments | np.ndarray) -> None:
    restored = value.copy_to(base.get_attr(name, index)[0]) if isinstance(value, Moments) else value.copy()
    base.env_method("set_wrapper_attr", name, restored, indices=index)


def write(base: VecEnv, saved: dict[str, list[Moments | np.ndarray]], overwrite: bool = True) -> None:
    """Without ``overwrite``, only wrappers that have been reset at most are given the statistics."""
    present, owners = read(base) if saved else {}, _vector_owners(base)
    for name in saved.keys() & present.keys():
        for index, own in enumerate(present[name]):
            value, resets = saved[name][index % len(saved[name])], base.num_envs if name in owners else 1
            if overwrite or (isinstance(own, Moments) and own.count < resets + 1):
                value.copy_to(owners[name]) if name in owners else write_one(base, name, index, value)  # type: ignore[union-attr]
