"""What training writes to the log."""

import math

from stable_baselines3.common.logger import Logger

from sb3_td3x.algorithm.update import Report
from sb3_td3x.engines import Array

SATURATED = 0.99  # Beyond this, tanh passes on less than 2% of the gradient.


def record_loss(logger: Logger, network: str, losses: list[Array], n_updates: int) -> None:
    """Log the mean of some losses, and stop training if it is not finite."""
    if not losses:
        return
    mean = float(sum(losses)) / len(losses)
    logger.record(f"train/{network}_loss", mean)
    if not math.isfinite(mean):
        raise ValueError(
            f"Training has diverged: the {network} loss is {mean} at update {n_updates}. "
            "Lower the learning rate, or set normalize_rewards and normalize_observations."
        )


def record_diagnostics(logger: Logger, report: Report) -> None:
    """Describe one batch. This runs only when the log is written, so it costs the updates nothing."""
    values, actions = report.values, report.actions
    assert actions is not None
    logger.record("train/q_mean", float(values.mean()))
    if len(values) > 1:
        logger.record("train/q_gap", float(abs(values[0] - values[1]).mean()))
    logger.record("train/saturated_actions", float((abs(actions) > SATURATED).sum()) / math.prod(actions.shape))
