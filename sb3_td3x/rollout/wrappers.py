"""The layers of a vector env: listing them, listening in between two of them, and copying them."""

import copy
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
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
# The wrappers whose state within an episode is known, and where they keep it.
EPISODE_STATE: dict[type, tuple[str, ...]] = dict.fromkeys(TRANSPARENT, ()) | {
    VecMonitor: ("episode_returns", "episode_lengths"),
    VecFrameStack: ("stacked_obs",),
    VecNormalize: ("returns", "old_obs", "old_reward"),
}


class Tap:
    """Stands in for the env inside a wrapper for one call, to see what that env returns.

    It cannot stay there, because SB3 requires the wrappers of training and evaluation envs to match one for one.
    """

    def __init__(self, wrapper: VecEnvWrapper, listener: Any) -> None:
        self._wrapper, self._venv, self._listener = wrapper, wrapper.venv, listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._venv, name)

    def insert(self) -> None:
        self._wrapper.venv = self  # type: ignore[assignment]

    def remove(self) -> None:
        self._wrapper.venv = self._venv

    def reset(self) -> Any:
        observations = self._venv.reset()
        self._listener(observations)
        return observations

    def step_wait(self) -> Any:
        result = self._venv.step_wait()
        self._listener(*result)
        return result

    def step(self, actions: Any) -> Any:
        self._venv.step_async(actions)
        return self.step_wait()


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


def gym_layers(env: gym.Env) -> list[Any]:
    return [env, *gym_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


class RewardNormalizer:
    """Normalises sampled rewards as a VecNormalize does, and leaves observations as they are."""

    def __init__(self, env: VecNormalize) -> None:
        self.normalize_reward = env.normalize_reward

    def normalize_obs(self, observations: Any) -> Any:
        return observations


def replay_normalizer(env: VecEnv) -> VecNormalize | RewardNormalizer | None:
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


def copy_env(env: VecEnv, memo: dict[int, Any]) -> VecEnv:
    """A deep copy of ``env``, or ``env`` itself if it holds processes, files or the like."""
    chain, trial = layers(env), dict(memo)
    if not isinstance(chain[-1], DummyVecEnv):
        return env
    # Wrappers are copied by hand: VecNormalize's own copy drops the env inside, and the others recurse for ever.
    trial.update({id(layer): object.__new__(type(layer)) for layer in chain})
    try:
        for layer in chain:
            state = {name: value for name, value in vars(layer).items() if name != "class_attributes"}
            vars(trial[id(layer)]).update(vars(layer) | copy.deepcopy(state, trial))
    except TypeError:
        return env
    memo.update(trial)
    return trial[id(env)]
