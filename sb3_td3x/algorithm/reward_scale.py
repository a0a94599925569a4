"""The running size of rewards, by which ``normalize_rewards`` divides them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

OUTLIER = 1e5  # A size this many times both 1 and the usual reward's leaves nothing of the usual reward.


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
        with np.errstate(over="ignore"):
            mean_square = float((returns * returns).sum()) / (len(returns) * n_steps**2)
        if max(mean_square, self.value**2) > OUTLIER**2:
            mean_square = self._large_mean_square(torch.as_tensor(returns).numpy(force=True) / np.float64(n_steps))
        self.batches += 1
        self.sum_of_squares += mean_square
        return returns / self.value

    def _large_mean_square(self, rewards: np.ndarray) -> float:
        """In float64, where it cannot overflow. Rewards may all be huge, but not just a few."""
        mean_square, sizes = float(np.mean(rewards * rewards)), abs(rewards[rewards != 0])
        largest = max(math.sqrt(mean_square), self.value)
        if len(sizes) and largest > OUTLIER * (usual := np.median(sizes)):
            self.batches, self.sum_of_squares = 0, 0.0  # So that training can go on once the reward is mended.
            raise ValueError(
                f"A reward of size {max(largest, sizes.max()):.3g} or more was replayed, and the usual size is "
                f"{usual:.3g}. With normalize_rewards, nothing would be learnt from the usual ones. Clip the reward."
            )
        return mean_square
