"""The records through which Python describes networks and work to the kernels."""

from enum import IntEnum, auto

import numpy as np
from numba import from_dtype
from numba.extending import register_jitable

from sb3_td3x.engines.compiled.kernels.memory import CACHE_LINE, FLOAT, pointer_to

LINEAR, RELU, TANH, ELU = range(4)  # A layer's activation.


class Op(IntEnum):
    """What an instruction does. The kernel that serves each one names its arguments."""

    # On a whole MLP: see ``passes``.
    FORWARD = auto()
    BACKWARD = auto()
    STEP = auto()
    MOVE_LAYERS = auto()
    # On parameters, one at a time.
    COUNT_STEPS = auto()
    ADAM = auto()
    MOVE_TENSOR = auto()
    # On images: see ``patches``.
    CONVOLVE = auto()
    SPREAD = auto()
    CORRELATE = auto()
    # On other tensors: see ``arithmetic``.
    NORMALIZE = auto()
    COPY = auto()
    MAP = auto()
    REDUCE = auto()
    INDEX = auto()
    # Of Python, between two programs.
    CALL = auto()


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


# An instruction and the ``fellows - 1`` after it have the same op and size, and may run side by side.
# ``threads`` is the most that they can keep busy.
ARGUMENTS = 11
INSTRUCTION = np.dtype([*_integers("op", "fellows", "threads"), ("arguments", np.int64, ARGUMENTS)])

ADAM_SETTINGS = np.dtype(
    [(name, np.float64) for name in ("lr", "beta1", "beta2", "eps", "l2_decay", "decoupled_decay")]
)

# The addresses of a contiguous parameter, of its twin in the target, of its gradient and of Adam's state and settings.
PARAMETER = np.dtype(_integers("value", "target", "gradient", "step", "exp_avg", "exp_avg_sq", "settings", "size"))

# ``weight`` and ``bias`` are the addresses of PARAMETER records. ``epsilon`` is that of its LayerNorm, if any.
# Products write whole vectors, so a weight's gradient goes by way of ``detour`` unless its rows are whole vectors too.
LAYER = np.dtype(
    [
        *_integers("n_in", "n_out", "activation", "sparse_inputs", "sparse_gradient", "weight", "bias", "detour"),
        ("epsilon", np.float64),
    ]
)

# One call's matrices at one layer, in rows that are ``row_stride`` apart. A LayerNorm keeps its result in
# ``standardized``, and the factor by which it scaled each row in ``gains``. A backward pass has a second table of
# these, in which ``inputs`` and ``outputs`` hold the gradients with respect to them.
MATRICES = np.dtype(_integers("inputs", "outputs", "standardized", "gains"))

# ``count`` images give ``height`` x ``width`` patches each, whose corners are the three steps apart, in bytes.
# ``offsets`` lists where a patch's pieces, of ``piece`` values each, lie from its corner. ``weight`` and ``outputs``
# are contiguous, with a row for each unit and for each patch. ``scratch`` has a chunk of patches for each thread.
CONVOLUTION = np.dtype(
    _integers("images", "weight", "bias", "outputs", "scratch", "count", "height", "width", "n_in", "n_out")
    + _integers("image_step", "y_step", "x_step", "offsets", "piece", "has_zeros")
)

convolution_at = pointer_to(from_dtype(CONVOLUTION))
instruction_at = pointer_to(from_dtype(INSTRUCTION))
settings_at = pointer_to(from_dtype(ADAM_SETTINGS))
parameter_at = pointer_to(from_dtype(PARAMETER))
layer_at = pointer_to(from_dtype(LAYER))
matrices_at = pointer_to(from_dtype(MATRICES))


@register_jitable
def row_stride(columns: int) -> int:
    """Bytes between rows: an odd number of cache lines, so that a column spreads over all the cache's sets."""
    return (-(-columns * FLOAT // CACHE_LINE) | 1) * CACHE_LINE
