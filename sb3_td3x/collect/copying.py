"""Copies a vector env, for ``copy.deepcopy(model)``."""

import copy
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_td3x.observations.wrappers import layers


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
