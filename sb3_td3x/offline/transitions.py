"""Stores logged transitions as if the model had collected them itself."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x.observations.parts import chunks, each, parts
from sb3_td3x.offline.fields import Reader, numbers
from sb3_td3x.preprocessing import require_unscaled
from sb3_td3x.replay import access
from sb3_td3x.replay.transfer import links, regrouped
from sb3_td3x.rollout.wrappers import normalizers


class Log(NamedTuple):
    """The arguments of ``TD3X.add_transitions``."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminations: Any
    truncations: Any


def require_room(model: Any, rows: int) -> None:
    access.require_buffer(buffer := model.replay_buffer)
    if rows > (capacity := buffer.buffer_size * buffer.n_envs):
        raise ValueError(f"The data has {rows:,} rows, and the buffer holds {capacity:,}. Raise buffer_size.")


def _checked(model: Any, log: Log) -> Log:
    rewards = numbers("rewards", log.rewards)
    read = Reader(rewards.shape)
    require_room(model, rewards.size)
    return Log(
        read.observations("observations", log.observations, model.observation_space),
        read.actions(log.actions, model.action_space),
        read.finite("rewards", rewards),
        read.observations("next_observations", log.next_observations, model.observation_space),
        read.flags("terminations", log.terminations),
        read.flags("truncations", log.truncations),
    )


def _as_history(model: Any, log: Log) -> dict[str, Any]:
    """The log in the buffer's terms, as one env's history."""

    def as_stored(values: np.ndarray, like: np.ndarray) -> np.ndarray:
        return values.astype(like.dtype, copy=False).reshape(len(values), 1, *like.shape[2:])

    buffer = model.replay_buffer
    history = {
        "observations": each(as_stored, log.observations, buffer.observations),
        "next_observations": each(as_stored, log.next_observations, buffer.observations),
        "actions": as_stored(model.policy.scale_action(log.actions).clip(-1, 1), buffer.actions),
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


def add(model: Any, log: Log) -> None:
    wrappers = normalizers(model.env)
    if wrappers and wrappers != [model._vec_normalize_env]:
        raise ValueError(
            "Raw data cannot be stored for this env's wrappers. Use one VecNormalize, and put it outermost."
        )
    if not wrappers:
        require_unscaled(model)
    log = _checked(model, log)
    if not len(log.rewards):
        return
    model._prepare_buffer()
    history = _as_history(model, log)
    access.extend(model.replay_buffer, regrouped(history, model.n_envs))
    if wrappers and wrappers[0].training:
        _show_wrapper(wrappers[0], log, (history["dones"] | ~history["continues"])[:, 0])
    model._show_normalizer(log.observations)
