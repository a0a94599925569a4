"""Treats a lone observation array and a dict of them alike."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

CHUNK = 2**16  # Values, so that a float64 copy stays in the cache.
LARGEST = float(np.finfo(np.float32).max)

type Columns = tuple[str | None, slice]  # A part's key, and some of its values once it is flattened.


def parts(observations: Any) -> dict[Any, Any]:
    """The arrays by key. A lone array has the key None."""
    return observations if isinstance(observations, dict) else {None: observations}


def space_parts(space: spaces.Space) -> dict[Any, Any]:
    """The spaces of those arrays, by the same keys."""
    return space.spaces if isinstance(space, spaces.Dict) else {None: space}


def from_parts(arrays: dict[Any, Any]) -> Any:
    """The inverse of ``parts``."""
    return arrays.get(None, arrays)


def each(function: Callable[..., Any], observations: Any, *others: Any) -> Any:
    """Apply ``function`` to every array, with its fellows from ``others``, and keep the structure."""
    if isinstance(observations, dict):
        return {key: function(part, *(other[key] for other in others)) for key, part in observations.items()}
    return function(observations, *others)


def chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Some rows at a time, as float64, in which long sums stay accurate."""
    step = max(CHUNK * len(rows) // max(rows.size, 1), 1)
    return (rows[start : start + step].astype(np.float64) for start in range(0, len(rows), step))


def whole_range(space: Any) -> tuple[Any, Any]:
    """The least and greatest values of a space of whole numbers."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return 0, (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    return (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)


def without_ones(shape: tuple[int, ...]) -> list[int]:
    """Shapes that differ only in axes of length 1 hold their values in the same order."""
    return [size for size in shape if size != 1]


def fits_float32(values: np.ndarray) -> np.ndarray:
    """For each value, whether the networks would see a finite number."""
    return np.abs(values) <= np.float32(LARGEST)
