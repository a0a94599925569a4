"""Steps the envs beneath all of SB3's vector wrappers, and checks what they return.

SB3's own two vector envs reset an env before they have copied its last observation, which an env that reuses its array
then overwrites. So the envs inside them are stepped from here. That is also faster, and shows which env is at fault.
"""

import copy
import math
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter
from typing import Any, Protocol, override

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_td3x.collect import episodes
from sb3_td3x.collect.checks import EnvError, Observations, as_array, as_infos, as_reset, as_step, require_finite
from sb3_td3x.collect.episodes import Episode
from sb3_td3x.collect.usage import Counted
from sb3_td3x.observations import gymnasium_statistics
from sb3_td3x.observations.parts import LARGEST, each
from sb3_td3x.observations.wrappers import Outcome, gym_layers, layers

type Call = tuple[int, tuple[Any, ...], dict[str, Any]]  # An env's index, and the arguments for one of its methods.
STEPPING = ("reset", "step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")
IMMUTABLE = (float, int, str, np.generic, type(None))
LAST_REPLY_SECONDS = 2
PROCESS_ENDED = (
    "Its process has ended, and has printed any error of its own. "
    "SB3's Monitor, if it runs there, needs a reward that is a number and not an array"
)


class Source(Protocol):
    """Its results are new arrays, which nothing writes over."""

    episodes: list[Episode]

    def reset(self) -> Any: ...

    def step(self, actions: np.ndarray) -> Outcome: ...


def _is_stock(base: VecEnv, kind: type[VecEnv]) -> bool:
    if not isinstance(base, kind) or any(not isinstance(vars(base).get(name), Counted | None) for name in STEPPING):
        return False
    return all(getattr(type(base), name, None) is getattr(kind, name, None) for name in STEPPING)


def source_for(base: VecEnv) -> Source:
    return EnvByEnv(base) if _is_stock(base, DummyVecEnv) or _is_stock(base, SubprocVecEnv) else Batched(base)


def monitors(base: VecEnv) -> list[Monitor]:
    """Those in this process."""
    local = base.envs if isinstance(base, DummyVecEnv) else []
    return [layer for env in local for layer in gym_layers(env) if isinstance(layer, Monitor)]


def _own_info(given: dict[str, Any]) -> dict[str, Any]:
    """A copy that the env cannot write over."""
    return {key: item if isinstance(item, IMMUTABLE) else _own_item(item) for key, item in given.items()}


def _own_item(item: Any) -> Any:
    if type(item) is np.ndarray and not item.dtype.hasobject:
        return item.copy()
    try:
        return copy.deepcopy(item)
    except TypeError, RuntimeError:  # A handle of a simulator, or a tensor with a gradient.
        return item


class FoldedRewards(list[float]):
    """A Monitor's list of an episode's rewards, which would grow for ever. It asks only for their sum and number."""

    def __init__(self, rewards: Iterable[float] = (), count: int = 0) -> None:
        super().__init__(rewards)
        self.hidden = count - super().__len__() if count else 0

    @override
    def __len__(self) -> int:
        return super().__len__() + self.hidden


class EnvByEnv:
    """For ``DummyVecEnv`` and ``SubprocVecEnv``."""

    def __init__(self, base: Any) -> None:
        self._base, self._count, self._is_local = base, base.num_envs, isinstance(base, DummyVecEnv)
        self._observations, self._action_dtype = Observations(base.observation_space), base.action_space.dtype
        self._reward_dtype = np.float32 if self._is_local else np.float64  # As SB3's two classes give them.
        self._is_normalized, self._monitors = gymnasium_statistics.has(base, "obs_rms"), monitors(base)
        self._env, self._steps = 0, 0  # The env whose result is being read.
        self.episodes = [Episode() for _ in range(self._count)]

    def _ask(self, method: str, calls: list[Call]) -> list[Any]:
        """Call envs that are in other processes, all at once."""
        remotes, unanswered, replies = self._base.remotes, deque[int](), []
        try:
            for self._env, args, kwargs in calls:
                remotes[self._env].send(("env_method", (method, args, kwargs)))
                unanswered.append(self._env)
            while unanswered:
                self._env = unanswered[0]
                replies.append(remotes[self._env].recv())
                unanswered.popleft()
        except (EOFError, ConnectionError) as error:
            raise EnvError("nothing", method, PROCESS_ENDED) from error
        finally:
            for index in unanswered:  # After an interrupt, these replies would pass for those of the next call.
                with suppress(EOFError, ConnectionError):
                    if remotes[index].poll(LAST_REPLY_SECONDS):
                        remotes[index].recv()
        return replies

    def _reset(self, batch: Any, calls: list[Call]) -> None:
        envs, seeds = [index for index, _, _ in calls], [kwargs.get("seed") for _, _, kwargs in calls]
        begun, infos = episodes.before_reset(self._base, envs, seeds, self._is_normalized), list(self._base.reset_infos)
        results = None if self._is_local else iter(self._ask("reset", calls))
        for (index, _, kwargs), episode in zip(calls, begun, strict=True):
            self._env = index
            result = self._base.envs[index].reset(**kwargs) if results is None else next(results)
            observation, infos[index] = as_reset(result)
            self._observations.put(batch, index, observation)
            episode.checksums.append(episodes.checksum(batch, index))
            self.episodes[index] = episode
        self._base.reset_infos = infos

    def reset(self) -> Any:
        base, batch = self._base, self._observations.empty(self._count)
        asked = [
            {"seed": seed} | ({"options": given} if given else {})
            for seed, given in zip(base._seeds, base._options, strict=True)
        ]
        try:
            self._reset(batch, [(index, (), kwargs) for index, kwargs in enumerate(asked)])
        except EnvError as error:
            error.env = self._env
            raise
        base._reset_seeds()
        base._reset_options()
        self._observations.require_finite(batch)
        return batch

    def step(self, actions: np.ndarray) -> Outcome:
        try:
            batch, rewards, dones, infos = self._step(actions)
        except EnvError as error:
            error.env = self._env
            raise
        self._observations.require_finite(batch)
        if not math.hypot(*rewards) <= LARGEST:
            require_finite(np.array(rewards, np.float64), "reward")
        self._steps += 1
        if self._steps % episodes.LONGEST_REPLAY == 0:
            self._fold_rewards()
        return batch, np.array(rewards, self._reward_dtype), np.array(dones), infos

    def _step(self, actions: np.ndarray) -> tuple[Any, list[float], list[bool], list[dict[str, Any]]]:
        batch, rewards, dones, infos = self._observations.empty(self._count), [], [], []
        sent = np.asarray(actions, self._action_dtype).tobytes()  # An env may write over them.
        size = len(sent) // self._count
        results = None if self._is_local else self._ask("step", [(at, (one,), {}) for at, one in enumerate(actions)])
        for index in range(self._count):  # A local env's result is copied at once, since the envs might share an array.
            self._env = index
            result = self._base.envs[index].step(actions[index]) if results is None else results[index]
            observation, reward, terminated, truncated, given = as_step(result)
            info, done = _own_info(given) if given else {}, bool(terminated or truncated)
            info["TimeLimit.truncated"] = done and not terminated
            if done:
                info["terminal_observation"] = self._final(observation, index)
            else:
                self._observations.put(batch, index, observation)
                self.episodes[index].record(sent[index * size : (index + 1) * size], episodes.checksum(batch, index))
            rewards.append(reward)
            dones.append(done)
            infos.append(info)
        if True in dones:
            self._reset(batch, [(index, (), {}) for index, done in enumerate(dones) if done])
        if self._is_local:
            self._base.buf_infos = list(infos)  # It writes into this list if a callback steps it.
        return batch, rewards, dones, infos

    def _final(self, observation: Any, index: int) -> Any:
        final = self._observations.empty(1)
        self._observations.put(final, 0, observation, "terminal observation")
        self._observations.require_finite(final, "terminal observation", index)
        return each(itemgetter(0), final)

    def _fold_rewards(self) -> None:
        for monitor in self._monitors:
            if len(monitor.rewards) >= episodes.LONGEST_REPLAY:
                monitor.rewards = FoldedRewards([sum(monitor.rewards)], len(monitor.rewards))


class Batched:
    """For any other vector env, which steps and resets its envs itself."""

    def __init__(self, base: VecEnv) -> None:
        self._base, self._count, self._observations = (
            base,
            base.num_envs,
            Observations(base.observation_space, len(layers(base)) > 1),
        )
        self.episodes = [Episode() for _ in range(self._count)]

    def reset(self) -> Any:
        return self._observations.copied(self._base.reset(), self._count)

    def step(self, actions: np.ndarray) -> Outcome:
        observations, *columns, infos = self._base.step(actions)
        infos = as_infos(infos)
        rewards, dones = as_array(columns[0], "rewards").flatten(), as_array(columns[1], "dones").flatten() != 0
        for name, count in (("rewards", len(rewards)), ("dones", len(dones)), ("infos", len(infos))):
            if count != self._count:
                raise EnvError(f"{count} values", name, f"There must be one for each of {self._count} envs")
        require_finite(rewards, "reward")
        for index in dones.nonzero()[0].tolist():
            if (final := infos[index].get("terminal_observation")) is not None:
                final = self._observations.copied(final, 1, "terminal observation", index)
                infos[index]["terminal_observation"] = each(itemgetter(0), final)
            elif infos[index].get("TimeLimit.truncated"):
                raise EnvError("nothing", "info['terminal_observation']", "A truncated episode needs one", index)
        return self._observations.copied(observations, self._count), rewards, dones, infos
