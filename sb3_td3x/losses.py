"""The losses beyond the paper's. Each gives its value and its derivative, in operations that NumPy and torch share."""

from types import ModuleType

from sb3_td3x.engines import Array

PRIORITY_EXPONENT = 0.4
LARGEST_PRIORITY = 100.0  # An error of 100,000. It bounds the work of sampling.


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
