"""What training writes to the log."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_td3x.algorithm.update import Results

SATURATED = 0.99  # Beyond this, tanh passes on less than 2% of the gradient.
LOSSES = {"train/critic_loss": "critic", "train/actor_loss": "actor"}


def as_numpy(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


class Means:
    """The logged values of a run of updates."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = {}

    def add(self, results: Results) -> None:
        for name, value in results.items():
            if "/" in name:
                self._values.setdefault(name, []).append(value)

    def record(self, logger: Logger, n_updates: int) -> None:
        """Log the means, and stop training if a loss is not finite."""
        logger.record("train/n_updates", n_updates, exclude="tensorboard")
        for name, values in self._values.items():
            logger.record(name, mean := float(sum(values)) / len(values))
            if not math.isfinite(mean) and name in LOSSES:
                raise ValueError(
                    f"Training has diverged: the {LOSSES[name]} loss is {mean} at update {n_updates}. "
                    "Lower the learning rate, or set normalize_rewards and normalize_observations."
                )


def record_diagnostics(logger: Logger, results: Results) -> None:
    """Describe one batch. This runs only when the log is written, so it costs the updates nothing."""
    if "values" in results:
        values = as_numpy(results["values"])
        logger.record("train/q_mean", float(values.mean()))
        if values.ndim == 2 and values.shape[1] > 1:
            logger.record("train/q_gap", float(abs(values[:, 0] - values[:, 1]).mean()))
    if "actions" in results:
        logger.record("train/saturated_actions", float((abs(as_numpy(results["actions"])) > SATURATED).mean()))
