"""Which classes a file may name, and how they are found.

A file can name no function, and makes nothing be imported. A class must be loaded already, and derive from a base that
its place in the file calls for.
"""

import enum
import gc
import sys
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_td3x.algorithm.context import BaseRule
from sb3_td3x.settings import SCHEDULED

SCHEDULES = (LinearSchedule, ConstantSchedule, FloatSchedule)
OBJECT_BASES = (ActionNoise, BaseBuffer, spaces.Space, RunningMeanStd, *SCHEDULES)  # Their instances are plain data.
CLASS_BASES = (torch.nn.Module, torch.optim.Optimizer, np.generic, enum.Enum, BaseRule, *OBJECT_BASES)
# By the name of a field or key: the bases of what TD3X or SB3 will call from there.
EXPECTED: dict[object, tuple[type, ...]] = dict.fromkeys((*SCHEDULED, "value_schedule"), SCHEDULES) | {
    "model_class": (BaseAlgorithm,),
    "rule": (BaseRule,),
    "policy_class": (BasePolicy,),
    "features_extractor_class": (BaseFeaturesExtractor,),
    "activation_fn": (torch.nn.Module,),
    "optimizer_class": (torch.optim.Optimizer,),
    "replay_buffer_class": (BaseBuffer,),
    "replay_buffer": (BaseBuffer,),
    "action_noise": (ActionNoise,),
}
LIBRARIES = ("sb3_td3x", "stable_baselines3", "sb3_contrib", "gymnasium")
NUMBER_TYPES = {f"builtins:{kind.__name__}": kind for kind in (bool, int, float)}  # As dtypes.
MOVED = {"sb3_td3x.normalization": "sb3_td3x.observations.normalizer", "__mp_main__": "__main__"}

_marks: WeakKeyDictionary[type, str] = WeakKeyDictionary()


class UntrustedError(Exception):
    """Only code from the file could restore this value. The message says what the value is."""


class Place(NamedTuple):
    """Where a value stands in a file."""

    expected: tuple[type, ...] | None = None
    home: str | None = None  # The module of the user's own object around it, whose other classes it may use.

    def under(self, key: object) -> Place:
        return Place(EXPECTED.get(key), self.home)

    def inside(self, kind: type) -> Place:
        return Place(None, self.home if kind.__module__.partition(".")[0] in LIBRARIES else kind.__module__)

    def allows(self, kind: type, bases: tuple[type, ...]) -> bool:
        return issubclass(kind, self.expected or bases) or (self.expected is None and kind.__module__ == self.home)


def name_of(kind: type) -> str:
    return f"{MOVED.get(kind.__module__, kind.__module__)}:{kind.__qualname__}"


def in_module(name: str) -> object:
    """Read through ``vars``, since a module's own ``__getattr__`` may import more."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(MOVED.get(module, module))
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def mark_of(kind: type) -> str:
    """Tells a class that was made inside a function from others of its name, for as long as this process lasts."""
    return _marks.setdefault(kind, uuid.uuid4().hex)


def _descendants(bases: Iterable[type]) -> Iterator[type]:
    for base in bases:
        yield base
        yield from _descendants(type.__subclasses__(base))


def _namesakes(name: str, bases: tuple[type, ...]) -> set[type]:
    return {kind for kind in _descendants(bases) if name in (name_of(kind), f"{kind.__module__}:{kind.__name__}")}


def find(name: str, mark: str | None, place: Place, bases: tuple[type, ...], given: Iterable[type]) -> type:
    """:param given: classes that the caller has passed again, which stand for those of their names"""
    if name in NUMBER_TYPES and place.expected is None and bases is CLASS_BASES:
        return NUMBER_TYPES[name]
    short_name = name.rpartition(":")[2].rpartition(".")[2]
    candidates: list[object] = [kind for kind in given if kind.__name__ == short_name]
    candidates += [in_module(name), *(kind for kind, own in list(_marks.items()) if own == mark)]
    for kind in candidates:
        if isinstance(kind, type) and place.allows(kind, bases):
            return kind
    if len(namesakes := _namesakes(name, place.expected or bases)) > 1:
        del namesakes
        gc.collect()  # A class outlives the function that made it until then.
        namesakes = _namesakes(name, place.expected or bases)
    if len(namesakes) == 1:
        return namesakes.pop()
    if in_module(name) is None and not namesakes:
        raise UntrustedError(f"of the class {name}, which is not imported here (importing it first may be enough)")
    raise UntrustedError(f"made with {name}, which a file may not use there")


def shadows_a_method(kind: type, state: object) -> bool:
    return isinstance(state, dict) and any(callable(getattr(kind, str(name), None)) for name in state)
