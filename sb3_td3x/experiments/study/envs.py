"""Makes the envs of a run, for training and for evaluation alike."""

import importlib
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version

from sb3_td3x.experiments.study import imports


class Wrapper(NamedTuple):
    path: str
    arguments: dict[str, Any]


class Recipe(NamedTuple):
    source: str  # A Gymnasium id, perhaps after the module that registers it, or the import path of a maker of envs.
    arguments: dict[str, Any]
    wrappers: list[Wrapper]  # The innermost first.

    def make(self) -> gym.Env:
        env = gym.make(_spec(self.source), **self.arguments)
        for wrapper in self.wrappers:
            env = imports.find(wrapper.path)(env, **imports.resolved(wrapper.arguments))
        return env


def _spec(source: str) -> str | EnvSpec:
    if not imports.PATH.fullmatch(source):
        return source
    module, _, name = source.partition(":")
    importlib.import_module(module)
    if name in gym.registry or find_highest_version(None, name) is not None:  # An id without its version.
        return source
    return EnvSpec(name, imports.find(source))
