"""Tells whether an env is still where a run left it, and brings a newly made env to that place.

Gymnasium has no way to save an env. But an episode of a simulator is fixed by the state of ``np_random`` before its
reset and by its actions, so it can be played again. Whether that worked is checked, never assumed.
"""

import copy
import hashlib
import uuid
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils import seeding
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_td3x.observations.parts import each, parts
from sb3_td3x.rollout.wrappers import EPISODE_STATE, gym_layers, layers

LONGEST_REPLAY = 10_000  # Steps of one episode. Older actions are forgotten, so that memory stays flat.
LARGEST_STATE = 100_000  # A larger array in an env is taken for a data set.
MONITOR_STATE = ("rewards", "needs_reset")


def _plain(value: Any) -> Any:
    """``value`` in a form that can be compared, or None if it is no plain piece of state."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, list | tuple) and 0 < len(value) <= LARGEST_STATE and np.isscalar(value[0]):
        return value
    if isinstance(value, int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        return array.tobytes() if array.size <= LARGEST_STATE and array.dtype != object else None
    if type(value).__name__ == "MjData":
        return value.qpos.tobytes(), value.qvel.tobytes()
    return None


def _local_envs(base: VecEnv) -> list[list[Any]]:
    return [gym_layers(env) for env in base.envs] if isinstance(base, DummyVecEnv) else []


def _monitors(base: VecEnv) -> list[Monitor]:
    return [layer for env in _local_envs(base) for layer in env if isinstance(layer, Monitor)]


def _digest(base: VecEnv) -> str:
    """A hash of the plain attributes of the envs in this process."""
    namespaces = [vars(layer) for env in _local_envs(base) for layer in env if not isinstance(layer, Monitor)]
    state = [(name, _plain(value)) for namespace in namespaces for name, value in sorted(namespace.items())]
    state = [entry for entry in state if entry[1] is not None and entry[0] != "_np_random_seed"]
    return hashlib.sha256(repr(state).encode()).hexdigest()


def _reset_infos(base: VecEnv) -> Any:
    return vars(base).get("reset_infos") or (None,)  # Adapters for other libraries' envs may have none.


def _generator_state(generator: Any) -> Any:
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None


def _stamp(base: Any) -> str:
    """A name for this very object, until it is next stepped or reset, when SB3's envs replace their infos."""
    latest = (_reset_infos(base), *_reset_infos(base), *vars(base).get("buf_infos", ()))
    seen, name = vars(base).get("_td3x_stamp", ((), ""))
    if list(map(id, seen)) != list(map(id, latest)):
        name = uuid.uuid4().hex
        base._td3x_stamp = (latest, name)
    return name


def _generator_states(base: VecEnv, envs: list[int]) -> list[Any]:
    if not isinstance(base, DummyVecEnv | SubprocVecEnv):
        return [None] * len(envs)
    return [_generator_state(generator) for generator in base.get_attr("np_random", envs)]


class Episode(NamedTuple):
    """How one env's present episode began."""

    generator_before: Any
    generator_after: Any
    observation: Any
    step: int


class Journal:
    """The episodes in progress, in enough detail to play them again. It starts just before the env is reset."""

    def __init__(self, env: VecEnv) -> None:
        base = layers(env)[-1]
        self.digest_before = _digest(base)
        self.actions: deque[np.ndarray] = deque(maxlen=LONGEST_REPLAY)
        self.steps = 0
        states = _generator_states(base, list(range(env.num_envs)))
        for index, seed in enumerate(vars(base).get("_seeds", ())):  # The coming reset will use these.
            states[index] = states[index] if seed is None else seeding.np_random(seed)[0].bit_generator.state
        self.episodes = [Episode(None, state, None, 0) for state in states]

    def begin(self, base: VecEnv, envs: list[int], observations: Any) -> None:
        """Note that some envs have been reset. Their generators are taken to have rested since the reset before."""
        for env, state in zip(envs, _generator_states(base, envs), strict=True):
            first = each(lambda part, env=env: part[env].copy(), observations)
            self.episodes[env] = Episode(self.episodes[env].generator_after, state, first, self.steps)
        for _ in range(len(self.actions) - self.steps + min(episode.step for episode in self.episodes)):
            self.actions.popleft()

    def record(self, actions: np.ndarray) -> None:
        self.actions.append(actions.copy())
        self.steps += 1


def _same(expected: Any, found: Any) -> bool:
    matches = each(lambda a, b: np.array_equal(a, np.asarray(b, a.dtype)), expected, found)
    return all(parts(matches).values())


class Bookmark:
    """Where a vector env stood between two steps.

    :param observations: the latest ones, from beneath all wrappers
    """

    def __init__(self, env: VecEnv, journal: Journal, observations: Any) -> None:
        *wrappers, base = layers(env)
        self.journal, self.observations = journal, each(np.array, observations)
        self.digest, self.stamp = _digest(base), _stamp(base)
        self.kinds = [type(wrapper).__name__ for wrapper in wrappers]
        self.wrapper_states = [_read(wrapper, EPISODE_STATE.get(type(wrapper), ())) for wrapper in wrappers]
        self.monitor_states = [_read(monitor, MONITOR_STATE) for monitor in _monitors(base)]

    def resume(self, env: VecEnv, may_replay: bool) -> bool:
        """Whether the run can carry on in ``env``, once this has done what it can to bring it to the place."""
        *wrappers, base = layers(env)
        if [type(wrapper).__name__ for wrapper in wrappers] != self.kinds or env.num_envs != len(self.journal.episodes):
            return False
        alike = _digest(base) == self.digest
        untouched = alike and _stamp(base) == self.stamp
        if not untouched and any(type(wrapper) not in EPISODE_STATE for wrapper in wrappers):
            return False
        # If running has not changed the digest, the env keeps its state elsewhere, and a match proves nothing.
        if untouched or (alike and self.digest != self.journal.digest_before):
            for monitor, state in zip(_monitors(base), self.monitor_states, strict=False):
                vars(monitor).update(copy.deepcopy(state))
        elif not (may_replay and all(self._replay(base, index) for index in range(env.num_envs))):
            return False
        for wrapper, state in zip(wrappers, self.wrapper_states, strict=True):
            vars(wrapper).update(copy.deepcopy(state))
        return True

    def _replay(self, base: VecEnv, index: int) -> bool:
        episode, actions = self.journal.episodes[index], list(self.journal.actions)
        length = self.journal.steps - episode.step
        if episode.generator_before is None or length > len(actions):
            return False
        generator = np.random.Generator(getattr(np.random, episode.generator_before["bit_generator"])())
        generator.bit_generator.state = episode.generator_before
        base.set_attr("np_random", generator, index)
        observation, _ = base.env_method("reset", indices=index)[0]
        if not _same(episode.observation, observation):
            return False
        for action in actions[len(actions) - length :]:
            observation, _, terminated, truncated, _ = base.env_method("step", action[index], indices=index)[0]
            if terminated or truncated:
                return False
        return _same(each(lambda part: part[index], self.observations), observation)


def _read(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return copy.deepcopy({name: vars(owner)[name] for name in names if name in vars(owner)})


class Tripwire:
    """Notices, at little cost, that a callback has run episodes in the training env."""

    def __init__(self, env: VecEnv) -> None:
        self.base = layers(env)[-1]
        first = next(iter(_local_envs(self.base)), [])
        self.limit = next((layer for layer in first if isinstance(layer, TimeLimit)), None)
        self.seen: tuple[Any, ...] = ()

    def _look(self) -> tuple[Any, ...]:
        # A reset through the vector env replaces these infos. One that goes round it shows in the time limit's count
        # or, if that was 0 already, in the generator.
        steps = self.limit._elapsed_steps if self.limit else None
        state = _generator_state(self.limit.np_random) if self.limit and steps == 0 else None
        infos = _reset_infos(self.base)
        return infos, infos[0], steps, state

    def arm(self) -> None:
        self.seen = self._look()

    def tripped(self) -> bool:
        now = self._look()
        return now[0] is not self.seen[0] or now[1] is not self.seen[1] or now[2:] != self.seen[2:]
