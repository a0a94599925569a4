"""Exports a model's policy, once the file's actions have been found to be those of ``predict``."""

import copy
import os
from collections.abc import Callable, Hashable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_td3x.export.controller import Controller
from sb3_td3x.export.formats import FORMATS, Function
from sb3_td3x.observations.parts import each, from_parts, parts, space_parts
from sb3_td3x.observations.preprocessing import Preprocessing
from sb3_td3x.persistence.files import replacing
from sb3_td3x.policies import normalizer_of

PROBES = 64
TOLERANCE = 1e-3  # Of an action scaled to [-1, 1]. Rounding gives about 1e-6.


def _probe_part(space: Any, rng: np.random.Generator) -> np.ndarray:
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":  # Wide bounds say nothing of the usual values.
        return rng.standard_normal((PROBES, *space.shape)).clip(space.low, space.high)
    space = copy.deepcopy(space)
    space.seed(0)
    return np.array([space.sample() for _ in range(PROBES)])


def probes(policy: BasePolicy, preprocessing: Preprocessing) -> Any:
    """Observations as the env would give them, spread as the normalisers expect, so that few are clipped."""
    rng, normalizer = np.random.default_rng(0), normalizer_of(policy)
    found = {key: _probe_part(space, rng) for key, space in space_parts(policy.observation_space).items()}
    for key, place in normalizer.slices.items() if normalizer else ():
        mean, scale = (values.numpy(force=True)[place] for values in (normalizer.mean, normalizer.scale))
        spread = np.divide(1, scale, out=np.ones_like(scale), where=scale > 0)
        found[key] = (mean + spread * rng.standard_normal((PROBES, len(mean)))).reshape(found[key].shape)
    for scaling in reversed(preprocessing.scalings()):
        found[scaling.key] = scaling.mean + scaling.deviation * found[scaling.key]
    for key in preprocessing.channels_last:
        found[key] = np.moveaxis(found[key], 1, -1)
    return from_parts({key: np.ascontiguousarray(values, np.float32) for key, values in found.items()})


def _check(function: Function, observations: Any, expected: np.ndarray, space: Any) -> None:
    allowed = TOLERANCE * (space.high / 2 - space.low / 2) + 2 * np.finfo(space.dtype).eps * abs(expected)
    for rows in (slice(1), slice(None)):
        gaps = abs(function(each(itemgetter(rows), observations)) - expected[rows])
        if not (gaps <= allowed[rows]).all():
            raise ValueError(
                f"Nothing was written: the exported actions differ from predict's by up to {gaps.max():.3g}. "
                "The actor has diverged, or predict() does something that the policy's modules do not."
            )


def _require_known(policy: BasePolicy, preprocessing: Preprocessing | None) -> Preprocessing:
    if preprocessing is None:
        raise ValueError(
            "The model's file does not say whether it was trained under VecNormalize. "
            "Give load() the env, wrapped as it was in training."
        )
    if preprocessing.obstacle is not None:
        raise ValueError(
            f"{preprocessing.obstacle} changes observations after VecNormalize or in its place, which one file cannot "
            "repeat. Train with SB3's own VecNormalize outermost, or with normalize_observations=True in its place."
        )
    shapes = {key: space.shape for key, space in space_parts(policy.observation_space).items()}
    if unfit := {one.key: one.mean.shape for one in preprocessing.scalings() if one.mean.shape != shapes.get(one.key)}:
        raise ValueError(f"The statistics have the shape {from_parts(unfit)}, and observations {from_parts(shapes)}.")
    return preprocessing


def write(
    path: str | os.PathLike[str], policy: BasePolicy, preprocessing: Preprocessing | None, predict: Callable[..., Any]
) -> dict[Hashable, tuple[int, ...]]:
    """Returns the shape of each input, without the batch.

    :param predict: the model's, whose actions the file must give
    """
    suffix = Path(path).suffix.lower()
    if suffix not in FORMATS:
        raise ValueError(f"The file's name must end in {' or '.join(FORMATS)}, got {str(path)!r}")
    preprocessing = _require_known(policy, preprocessing)
    observations = probes(policy, preprocessing)
    example = each(lambda part: torch.zeros(2, *part.shape[1:]), observations)  # Torch takes a batch of 1 to be fixed.
    contents, function = FORMATS[suffix](Controller(policy, preprocessing), example)
    _check(
        function,
        observations,
        predict(preprocessing.apply(observations), deterministic=True)[0].astype(float),
        policy.action_space,
    )
    with replacing(path, suffix) as file:
        file.write(contents)
    return {key: part.shape[1:] for key, part in parts(observations).items()}
