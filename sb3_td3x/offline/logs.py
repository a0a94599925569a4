"""Makes steps of a log that has a row for each sample: a step leads from one row to the next."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_td3x.observations.parts import from_parts, space_parts
from sb3_td3x.offline.fields import FINITE, Rule, action_rule, observation_rule
from sb3_td3x.offline.transitions import Log
from sb3_td3x.task import Task

if TYPE_CHECKING:  # Importing the readers takes 60 MB and a third of a second, which most programs need not pay.
    import pandas as pd

    from sb3_td3x.offline.tables import Table

type Source = str | os.PathLike[str] | IO[str] | IO[bytes] | pd.DataFrame
type Names = str | Iterable[Hashable]
type Derived = str | Callable[[pd.DataFrame], Any]


class Layout(NamedTuple):
    """The arguments of ``TD3X.add_log`` that say what is where."""

    observations: Names | Mapping[str, Names]
    actions: Names
    reward: Derived
    episode: Derived | None


class LogSummary(NamedTuple):
    """What ``TD3X.add_log`` found."""

    rows: int  #: The samples, missing ones included.
    steps: int  #: The transitions that were stored.
    episodes: int  #: One more than the changes of ``episode``.
    missing: int  #: The rows that lack a value, and so break the sequence.


def _names(argument: str, names: Any, space: Any) -> list[Hashable]:
    if isinstance(names, Mapping | set | frozenset) or not isinstance(names, Iterable):
        raise ValueError(f"{argument} must be a list of column names, got {names!r}")
    listed: list[Hashable] = [names] if isinstance(names, str) else list(names)
    if len(listed) != (size := math.prod(space.shape)):
        raise ValueError(f"{argument} must name {size} columns for {space}, got {len(listed)}: {listed}")
    return listed


def _observation_names(names: Any, space: spaces.Space) -> dict[Hashable, list[Hashable]]:
    if not isinstance(space, spaces.Dict):
        return {None: _names("observations", names, space)}
    if not isinstance(names, Mapping) or names.keys() != space.spaces.keys():
        raise ValueError(f"observations must be a dict of lists with the keys {list(space.spaces)}, got {names!r}")
    return {key: _names(f"observations[{key!r}]", names[key], part) for key, part in space.spaces.items()}


def _values(table: Table, names: list[Hashable], rule: Rule, shape: tuple[int, ...] = ()) -> np.ndarray:
    """The columns, with a row of that shape for each sample. Values that are there must keep the rule."""
    flat = np.column_stack([table.numbers(name) for name in names])
    values = flat.reshape(-1, *shape)
    for row, place in np.argwhere(np.isfinite(flat) & ~rule.holds(values).reshape(flat.shape))[:1]:
        raise ValueError(f"Column {names[place]!r} must be {rule.text}, got {flat[row, place]} in {table.where(row)}")
    return values


def _is_whole(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values).all(axis=tuple(range(1, values.ndim)))


def _column(table: Table, role: str, column: Derived) -> tuple[Table, str]:
    return (table.derive(role, column), role) if callable(column) else (table, column)


def _episode_numbers(table: Table, episode: Derived | None) -> np.ndarray:
    """Equal for equal labels, and -1 where there is none."""
    if episode is None:
        return np.zeros(len(table), int)
    table, name = _column(table, "episode", episode)
    return table.labels(name).factorize()[0]


def read(source: Source, layout: Layout, task: Task) -> tuple[Log, LogSummary]:
    """The last step before each break is marked as truncated, since a log does not say why it stops."""
    from sb3_td3x.offline.tables import open_table

    seen = _observation_names(layout.observations, task.observation_space)
    done = _names("actions", layout.actions, task.action_space)
    for role, column in (("reward", layout.reward), ("episode", layout.episode)):
        if not isinstance(column, Hashable) or (column is None and role == "reward"):
            raise ValueError(f"{role} must be a column's name or a function of the data frame, got {column!r:.80}")
    named = [column for column in (layout.reward, layout.episode) if column is not None and not callable(column)]
    table = open_table(source, [*(name for names in seen.values() for name in names), *done, *named])
    if len(table) < 2:
        raise ValueError(f"A step takes two rows, and the log has {len(table)}.")

    observations = {
        key: _values(table, seen[key], observation_rule(space), space.shape)
        for key, space in space_parts(task.observation_space).items()
    }
    actions = _values(table, done, action_rule(task.action_space), task.action_space.shape)
    paid, name = _column(table, "reward", layout.reward)
    rewards, episodes = _values(paid, [name], FINITE), _episode_numbers(table, layout.episode)

    is_seen = np.all([*map(_is_whole, observations.values()), episodes >= 0], axis=0)
    is_whole = is_seen & _is_whole(actions) & _is_whole(rewards)
    goes_on = np.append(episodes[1:] == episodes[:-1], False)  # An episode's last row needs no action and no reward.
    starts = np.flatnonzero(is_whole & goes_on & np.roll(is_seen, -1))
    missing = int((~is_seen | (goes_on & ~is_whole)).sum())
    count = int(np.count_nonzero(np.diff(episodes[episodes >= 0], prepend=-1)))
    if not len(starts):
        raise ValueError(
            f"The log has no two whole rows in a row in one episode: of its {len(table):,} rows, "
            f"{missing:,} lack a value, and {count:,} start an episode."
        )
    before, after = (
        from_parts({key: values[rows] for key, values in observations.items()}) for rows in (starts, starts + 1)
    )
    is_last = np.append(np.diff(starts) > 1, True)
    log = Log(before, actions[starts], rewards[starts], after, np.zeros_like(is_last), is_last)
    return log, LogSummary(len(table), len(starts), count, missing)
