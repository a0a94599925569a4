"""A schedule is a function on [0, 1], so a table of it outlives its code."""

import copy
import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

FIRST_POINTS, MOST_POINTS = 1025, 8193
EXACT = 1e-13  # Of a value. A smaller error is lost when the value is rounded to float32.


@dataclass
class Code:
    """A pickle, and the Python that wrote it."""

    pickled: bytes
    python: str


class AsSchedule(NamedTuple):
    """Marks a function as a schedule, where its place in a file does not."""

    function: Callable[[float], float]


@dataclass(eq=False, repr=False)
class TabulatedSchedule:
    """Straight lines between points, which lie closest where the schedule bends or jumps."""

    points: np.ndarray
    values: np.ndarray
    is_exact: bool  # It is for a schedule that is made of lines and steps.
    code: Code | None = None  # Kept, so that ``trust=True`` can still bring it back from a later save.

    def __post_init__(self) -> None:
        self(0.5)

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.points, self.values))

    @classmethod
    def of(cls, schedule: Callable[[float], float], code: Code | None) -> Self:
        """A ValueError if it depends on more than the progress. Whatever the schedule raises is passed on."""
        schedule = copy.copy(schedule)  # One that counts its calls must not count these.
        table = {point: float(schedule(point)) for point in np.linspace(0, 1, FIRST_POINTS).tolist()}
        worst_first: list[tuple[float, float, float, float]] = []

        def examine(left: float, right: float) -> None:
            if left < (middle := (left + right) / 2) < right:
                value, line = float(schedule(middle)), (table[left] + table[right]) / 2
                if abs(value - line) > EXACT * scale:
                    heapq.heappush(worst_first, (-abs(value - line), left, right, value))

        points, scale = list(table), max(map(abs, table.values()))
        for pair in pairwise(points):
            examine(*pair)
        while worst_first and len(table) < MOST_POINTS:
            _, left, right, value = heapq.heappop(worst_first)
            table[middle := (left + right) / 2] = value
            examine(left, middle)
            examine(middle, right)
        if any(float(schedule(point)) != table[point] for point in points[:: FIRST_POINTS // 4]):
            raise ValueError("It is no function of the progress.")
        rows = np.array(sorted(table.items()))
        return cls(rows[:, 0].copy(), rows[:, 1].copy(), not worst_first, code)
