"""How everything is timed."""

import time
from collections.abc import Callable

WARM_UP = 1000  # Random steps before the first update.


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    """The mean time of a call."""
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start) / repeats
