"""Reads a Minari dataset as a log."""

from operator import itemgetter
from typing import Any

import numpy as np

from sb3_td3x import extras
from sb3_td3x.observations.parts import each
from sb3_td3x.offline.transitions import Log, checked
from sb3_td3x.replay.store import Store
from sb3_td3x.task import Task


def _as_log(episode: Any, task: Task) -> Log:
    before, after = (each(itemgetter(rows), episode.observations) for rows in (slice(-1), slice(1, None)))
    try:
        return checked(
            Log(before, episode.actions, episode.rewards, after, episode.terminations, episode.truncations), task
        )
    except ValueError as error:
        raise ValueError(f"In episode {episode.id} of the dataset, {error}") from None


def read_minari(dataset: Any, task: Task, store: Store) -> Log:
    """:param dataset: a ``MinariDataset``, or the id of one on this machine"""
    if isinstance(dataset, str):
        dataset = extras.require("minari", "minari").load_dataset(dataset)
    theirs, ours = dataset.action_space, task.action_space
    # Actions from narrower bounds would pass every other check, though they may be in other units.
    if type(theirs) is not type(ours) or theirs.shape != ours.shape or not _same_bounds(theirs, ours):
        raise ValueError(f"The dataset's action space is {theirs}, and the model's is {ours}.")
    store.require_room(dataset.total_steps)
    episodes = [_as_log(episode, task) for episode in dataset.iterate_episodes()]
    if not episodes:
        raise ValueError(f"The dataset {dataset.id} has no episodes.")
    return Log(*(each(lambda *arrays: np.concatenate(arrays), *column) for column in zip(*episodes, strict=True)))


def _same_bounds(first: Any, second: Any) -> bool:
    return np.allclose((first.low, first.high), (second.low, second.high), atol=0)
