"""The records through which Python describes networks and work to the kernels."""

from enum import IntEnum

import numpy as np
from numba import from_dtype
from numba.extending import register_jitable

from sb3_td3x.engines.compiled.kernels.memory import CACHE_LINE, FLOAT, pointer_to

LINEAR, RELU, TANH, ELU = range(4)  # A layer's activation.


class Pass(IntEnum):
    FORWARD = 0
    FORWARD_TARGET = 1
    BACKWARD = 2  # To every layer's output, and from there to the weights with STEP.
    BACKWARD_TO_ACTIONS = 3
    STEP = 4
    MOVE_TARGET = 5
    NORMALIZE = 6  # The inputs, in place. All networks read them, so it precedes their shares.


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


# The addresses of a contiguous parameter, of its gradient, of Adam's state for it and of its twin in the target.
PARAMETER = np.dtype(_integers("value", "gradient", "exp_avg", "exp_avg_sq", "step", "target"))

# ``inputs`` to ``gains`` are the addresses of matrices whose rows are ``row_stride`` apart. The last five may be 0.
# ``sums`` gets the outputs as they are before a tanh, and ``sum_gradient`` joins the gradient there.
# A layer with a LayerNorm keeps its result in ``standardized``, and the factor by which it scaled a row in ``gains``.
LAYER = np.dtype(
    [
        *_integers("n_in", "n_out", "activation", "sparse_inputs", "sparse_gradient"),
        *_integers("inputs", "outputs", "input_gradient", "output_gradient", "padded_gradient"),
        *_integers("sums", "sum_gradient", "standardized", "gains"),
        ("epsilon", np.float64),
        ("weight", PARAMETER),
        ("bias", PARAMETER),
    ]
)

ADAM_SETTINGS = ("lr", "beta1", "beta2", "eps", "l2_decay", "decoupled_decay")  # They lead a TASK, in this order.

# ``layers`` is the address of a (networks, depth) table of LAYER. The last ``n_actions`` inputs are the action.
# ``shift`` and ``scale`` are the addresses of a value for each of the other inputs.
TASK = np.dtype(
    [
        *[(name, np.float64) for name in (*ADAM_SETTINGS, "tau", "limit")],
        *_integers("layers", "networks", "depth", "rows", "n_actions", "shift", "scale"),
    ]
)

layer_at = pointer_to(from_dtype(LAYER))
task_at = pointer_to(from_dtype(TASK))


@register_jitable
def row_stride(columns: int) -> int:
    """Bytes between rows: an odd number of cache lines, so that a column spreads over all the cache's sets."""
    return (-(-columns * FLOAT // CACHE_LINE) | 1) * CACHE_LINE
