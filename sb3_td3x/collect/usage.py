"""Counts the steps and resets of an env, whoever makes them, so that a run can tell that its env has moved on.

Nothing less will do: a robot keeps its state where no attribute shows it. So the methods are replaced on the env object
itself, and stay so between calls of ``learn()``. Copies and pickles of the env are made without the replacements.
"""

import copy
import inspect
import uuid
from operator import attrgetter
from typing import Any, override

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_td3x.collect.checks import Observations, as_step
from sb3_td3x.observations.gymnasium_vector import GymnasiumVecEnv
from sb3_td3x.observations.wrappers import gym_layers

ADDED_BY_MAKE = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)  # They change no reward.
_calls = attrgetter("calls")


class StandIn:
    """Takes the place of a method on one object."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name, self.replaced = owner, name, vars(owner).get(name)

    @property
    def __wrapped__(self) -> Any:
        if self.replaced is not None:
            return self.replaced
        method = getattr(type(self.owner), self.name)
        return method.__get__(self.owner) if hasattr(method, "__get__") else method

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)


class OwnState(StandIn):
    """For ``__getstate__``. A shallow copy that kept the stand-ins would step the original."""

    def __call__(self) -> Any:
        state = self.__wrapped__()
        return (
            (_without_stand_ins(state[0]), *state[1:]) if state and type(state) is tuple else _without_stand_ins(state)
        )


def _without_stand_ins(state: Any) -> Any:
    if type(state) is not dict:
        return state
    own = {name: value for name, value in state.items() if not isinstance(value, StandIn)}
    return own | {name: state[name].replaced for name in state.keys() - own if state[name].replaced is not None}


class Counted(StandIn):
    def __init__(self, owner: object, name: str) -> None:
        super().__init__(owner, name)
        self.identity, self.calls = uuid.uuid4().hex, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self.__wrapped__(*args, **kwargs)


class CountedStep(Counted):
    """It can also guard a result, where other libraries' code meets it before ours does."""

    checks = False  # SB3's ``Monitor`` and Gymnasium's ``SyncVectorEnv`` fail on a reward that is an array.
    observations: Observations | None = None  # The latter does not say what is wrong with one.
    copies_final = False  # Vector envs reset an env before they copy its last observation.

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        result = self.__wrapped__(*args, **kwargs)
        if self.checks:
            result = as_step(result)
        if self.observations is not None:
            self.observations.put(self.observations.empty(1), 0, result[0])
        if self.copies_final and any(map(np.any, result[2:4])):
            return copy.deepcopy(result[0]), *result[1:]
        return result


class CountedByName(Counted):
    """For a method that calls another by its name, in envs that are out of reach."""

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += (args[0] if args else kwargs.get("method_name", kwargs.get("name"))) in ("reset", "step")
        return self.__wrapped__(*args, **kwargs)


def stand_in[T: StandIn](owner: object, name: str, kind: type[T]) -> T:
    """The one that is there, or a new one."""
    for key, key_kind in (("__getstate__", OwnState), (name, kind)):
        present = vars(owner).get(key)
        if isinstance(present, StandIn) and present.owner is not owner:  # The object's own ``__copy__`` brought it.
            vars(owner)[key] = present = present.replaced
        if not isinstance(present, key_kind):
            vars(owner)[key] = key_kind(owner, key)
    return vars(owner)[name]


def _guard_monitors(env: Any) -> None:
    """Other wrappers may want a reward as it comes, such as one that weighs several objectives."""
    for monitor in (layer for layer in gym_layers(env) if isinstance(layer, Monitor)):
        source = next(layer for layer in gym_layers(monitor.env) if type(layer) not in ADDED_BY_MAKE)
        stand_in(source, "step", CountedStep).checks = True


def _count_local(env: Any) -> list[Counted]:
    _guard_monitors(env)
    return [stand_in(env.unwrapped, "reset", Counted), stand_in(env.unwrapped, "step", CountedStep)]


def _count_remote(env: object) -> list[Counted]:
    kinds = {"reset": Counted, "step": Counted, "step_async": Counted, "env_method": CountedByName}
    kinds["call"] = CountedByName
    return [
        stand_in(env, name, kind) for name, kind in kinds.items() if inspect.isfunction(getattr(type(env), name, None))
    ]


class Usage:
    def __init__(self, base: VecEnv, steps_itself: bool) -> None:
        """
        :param base: the innermost env that has SB3's interface
        :param steps_itself: False if its envs are stepped one by one from outside
        """
        inner = base.vector_env.unwrapped if isinstance(base, GymnasiumVecEnv) else base
        is_local = isinstance(base, DummyVecEnv) or isinstance(inner, SyncVectorEnv)
        local = vars(inner)["envs"] if is_local else []
        self._counters = [counter for env in local for counter in _count_local(env)] or _count_remote(inner)
        for env in local if steps_itself else ():
            step = stand_in(env, "step", CountedStep)
            step.copies_final = True
            if type(inner) is SyncVectorEnv:
                step.checks, step.observations = True, Observations(inner.single_observation_space)
        self._own = [] if local else self._counters[:1]

    def note_own_call(self) -> None:
        """Count a step that goes round the counted methods, so that another model with this env sees it."""
        for counter in self._own:
            counter.calls += 1

    def total(self) -> int:
        return sum(map(_calls, self._counters))

    def identity(self) -> str:
        """A name for these very envs."""
        return "".join(counter.identity[:8] for counter in self._counters)
