"""Calls that one thread leaves for another to make."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any


class Errands:
    """A deque needs no lock, so neither thread ever waits."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def leave(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        self._calls.append(partial(function, *args, **kwargs))

    def run(self) -> None:
        """Make those that are waiting now, in order."""
        for _ in range(len(self._calls)):
            self._calls.popleft()()
