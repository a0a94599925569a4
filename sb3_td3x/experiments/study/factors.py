"""Measures many settings at once: each is on in half of the runs, and every run counts towards every comparison."""

import numpy as np
import pandas as pd
from scipy.linalg import hadamard

ON, OFF = "+", "-"


def combinations(count: int, mirrored: bool) -> list[str]:
    """A sign for each of ``count`` factors in each run, such that any two factors agree in half of the runs.

    Two factors that act together can pass for a third. In the mirrored combinations they pass for its opposite.
    """
    matrix = hadamard(2 ** count.bit_length())[:, 1 : count + 1] * (-1 if mirrored else 1)
    return ["".join(signs) for signs in np.where(matrix > 0, ON, OFF)]


def split(finals: pd.DataFrame, place: int) -> tuple[np.ndarray, np.ndarray]:
    """The returns of the runs with the factor at ``place``, and of those without it."""
    is_on = finals["variant"].str.split().str[-1].str[place] == ON
    return finals["return"][is_on].to_numpy(), finals["return"][~is_on].to_numpy()
