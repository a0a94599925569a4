"""Exports a model's policy, once the file's actions have been found to be those of ``predict``."""

import copy
import os
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_td3x.export.controller import Controller
from sb3_td3x.export.formats import File, Function, Inputs, onnx, pt2
from sb3_td3x.export.header import header
from sb3_td3x.observations.parts import each, from_parts, space_parts
from sb3_td3x.observations.preprocessing import Preprocessing
from sb3_td3x.persistence.files import replacing

PROBES = 64
TOLERANCE = 1e-3  # Of an action scaled to [-1, 1]. Rounding gives about 1e-6.


def _probe_part(space: Any, rng: np.random.Generator) -> np.ndarray:
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":  # Wide bounds say nothing of the usual values.
        return rng.standard_normal((PROBES, *space.shape)).clip(space.low, space.high)
    space = copy.deepcopy(space)
    space.seed(0)
    return np.array([space.sample() for _ in range(PROBES)])


def probes(controller: Controller) -> Any:
    """Observations as the env would give them, spread as the normalisers expect, so that few are clipped."""
    rng, normalizer = np.random.default_rng(0), controller.actor_normalizer()
    found = {key: _probe_part(space, rng) for key, space in controller.observed.items()}
    for key, values in found.items():
        if normalizer is not None and (place := normalizer.slices.get(controller.actor_key(key))):
            mean, scale = (one.numpy()[place][: values[0].size] for one in (normalizer.mean, normalizer.scale))
            spread = np.divide(1, scale, out=np.ones_like(scale), where=scale > 0)
            found[key] = (mean + spread * rng.standard_normal((PROBES, len(mean)))).reshape(values.shape)
    for scaling in reversed(controller.preprocessing.scalings()):
        found[scaling.key] = scaling.mean + scaling.deviation * found[scaling.key]
    for image in controller.preprocessing.channels_last:
        found[image] = np.moveaxis(found[image], 1, -1)
    return from_parts({key: np.ascontiguousarray(values, np.float32) for key, values in found.items()})


def _compare(run: Function, inputs: Inputs, expected: list[np.ndarray], space: Any) -> None:
    actions, *states = expected
    allowed = [TOLERANCE * (space.high / 2 - space.low / 2) + 2 * np.finfo(space.dtype).eps * abs(actions)]
    allowed += [TOLERANCE * (1 + abs(state)) for state in states]
    for rows in (slice(1), slice(None)):
        found = run(tuple(each(itemgetter(rows), one) for one in inputs))
        for name, values, wanted, limit in zip(("actions", "states"), found, expected, allowed, strict=False):
            if not ((gaps := abs(values - wanted[rows])) <= limit[rows]).all():
                raise ValueError(
                    f"Nothing was written: the exported {name} differ from predict's by up to {gaps.max():.3g}. "
                    "The actor has diverged, or predict() does something that the policy's modules do not."
                )


def _check(run: Function, controller: Controller, inputs: Inputs, predict: Callable[..., Any]) -> None:
    """With a history, both at an episode's start and after it."""
    for _ in range(len(inputs)):
        observations, *state = inputs
        remembered = {"state": tuple(state)} if state else {}
        actions, following = predict(controller.preprocessing.apply(observations), deterministic=True, **remembered)
        state = list(following) if state else []
        _compare(run, inputs, [actions.astype(float), *state], controller.policy.action_space)
        inputs = (each(lambda part: np.roll(part, 1, axis=0), observations), *state)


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
) -> list[str]:
    """Returns some lines on what the file takes.

    :param predict: the model's, whose actions the file must give
    """
    formats: dict[str, Callable[[Controller, Inputs], File]] = {".onnx": onnx, ".pt2": pt2}
    formats[".h"] = lambda controller, _: header(controller, Path(path).name)
    if (suffix := Path(path).suffix.lower()) not in formats:
        raise ValueError(f"The file's name must end in .onnx, .pt2 or .h, got {str(path)!r}")
    controller = Controller(policy, _require_known(policy, preprocessing))
    inputs = (probes(controller), *([controller.window.blank(PROBES)] if controller.window else []))
    # Torch takes a batch of 1 to be fixed.
    file = formats[suffix](controller, tuple(each(lambda part: torch.zeros(2, *part.shape[1:]), one) for one in inputs))
    _check(file.run, controller, inputs, predict)
    with replacing(path, suffix) as opened:
        opened.write(file.contents)
    return file.interface
