"""Moves transitions in bulk, as a history: a dict of a buffer's arrays by name, with the oldest row first."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_td3x.observations.parts import each, parts
from sb3_td3x.replay.buffer import ARRAYS, DEFAULT_CLASSES, Buffer, same_rows

SB3_CLASSES = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
TRANSFERABLE = (*SB3_CLASSES, *DEFAULT_CLASSES.values())


def _history(saved: Any) -> dict[str, Any]:
    """That of a saved buffer, ours or SB3's, with the next observations spelt out."""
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
        history["continues"] = links(history)
    return history


def links(history: dict[str, Any]) -> np.ndarray:
    """Where the next row starts from this row's next observation."""
    continues = np.zeros(history["rewards"].shape, bool)
    ends = each(lambda part: part[:-1], history["next_observations"])
    continues[:-1] = same_rows(ends, each(lambda part: part[1:], history["observations"]), 2)
    return continues


def regrouped(history: dict[str, Any], n_envs: int) -> dict[str, Any]:
    """Lay the envs' histories end to end and cut them into ``n_envs`` columns. A few repeats fill the last row."""
    (old_rows, old_envs), total = history["rewards"].shape, history["rewards"].size
    if old_envs == n_envs:
        return history
    order = np.arange(-(-total // n_envs) * n_envs).reshape(n_envs, -1).T % max(total, 1)
    envs, rows = np.divmod(order, max(old_rows, 1))
    columns = {name: each(lambda part: part[rows, envs], array) for name, array in history.items()}
    columns["continues"][-1:] = False
    return columns


def extend(buffer: Buffer, history: dict[str, Any]) -> None:
    """Store a history, no longer than the buffer, after its newest row and with a break on either side."""
    start, count, size, n_envs = buffer.pos, len(history["rewards"]), buffer.buffer_size, buffer.n_envs

    def write(ring: np.ndarray, rows: np.ndarray) -> None:
        ring[start : start + count], ring[: max(start + count - size, 0)] = rows[: size - start], rows[size - start :]

    history = {"priorities": np.zeros((count, n_envs), np.float32)} | history
    for name, array in buffer.arrays().items():
        each(write, array, history[name])
    if buffer.optimize_memory_usage:
        buffer.finals = {at: final for at, final in buffer.finals.items() if (at // n_envs - start) % size >= count}
        for row, env in np.argwhere(~history["continues"]).tolist():
            final = each(lambda part, at=(row, env): part[at].copy(), history["next_observations"])
            buffer.finals[(start + row) % size * n_envs + env] = final
    buffer.pos, buffer.full, buffer.unbroken = (start + count) % size, buffer.full or start + count >= size, False


def moved(saved: Any, make_buffer: Callable[[int], Buffer], n_envs: int) -> Buffer:
    """A new buffer with all of ``saved``'s transitions.

    :param make_buffer: makes an empty buffer for ``n_envs`` envs, with room for at least that many transitions
    """
    buffer = make_buffer(-(-saved.size() * saved.n_envs // n_envs) * n_envs)
    layouts = [(one.buffer_size, one.n_envs, one.optimize_memory_usage) for one in (saved, buffer)]
    if isinstance(saved, Buffer) and layouts[0] == layouts[1]:
        ring = ("pos", "full", "finals", "unbroken", "top_priority")
        vars(buffer).update(saved.arrays(), **{name: getattr(saved, name) for name in ring})
    elif (
        isinstance(saved, Buffer) and layouts[0][1:] == layouts[1][1:] and not saved.full and saved.pos < layouts[1][0]
    ):
        saved.resize(buffer.buffer_size)
        return moved(saved, lambda _: buffer, n_envs)
    else:
        if any(part.dtype == np.float64 for part in parts(saved.observations).values()):
            buffer.keep_float64()
        if hasattr(saved, "priorities"):
            buffer.priorities, buffer.top_priority = np.zeros(buffer.rewards.shape, np.float32), saved.top_priority
        extend(buffer, regrouped(_history(saved), n_envs))
    return buffer


def check_shapes(saved: Any, observation_shape: Any, action_dim: int) -> None:
    found, wanted = (dict(parts(saved.obs_shape)), saved.action_dim), (dict(parts(observation_shape)), action_dim)
    if found != wanted:
        raise ValueError(
            f"The saved buffer has observations of shape {saved.obs_shape} and actions of size {saved.action_dim}, "
            f"but the model has {observation_shape} and {action_dim}."
        )
