"""The layers of a vector env: listing them, listening in between two of them, and what replay must repeat."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
    unwrap_vec_normalize,
)

# These change no reward, and no observation that VecNormalize has normalised.
TRANSPARENT = (VecMonitor, VecCheckNan, VecVideoRecorder, VecTransposeImage)


type Outcome = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]  # Observations, rewards, dones and infos.


class Tap:
    """Stands in for the env inside a wrapper for one call, and serves that call with the given functions.

    It cannot stay there, because SB3 requires the wrappers of training and evaluation envs to match one for one.
    """

    def __init__(self, wrapper: VecEnvWrapper, reset: Callable[[], Any], step: Callable[[np.ndarray], Outcome]) -> None:
        self._wrapper, self._venv, self.reset, self.step = wrapper, wrapper.venv, reset, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._venv, name)

    def insert(self) -> None:
        self._wrapper.venv = self  # type: ignore[assignment]

    def remove(self) -> None:
        self._wrapper.venv = self._venv

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Outcome:
        return self.step(self._actions)


def layers(env: VecEnv) -> list[Any]:
    """The wrappers from the outside in, and last the innermost env that has SB3's interface."""
    found: list[Any] = [env]
    while isinstance(found[-1], VecEnvWrapper) and isinstance(found[-1].venv, VecEnv | Tap):
        if isinstance(found[-1].venv, Tap):  # Ctrl-C can strike while a tap is being removed.
            found[-1].venv.remove()
        found.append(found[-1].venv)
    return found


def normalizers(env: VecEnv | None) -> list[VecNormalize]:
    return [] if env is None else [layer for layer in layers(env) if isinstance(layer, VecNormalize)]


def gym_layers(env: gym.Env | gym.vector.VectorEnv) -> list[Any]:
    """The same for an env of Gymnasium's."""
    return [env, *gym_layers(env.env)] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else [env]


class RewardNormalizer:
    """Normalises sampled rewards as a VecNormalize does, and leaves observations as they are."""

    def __init__(self, env: VecNormalize) -> None:
        self.normalize_reward = env.normalize_reward

    def normalize_obs(self, observations: Any) -> Any:
        return observations


type SampleNormalizer = VecNormalize | RewardNormalizer | None


def replay_normalizer(env: VecEnv) -> SampleNormalizer:
    """What is left to do to stored transitions when they are sampled.

    Raw values are stored and normalised with the latest statistics, unless a wrapper outside the VecNormalize changes
    them further. Then they are stored as the policy saw them.
    """
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        return None
    chain = layers(env)
    outside = {type(wrapper) for wrapper in chain[: chain.index(normalizer)]} - set(TRANSPARENT)
    return normalizer if not outside else RewardNormalizer(normalizer) if outside == {VecFrameStack} else None
