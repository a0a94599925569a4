"""Treats a lone observation array and a dict of them alike."""

from collections.abc import Callable
from typing import Any


def parts(observations: Any) -> dict[Any, Any]:
    """The arrays by key. A lone array has the key None."""
    return observations if isinstance(observations, dict) else {None: observations}


def each(function: Callable[..., Any], observations: Any, *others: Any) -> Any:
    """Apply ``function`` to every array, with its fellows from ``others``, and keep the structure."""
    if isinstance(observations, dict):
        return {key: function(part, *(other[key] for other in others)) for key, part in observations.items()}
    return function(observations, *others)
