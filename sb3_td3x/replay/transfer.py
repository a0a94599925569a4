"""Moves the transitions of a saved buffer, ours or SB3's, into a buffer that has the model's settings."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_td3x.observations import each, parts
from sb3_td3x.replay.buffer import ARRAYS, DEFAULT_CLASSES, Buffer, lengthened, same_rows

SB3_CLASSES = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
TRANSFERABLE = (*SB3_CLASSES, *DEFAULT_CLASSES.values())


def _history(saved: Any) -> dict[str, Any]:
    """Every array, oldest row first, with the next observations spelt out."""
    ours, size = isinstance(saved, Buffer), saved.buffer_size
    rows = np.arange(saved.pos - saved.size(), saved.pos) % size
    if saved.optimize_memory_usage and saved.full and not ours:
        rows = rows[1:]  # SB3 has written the newest next observation over the oldest observation.
    history = {name: each(lambda part: part[rows], getattr(saved, name)) for name in ARRAYS if hasattr(saved, name)}
    if saved.optimize_memory_usage and ours:
        indices = (rows[:, None] * saved.n_envs + np.arange(saved.n_envs)).ravel()
        found = saved.next_observations_at(indices)
        history["next_observations"] = each(lambda part, like: part.reshape(like.shape), found, history["observations"])
    elif saved.optimize_memory_usage:
        history["next_observations"] = saved.observations[(rows + 1) % size]
    if not ours:  # SB3 does not mark where learn() began again, but the observations show it.
        history["continues"] = np.zeros(history["rewards"].shape, bool)
        ends = each(lambda part: part[:-1], history["next_observations"])
        history["continues"][:-1] = same_rows(ends, each(lambda part: part[1:], history["observations"]), 2)
    return history


def _regrouped(history: dict[str, Any], n_envs: int) -> dict[str, Any]:
    """Lay the envs' histories end to end and cut them into ``n_envs`` columns. A few repeats fill the last row."""
    old_rows, total = len(history["rewards"]), history["rewards"].size
    order = np.arange(-(-total // n_envs) * n_envs).reshape(n_envs, -1).T % max(total, 1)
    envs, rows = np.divmod(order, max(old_rows, 1))
    regrouped = {name: each(lambda part: part[rows, envs], array) for name, array in history.items()}
    regrouped["continues"][-1:] = False
    return regrouped


def _fill(buffer: Buffer, history: dict[str, Any]) -> None:
    rows = len(history["rewards"])
    for name, empty in buffer.arrays().items():

        def filled(like: np.ndarray, part: np.ndarray) -> np.ndarray:
            wider = np.promote_types(like.dtype, part.dtype)
            return lengthened(np.ascontiguousarray(part), buffer.buffer_size, wider)

        setattr(buffer, name, each(filled, empty, history[name]))
    if buffer.optimize_memory_usage:
        for row, env in np.argwhere(~history["continues"]).tolist():
            final = each(lambda part, at=(row, env): part[at].copy(), history["next_observations"])
            buffer.finals[row * buffer.n_envs + env] = final
    buffer.pos, buffer.full = rows % buffer.buffer_size, rows == buffer.buffer_size


def transfer(saved: Any, make_buffer: Callable[[int], Buffer], n_envs: int) -> Buffer:
    """A new buffer with all of ``saved``'s transitions.

    :param make_buffer: makes an empty buffer for ``n_envs`` envs, with room for at least that many transitions
    """
    buffer = make_buffer(-(-saved.size() * saved.n_envs // n_envs) * n_envs)
    layouts = [(one.buffer_size, one.n_envs, one.optimize_memory_usage) for one in (saved, buffer)]
    if isinstance(saved, Buffer) and layouts[0] == layouts[1]:
        ring = ("pos", "full", "finals", "unbroken")
        vars(buffer).update(saved.arrays(), **{name: getattr(saved, name) for name in ring})
    else:
        history = _history(saved)
        _fill(buffer, history if saved.n_envs == n_envs else _regrouped(history, n_envs))
    return buffer


def check_shapes(saved: Any, observation_shape: Any, action_dim: int) -> None:
    found, wanted = (dict(parts(saved.obs_shape)), saved.action_dim), (dict(parts(observation_shape)), action_dim)
    if found != wanted:
        raise ValueError(
            f"The saved buffer has observations of shape {saved.obs_shape} and actions of size {saved.action_dim}, "
            f"but the model has {observation_shape} and {action_dim}."
        )
