"""Stores logged transitions as if the model had collected them itself."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x.observations.parts import chunks, each, parts
from sb3_td3x.observations.statistics import Statistics
from sb3_td3x.observations.wrappers import normalizers
from sb3_td3x.offline.fields import FINITE, FLAG, Reader, action_rule, numbers
from sb3_td3x.policies import normalizer_of
from sb3_td3x.replay.buffer import same_rows
from sb3_td3x.replay.history import links, regrouped
from sb3_td3x.replay.store import Store
from sb3_td3x.task import Task


class Log(NamedTuple):
    """The arguments of ``TD3X.add_transitions``."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminations: Any
    truncations: Any


def checked(log: Log, task: Task) -> Log:
    """The log as arrays with one leading axis, or a ValueError that names the first fault."""
    rewards = numbers("rewards", log.rewards)
    read = Reader(rewards.shape)
    return Log(
        read.observations("observations", log.observations, task.observation_space),
        read.field("actions", log.actions, action_rule(task.action_space), task.action_space.shape),
        read.field("rewards", rewards, FINITE),
        read.observations("next_observations", log.next_observations, task.observation_space),
        read.field("terminations", log.terminations, FLAG).astype(bool),
        read.field("truncations", log.truncations, FLAG).astype(bool),
    )


def _without_resets(log: Log) -> Log:
    """Gymnasium's vector envs spend the step after an episode's end on a reset, from its last observation, unpaid."""
    ends, is_reset = log.terminations | log.truncations, np.zeros(len(log.rewards), bool)
    suspects = np.flatnonzero(ends[:-1] & ~ends[1:] & (log.rewards[1:] == 0)) + 1
    finals = each(lambda part: part[suspects - 1], log.next_observations)
    is_reset[suspects] = same_rows(finals, each(lambda part: part[suspects], log.observations), 1)
    return Log(*(each(lambda part: part[~is_reset], field) for field in log)) if is_reset.any() else log


def _as_history(log: Log, buffer: ReplayBuffer, policy: BasePolicy) -> dict[str, Any]:
    """The log in the buffer's terms, as one env's history."""

    def as_stored(values: np.ndarray, like: np.ndarray) -> np.ndarray:
        return values.astype(like.dtype, copy=False).reshape(len(values), 1, *like.shape[2:])

    history = {
        "observations": each(as_stored, log.observations, buffer.observations),
        "next_observations": each(as_stored, log.next_observations, buffer.observations),
        "actions": as_stored(policy.scale_action(log.actions).clip(-1, 1), buffer.actions),
        "rewards": as_stored(log.rewards, buffer.rewards),
        "dones": (log.terminations | log.truncations)[:, None],
        "timeouts": (log.truncations & ~log.terminations & buffer.handle_timeout_termination)[:, None],
    }
    return history | {"continues": links(history)}


def _running_returns(rewards: np.ndarray, ends: np.ndarray, gamma: float) -> np.ndarray:
    """VecNormalize's ``R = gamma * R + r``, which starts from 0 again after each end."""
    returns, total = [], 0.0
    for reward, has_ended in zip(rewards.tolist(), ends.tolist(), strict=True):
        returns.append(gamma * total + reward)
        total = 0.0 if has_ended else returns[-1]
    return np.array(returns)


def _show_wrapper(wrapper: VecNormalize, log: Log, ends: np.ndarray) -> None:
    for key, running in parts(wrapper.obs_rms).items() if wrapper.norm_obs else ():
        for values in chunks(parts(log.observations)[key]):
            running.update(values)
    wrapper.ret_rms.update(_running_returns(log.rewards, ends, wrapper.gamma))


def add(log: Log, task: Task, store: Store, statistics: Statistics, policy: BasePolicy) -> None:
    """Store arrays as users hold them."""
    store.require_room(numbers("rewards", log.rewards).size)
    add_steps(_without_resets(checked(log, task)), task, store, statistics, policy)


def add_steps(log: Log, task: Task, store: Store, statistics: Statistics, policy: BasePolicy) -> None:
    """Store a log that has been checked, and whose every row is a step."""
    wrappers, normalizer = normalizers(task.env), normalizer_of(policy)
    if wrappers and wrappers != [statistics.sample_normalizer]:
        raise ValueError(
            "Raw data cannot be stored for this env's wrappers. Use one VecNormalize, and put it outermost."
        )
    store.require_room(len(log.rewards))
    statistics.require_raw_data()
    if not len(log.rewards):
        return
    store.prepare(normalizer)
    history = _as_history(log, store.buffer, policy)
    store.extend(regrouped(history, task.n_envs))
    if wrappers and wrappers[0].training:
        _show_wrapper(wrappers[0], log, (history["dones"] | ~history["continues"])[:, 0])
    if normalizer is not None:
        store.show(normalizer, log.observations)
