"""Counts the steps and resets of an env, whoever makes them, so that a run can tell that its env has moved on.

Nothing less will do: a robot keeps its state where no attribute shows it. So the methods are replaced on the env object
itself, and stay so between calls of ``learn()``.
"""

import inspect
import uuid
from typing import Any, override

from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_td3x.collect.checks import as_step
from sb3_td3x.observations.gymnasium_vector import GymnasiumVecEnv
from sb3_td3x.observations.wrappers import gym_layers


class Counted:
    """Stands in for a method of one object. It can be copied and pickled along with that object."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name, self.replaced = owner, name, vars(owner).get(name)
        self.identity, self.calls = uuid.uuid4().hex, 0

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or getattr(type(self.owner), self.name).__get__(self.owner)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self.__wrapped__(*args, **kwargs)


class CountedStep(Counted):
    """It also makes a number of the reward, before SB3's ``Monitor`` would fail on an array."""

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return as_step(self.__wrapped__(*args, **kwargs))


class CountedByName(Counted):
    """For a method that calls another by its name, in envs that are out of reach."""

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += (args[0] if args else kwargs.get("method_name", kwargs.get("name"))) in ("reset", "step")
        return self.__wrapped__(*args, **kwargs)


def _counted(owner: object, name: str, kind: type[Counted] = Counted) -> Counted:
    present = vars(owner).get(name)
    if not isinstance(present, Counted) or present.owner is not owner:
        vars(owner)[name] = kind(owner, name)
    return vars(owner)[name]


def _count_local(env: Any) -> list[Counted]:
    monitored = [layer.env for layer in gym_layers(env) if isinstance(layer, Monitor)]
    steps = [_counted(layer, "step", CountedStep) for layer in (env.unwrapped, *monitored)]
    return [_counted(env.unwrapped, "reset"), *steps]


def _count_remote(env: object) -> list[Counted]:
    kinds = {"reset": Counted, "step": Counted, "step_async": Counted, "env_method": CountedByName}
    kinds["call"] = CountedByName
    return [
        _counted(env, name, kind) for name, kind in kinds.items() if inspect.isfunction(getattr(type(env), name, None))
    ]


class Usage:
    """:param base: the innermost env that has SB3's interface"""

    def __init__(self, base: VecEnv) -> None:
        inner = base.vector_env.unwrapped if isinstance(base, GymnasiumVecEnv) else base
        is_local = isinstance(base, DummyVecEnv) or isinstance(inner, SyncVectorEnv)
        local = vars(inner)["envs"] if is_local else []
        self._counters = [counter for env in local for counter in _count_local(env)] or _count_remote(inner)
        self._own = [] if local else self._counters[:1]

    def note_own_call(self) -> None:
        """Count a step that goes round the counted methods, so that another model with this env sees it."""
        for counter in self._own:
            counter.calls += 1

    def total(self) -> int:
        return sum([counter.calls for counter in self._counters])

    def identity(self) -> str:
        """A name for these very envs, and for their copies."""
        return "".join(counter.identity[:8] for counter in self._counters)
