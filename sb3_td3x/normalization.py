"""The running size of rewards."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass
class RewardScale:
    """The root mean square of all the rewards replayed so far. It moves ever more slowly, so the critics keep up."""

    batches: int = 0
    sum_of_squares: float = 0.0

    @property
    def value(self) -> float:
        return math.sqrt(self.sum_of_squares / self.batches) if self.sum_of_squares else 1.0

    def count_and_apply(self, returns: Any, n_steps: int) -> Any:
        """:param returns: a batch, in which each sums ``n_steps`` rewards"""
        self.batches += 1
        self.sum_of_squares += float((returns * returns).sum()) / (len(returns) * n_steps**2)
        return returns / self.value
