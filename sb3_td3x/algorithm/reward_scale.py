"""The running size of rewards, by which ``normalize_rewards`` divides them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

OUTLIER = 1e5  # A size this many times both 1 and the usual reward's leaves nothing of the usual reward.
OVER_RUNNING = 2  # Final rewards raise the scale to at most this many times that of the running ones,
LARGEST_FINAL = 400  # unless one would then be larger than this.


@dataclass
class RewardScale:
    """The root mean square of all the rewards replayed so far. It moves ever more slowly, so the critics keep up.

    A final reward is paid once, and a running one adds up over the horizon. So a large penalty for falling may not set
    the scale: beside it the reward for moving would be lost in the critics' noise.
    """

    batches: int = 0
    sum_of_squares: float = 0.0
    final_squares: float = 0.0  # The part of that sum from transitions that terminate.
    largest_final: float = 0.0

    @property
    def value(self) -> float:
        if not self.sum_of_squares:
            return 1.0
        running = self._root_mean(max(self.sum_of_squares - self.final_squares, 0))
        limit = max(OVER_RUNNING * running, self.largest_final / LARGEST_FINAL)
        return min(self._root_mean(self.sum_of_squares), limit)

    def _root_mean(self, squares: float) -> float:
        return math.sqrt(squares / max(self.batches, 1))

    def count_and_apply(self, returns: Any, terminated: Any, n_steps: int) -> Any:
        """:param returns: a batch, in which each sums ``n_steps`` rewards"""
        count = len(returns) * n_steps**2
        with np.errstate(over="ignore"):
            mean_square = float((returns * returns).sum()) / count
        if max(math.sqrt(mean_square), self._root_mean(self.sum_of_squares)) > OUTLIER:
            mean_square = self._large_mean_square(torch.as_tensor(returns).numpy(force=True) / np.float64(n_steps))
        self.batches += 1
        self.sum_of_squares += mean_square
        if finals := returns[terminated != 0].tolist():
            self.final_squares += math.sumprod(finals, finals) / count
            self.largest_final = max(self.largest_final, *map(abs, finals))
        return returns / self.value

    def _large_mean_square(self, rewards: np.ndarray) -> float:
        """In float64, where it cannot overflow. Rewards may all be huge, but not just a few."""
        mean_square, sizes = float(np.mean(rewards * rewards)), abs(rewards[rewards != 0])
        largest = max(math.sqrt(mean_square), self._root_mean(self.sum_of_squares))
        if len(sizes) and largest > OUTLIER * (usual := np.median(sizes)):
            vars(self).update(vars(RewardScale()))  # So that training can go on once the reward is mended.
            raise ValueError(
                f"A reward of size {max(largest, sizes.max()):.3g} or more was replayed, and the usual size is "
                f"{usual:.3g}. With normalize_rewards, nothing would be learnt from the usual ones. Clip the reward."
            )
        return mean_square
