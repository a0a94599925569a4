"""Tells whether an env is still where a run left it, and brings a newly made env to that place."""

import copy
import zlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import wrappers as gym_wrappers
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_td3x.collect import episodes
from sb3_td3x.collect.episodes import Episode
from sb3_td3x.collect.source import FoldedRewards, monitors
from sb3_td3x.collect.stream import Stream
from sb3_td3x.observations import gymnasium_statistics
from sb3_td3x.observations.wrappers import TRANSPARENT, gym_layers, layers

LARGEST_STATE = 100_000  # A larger array in an env is taken for a data set.
# These change nothing that the model sees.
ONLOOKERS = (Monitor, gym_wrappers.RecordEpisodeStatistics, gym_wrappers.PassiveEnvChecker, gym_wrappers.RecordVideo)
# The vector wrappers whose state within an episode is known, and where they keep it.
EPISODE_STATE: dict[type, tuple[str, ...]] = dict.fromkeys(TRANSPARENT, ()) | {
    VecMonitor: ("episode_returns", "episode_lengths"),
    VecFrameStack: (),
    VecNormalize: ("returns", "old_obs", "old_reward"),
}


def _as_bytes(value: Any) -> bytes | None:
    """None if the value is no plain piece of state."""
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state).encode()
    if isinstance(value, list | tuple) and 0 < len(value) <= LARGEST_STATE and np.isscalar(value[0]):
        return repr(value).encode()
    if isinstance(value, int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        return array.tobytes() if array.size <= LARGEST_STATE and array.dtype != object else None
    return value.qpos.tobytes() + value.qvel.tobytes() if type(value).__name__ == "MjData" else None


def attributes(base: VecEnv) -> dict[str, int]:
    """A checksum of each plain attribute of the envs in this process."""
    return {
        f"{type(layer).__name__}.{name} of env {index}": zlib.crc32(contents)
        for index, env in enumerate(base.envs if isinstance(base, DummyVecEnv) else ())
        for layer in gym_layers(env)
        if not isinstance(layer, ONLOOKERS)
        for name, value in vars(layer).items()
        if name != "_np_random_seed" and (contents := _as_bytes(value)) is not None
    }


def episode_state(wrapper: Any) -> list[tuple[object, str]]:
    """Where a vector wrapper keeps that: objects, with the name of an attribute of each."""
    if type(wrapper) is VecFrameStack:
        stack = wrapper.stacked_obs
        return [(one, "stacked_obs") for one in vars(stack).get("sub_stacked_observations", {0: stack}).values()]
    return [(wrapper, name) for name in EPISODE_STATE.get(type(wrapper), ())]


@dataclass
class MonitorState:
    rewards: list[float]
    steps: int
    needs_reset: bool


@dataclass
class Position:
    """Where a vector env stood between two steps."""

    episodes: list[Episode]
    wrappers: list[str]  # The names of their classes, from the outside in.
    wrapper_states: list[list[Any]]
    monitors: list[MonitorState]
    identity: str = ""  # With ``calls``, see ``Usage``.
    calls: int = 0
    attributes: dict[str, int] | None = None
    shows_state: bool = False  # If running has changed no attribute, the env's state is elsewhere.

    @classmethod
    def of(cls, stream: Stream, at_first: dict[str, int] | None) -> Self:
        """:param at_first: the env's attributes before the run reset it"""
        outer, now = layers(stream.env)[:-1], attributes(stream.base)
        return cls(
            episodes=[
                Episode(one.generator, one.moments, bytes(one.actions), list(one.checksums))
                for one in stream.source.episodes
            ],
            wrappers=[type(wrapper).__name__ for wrapper in outer],
            wrapper_states=copy.deepcopy([[vars(one).get(name) for one, name in episode_state(w)] for w in outer]),
            monitors=[MonitorState([*one.rewards], len(one.rewards), one.needs_reset) for one in monitors(stream.base)],
            identity=stream.usage.identity(),
            calls=stream.usage.total(),
            attributes=now,
            shows_state=now != at_first,
        )

    def reach(self, stream: Stream, may_replay: bool) -> str | None:
        """Do what can be done to bring the env to this place. Gives None, or why the run cannot carry on there."""
        outer, base = layers(stream.env)[:-1], stream.base
        if [type(wrapper).__name__ for wrapper in outer] != self.wrappers or base.num_envs != len(self.episodes):
            return "the env has other vector wrappers than before, or another number of copies"
        alike, is_same_env = attributes(base) == self.attributes, stream.usage.identity() == self.identity
        is_untouched = alike and is_same_env and stream.usage.total() == self.calls
        unknown = [type(wrapper).__name__ for wrapper in outer if type(wrapper) not in EPISODE_STATE]
        if unknown and not is_untouched:
            return f"the state of {unknown[0]} is not known"
        if is_untouched or (alike and self.shows_state and not is_same_env):
            for monitor, state in zip(monitors(base), self.monitors, strict=False):
                monitor.needs_reset = state.needs_reset
                is_whole = len(state.rewards) == state.steps
                monitor.rewards = list(state.rewards) if is_whole else FoldedRewards(state.rewards, state.steps)
        elif failure := self._replay(base) if may_replay else "the env has moved on":
            return failure
        for wrapper, values in zip(outer, self.wrapper_states, strict=True):
            for (owner, name), value in zip(episode_state(wrapper), values, strict=True):
                setattr(owner, name, copy.deepcopy(value))
        stream.source.episodes = [
            Episode(one.generator, one.moments, bytearray(one.actions), list(one.checksums)) for one in self.episodes
        ]
        return None

    def _replay(self, base: VecEnv) -> str | None:
        statistics = gymnasium_statistics.read(base)  # These have counted the episodes already.
        try:
            failures = (episodes.replay(base, index, episode) for index, episode in enumerate(self.episodes))
            return next(filter(None, failures), None)
        finally:
            gymnasium_statistics.write(base, statistics)

    def difference(self, base: VecEnv) -> str | None:
        """After ``reach``: state that outlasts episodes, such as a curriculum's counter, which a replay misses."""
        now = attributes(base)
        differing = [name for name, value in (self.attributes or {}).items() if now.get(name, value) != value]
        return f"{differing[0]} is not as it was" if differing else None
