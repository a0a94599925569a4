"""Reads the arrays of a log, and names the field and row of the first fault."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_td3x.observations.parts import fits_float32, whole_range, without_ones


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

    def _checked(self, name: str, array: np.ndarray, good: np.ndarray, rule: str) -> np.ndarray:
        axes = len(self.rows)
        if not good.all():
            place = [int(index) for index in np.unravel_index(good.argmin(), good.shape)]
            where = [f"row {place[0]}", *(f"env {env}" for env in place[1:axes] if self.rows[1] > 1)]
            where += [f"index {place[axes:]}"] if place[axes:] else []
            raise ValueError(f"{name} must be {rule}, got {array[*place]} in {', '.join(where)}")
        return array.swapaxes(0, axes - 1).reshape(math.prod(self.rows), *array.shape[axes:])

    def finite(self, name: str, values: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
        array = self._shaped(name, values, shape)
        return self._checked(name, array, fits_float32(array), "finite in float32")

    def flags(self, name: str, values: Any) -> np.ndarray:
        array = self._shaped(name, values, ())
        return self._checked(name, array, (array == 0) | (array == 1), "True or False").astype(bool)

    def actions(self, values: Any, space: spaces.Box) -> np.ndarray:
        array = self._shaped("actions", values, space.shape)
        with np.errstate(over="ignore"):  # In float32, where 0.7 does not exceed a bound that was given as 0.7.
            low, rounded, high = (one.astype(np.float32) for one in (space.low, array, space.high))
        return self._checked("actions", array, (low <= rounded) & (rounded <= high), f"finite and inside {space}")

    def _part(self, name: str, values: Any, space: Any) -> np.ndarray:
        array = numbers(name, values)
        if is_image_space(space) and array.shape[-3:] == (*space.shape[1:], space.shape[0]) != space.shape:
            array = np.moveaxis(array, -1, -3)  # As VecTransposeImage would.
        if space.dtype.kind == "f":
            return self.finite(name, array, space.shape)
        array, (low, high) = self._shaped(name, array, space.shape), whole_range(space)
        good = (low <= array) & (array <= high) & (array.dtype.kind != "f" or array == np.floor(array))
        return self._checked(name, array, good, f"whole numbers inside {space}")

    def observations(self, name: str, values: Any, space: spaces.Space) -> Any:
        if not isinstance(space, spaces.Dict):
            return self._part(name, values, space)
        if not isinstance(values, Mapping) or values.keys() != space.spaces.keys():
            found = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
            raise ValueError(f"{name} must be a dict of arrays with the keys {list(space.spaces)}, got {found}")
        return {key: self._part(f"{name}[{key!r}]", values[key], part) for key, part in space.spaces.items()}
