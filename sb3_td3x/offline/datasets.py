"""Reads a Minari dataset as a log."""

from operator import itemgetter
from typing import Any

import numpy as np

from sb3_td3x import extras
from sb3_td3x.observations.parts import each
from sb3_td3x.offline.transitions import Log, require_room


def read_minari(model: Any, dataset: Any) -> Log:
    """:param dataset: a ``MinariDataset``, or the id of one on this machine"""
    if isinstance(dataset, str):
        dataset = extras.require("minari", "minari").load_dataset(dataset)
    theirs, ours = dataset.action_space, model.action_space
    # Actions from narrower bounds would pass every other check, though they may be in other units.
    if type(theirs) is not type(ours) or theirs.shape != ours.shape or not _same_bounds(theirs, ours):
        raise ValueError(f"The dataset's action space is {theirs}, and the model's is {ours}.")
    require_room(model, dataset.total_steps)
    episodes = [
        Log(
            each(itemgetter(slice(-1)), episode.observations),
            episode.actions,
            episode.rewards,
            each(itemgetter(slice(1, None)), episode.observations),
            episode.terminations,
            episode.truncations,
        )
        for episode in dataset.iterate_episodes()
    ]
    if not episodes:
        raise ValueError(f"The dataset {dataset.id} has no episodes.")
    return Log(*(each(lambda *arrays: np.concatenate(arrays), *column) for column in zip(*episodes, strict=True)))


def _same_bounds(first: Any, second: Any) -> bool:
    return np.allclose((first.low, first.high), (second.low, second.high), atol=0)
