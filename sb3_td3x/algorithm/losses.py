"""Losses on tensors. TD errors have shape (batch, critics)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sb3_td3x.algorithm.context import Observations
from sb3_td3x.observations.parts import Columns, parts

PRIORITY_EXPONENT = 0.4
LARGEST_PRIORITY = 100.0  # An error of 100,000. It bounds the work of sampling.
FORECAST_WEIGHT = 14.0  # Beside a loss on values whose rewards are of size 1.
OVERSHOOT_WEIGHT = 0.1
FITTING_ERROR = 0.02  # Up to this, a clone's error is the network's own and no sign of exploration.
EXPLORED_SHARE = 0.9  # Below 1, or the actor's own distance from the log would widen the radius without end.
TINY = 1e-12  # Stands in for a divisor of 0.


def squared_error(errors: Tensor) -> Tensor:
    """The paper's loss: ``mean(error ** 2)``, summed over the critics."""
    return errors.square().sum() / len(errors)


def priorities(errors: Tensor) -> Tensor:
    """LAP's priority (Fujimoto, Meger and Precup, 2020): ``max(|error|, 1) ** 0.4``, from the worse critic's error."""
    return (errors.detach().abs().amax(dim=1).clamp(min=1) ** PRIORITY_EXPONENT).clamp(max=LARGEST_PRIORITY)


def huber(errors: Tensor) -> Tensor:
    """``e ** 2 / 2`` for errors up to 1 in size, and ``|e| - 1/2`` beyond."""
    return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")


def lap(errors: Tensor) -> Tensor:
    """For samples drawn by priority. A squared loss would count a large error twice over, and bias the values."""
    return huber(errors).sum() / len(errors)


def pal(errors: Tensor) -> Tensor:
    """For uniform samples: weighted by their priorities, they give LAP's expected gradient."""
    weights = priorities(errors)[:, None]
    return (huber(errors) * (weights / weights.sum())).sum()


ON_ERRORS: dict[str | None, Callable[[Tensor], Tensor]] = {None: squared_error, "lap": lap, "pal": pal}


def with_cloning(values: Tensor, actions: Tensor, logged_actions: Tensor, alpha: Tensor) -> Tensor:
    """TD3+BC (Fujimoto and Gu, 2021): climb the values, whatever their units, and stay near the logged actions."""
    weight = alpha / values.detach().abs().mean().clamp(min=TINY)
    return -weight * values.mean() + functional.mse_loss(actions, logged_actions)


def explored_radius(actions: Tensor, logged_actions: Tensor) -> Tensor:
    """How far an actor may stray from a log. What it cannot copy of the log is exploration, and a PID's has none."""
    usual_error = (actions.detach() - logged_actions).abs().sqrt().mean(dim=0).square()  # Outliers hardly count.
    return EXPLORED_SHARE * (usual_error - FITTING_ERROR).relu()


def within_radius(actions: Tensor, anchors: Tensor, slopes: Tensor, radius: Tensor, penalty: Tensor | int) -> Tensor:
    """Least at ``anchors + radius * slopes / rms(slopes)``: uphill by about ``radius``, whatever the values' units.

    :param penalty: in the units of the values, and so scaled as they are
    """
    weights = 2 * radius / slopes.square().mean().sqrt().clamp(min=TINY)
    ascent = (weights * slopes * actions).mean() - weights.mean() * penalty / actions.shape[1]
    return (actions - anchors).square().mean() - ascent


def overshoot(sums: Tensor, limit: Tensor) -> Tensor:
    """Exactly 0 until a sum before tanh passes ``limit``. Out there Q's gradient is too weak to bring it back."""
    return OVERSHOOT_WEIGHT * (sums.abs() - limit).relu().square().mean()


def changes(before: Observations, after: Observations, columns: Sequence[Columns]) -> Tensor:
    """How some values of the observations changed, each over its root mean square in the batch."""
    steps = [(parts(after)[key].float() - parts(before)[key].float(), chosen) for key, chosen in columns]
    rows = [step.reshape(len(step), -1)[:, chosen] for step, chosen in steps]
    differences = torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]
    return differences / differences.square().mean(dim=0).sqrt().clamp(min=TINY)


def forecast(forecasts: Sequence[Tensor], changes: Tensor) -> Tensor:
    """Huber's loss on each critic's forecasts. Its gradient's length does not grow with their number."""
    first, *others = (functional.huber_loss(one, changes, reduction="sum") for one in forecasts)
    return sum(others, first) * (FORECAST_WEIGHT / (len(changes) * math.sqrt(changes.shape[1])))
