"""Reads the arrays of a log, and names the field and row of the first fault."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_td3x.observations.parts import fits_float32, whole_range, without_ones

# Of an action's range. A log with three significant digits has 0.667 for a bound of 2/3.
ROUNDING = 2.5e-3


class Rule(NamedTuple):
    """What a field's values must be: in words, and as a test of each value in an array."""

    text: str
    holds: Callable[[np.ndarray], np.ndarray]


FINITE = Rule("finite in float32", fits_float32)
FLAG = Rule("True or False", lambda values: (values == 0) | (values == 1))


def action_rule(space: spaces.Box) -> Rule:
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    slack = ROUNDING * high - ROUNDING * low + np.finfo(np.float32).eps * np.maximum(abs(low), abs(high))
    return Rule(f"finite and inside {space}", lambda values: (low - slack <= values) & (values <= high + slack))


def observation_rule(space: Any) -> Rule:
    """Many envs leave the bounds of a floating-point space, so those are not checked."""
    if space.dtype.kind == "f":
        return FINITE
    low, high = whole_range(space)

    def holds(values: np.ndarray) -> np.ndarray:
        return (low <= values) & (values <= high) & (values.dtype.kind != "f" or values == np.floor(values))

    return Rule(f"whole numbers inside {space}", holds)


def numbers(name: str, values: Any) -> np.ndarray:
    """Arrays, lists, tensors and data frames will do."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biuf":
            return array
        return array.astype(np.float64, casting="unsafe" if array.dtype == object else "safe")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


class Reader:
    """Gives each field of a log one leading axis, on which each env's steps follow each other.

    :param rows: the shape of the log's rewards: (steps,) or (steps, envs)
    """

    def __init__(self, rows: tuple[int, ...]) -> None:
        if len(rows) not in (1, 2):
            raise ValueError(f"rewards must have the shape (steps,) or (steps, envs), got {rows}")
        self.rows = rows

    def _shaped(self, name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        array, wanted = numbers(name, values), self.rows + shape
        if without_ones(array.shape) != without_ones(wanted):
            raise ValueError(f"{name} must have the shape {wanted}, as rewards has {self.rows}, got {array.shape}")
        return array.reshape(wanted)

    def field(self, name: str, values: Any, rule: Rule, shape: tuple[int, ...] = ()) -> np.ndarray:
        array, axes = self._shaped(name, values, shape), len(self.rows)
        if not (good := rule.holds(array)).all():
            place = [int(index) for index in np.unravel_index(good.argmin(), good.shape)]
            where = [f"row {place[0]}", *(f"env {env}" for env in place[1:axes] if self.rows[1] > 1)]
            where += [f"index {place[axes:]}"] if place[axes:] else []
            raise ValueError(f"{name} must be {rule.text}, got {array[*place]} in {', '.join(where)}")
        return array.swapaxes(0, axes - 1).reshape(math.prod(self.rows), *array.shape[axes:])

    def _part(self, name: str, values: Any, space: Any) -> np.ndarray:
        array = numbers(name, values)
        if is_image_space(space) and array.shape[-3:] == (*space.shape[1:], space.shape[0]) != space.shape:
            array = np.moveaxis(array, -1, -3)  # As VecTransposeImage would.
        return self.field(name, array, observation_rule(space), space.shape)

    def observations(self, name: str, values: Any, space: spaces.Space) -> Any:
        if not isinstance(space, spaces.Dict):
            return self._part(name, values, space)
        if not isinstance(values, Mapping) or values.keys() != space.spaces.keys():
            found = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
            raise ValueError(f"{name} must be a dict of arrays with the keys {list(space.spaces)}, got {found}")
        return {key: self._part(f"{name}[{key!r}]", values[key], part) for key, part in space.spaces.items()}
