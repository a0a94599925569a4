"""What replay hands to an update."""

from typing import Any, NamedTuple

import numpy as np

type Array = Any  # NumPy's or torch's.
type Observations = Any  # An array, or a dict of them.


class Batch(NamedTuple):
    """Replayed transitions. Actions are scaled to [-1, 1]; the last four fields have shape (batch,)."""

    observations: Observations
    actions: Array
    next_observations: Observations
    rewards: Array  # Summed over n steps, with n-step returns.
    terminated: Array  # 1 where the episode truly ended. A time limit is no termination.
    discounts: Array  # gamma ** n, or one number for all rows.
    indices: np.ndarray | None = None  # Where the default buffer holds them.
    successors: Observations = None  # One step later, if that was asked for and ``next_observations`` may be further.
