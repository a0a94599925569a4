"""The losses beyond the paper's. Each gives its value and its derivative, in operations that NumPy and torch share."""

import math
from types import ModuleType

from sb3_td3x.engines import Array, Observations
from sb3_td3x.observations.parts import parts

PRIORITY_EXPONENT = 0.4
LARGEST_PRIORITY = 100.0  # An error of 100,000. It bounds the work of sampling.
FORECAST_WEIGHT = 14.0  # Beside a loss on values whose rewards are of size 1.
TINY = 1e-12  # Stands in for a divisor of 0.


def priorities(xp: ModuleType, errors: Array) -> Array:
    """LAP's priority (Fujimoto, Meger and Precup, 2020): ``max(|error|, 1) ** 0.4``, from the worse critic's error."""
    return (xp.amax(abs(errors), 0).clip(1, None) ** PRIORITY_EXPONENT).clip(None, LARGEST_PRIORITY)


def huber(errors: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted sum of ``e ** 2 / 2`` for errors up to 1 in size, and of ``|e| - 1/2`` beyond."""
    slopes = errors.clip(-1, 1)
    return (weights * slopes * (errors - slopes / 2)).sum(), weights * slopes


def lap(xp: ModuleType, errors: Array) -> tuple[Array, Array]:
    """For samples drawn by priority. A squared loss would count a large error twice over, and bias the values."""
    return huber(errors, 1 / errors.shape[1])


def pal(xp: ModuleType, errors: Array) -> tuple[Array, Array]:
    """For uniform samples: weighted by their priorities, they give LAP's expected gradient."""
    weights = priorities(xp, errors)
    return huber(errors, weights / weights.sum())


PRIORITIZED_LOSSES = {"lap": lap, "pal": pal}


def mean_square(values: Array, weight: float = 1.0) -> tuple[Array, Array]:
    """``weight * mean(values ** 2)``, over the batch and the action's dimensions."""
    factor = weight / (values.shape[0] * values.shape[1])
    return factor * (values * values).sum(), 2 * factor * values


def changes(xp: ModuleType, before: Observations, after: Observations, keys: tuple[str | None, ...]) -> Array:
    """How the values in some parts of the observations changed, each over its root mean square in the batch."""

    def flat(observations: Observations) -> Array:
        chosen = [xp.asarray(parts(observations)[key], dtype=xp.float32) for key in keys]
        return xp.concatenate([part.reshape(len(part), -1) for part in chosen], 1)

    differences = flat(after) - flat(before)
    return differences / xp.sqrt((differences * differences).sum(0) / len(differences)).clip(TINY, None)


def forecast(errors: Array) -> tuple[Array, Array]:
    """Huber's loss on errors of shape (critics, batch, values). Its gradient's length does not grow with the values."""
    return huber(errors, FORECAST_WEIGHT / (errors.shape[1] * math.sqrt(errors.shape[2])))
