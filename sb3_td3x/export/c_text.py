"""The fixed text of a C header, and the spelling of names and numbers in it. ``$name`` is the header's prefix."""

import re
import textwrap
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

FRAME = """\
/* $file: a policy exported by sb3-td3x. C99 or C++, with no allocation, and no library but libm.
 *
 *     static ${name}_state state;
 *     ${name}_reset(&state);                       at the start of each episode
 *     ${name}_act(&state, observation, action);    once in each control period
 *
 * Both arrays are floats in the env's own units.
 *
$layout
 */
#ifndef ${NAME}_H_$digest
#define ${NAME}_H_$digest

#include <math.h>

#define ${NAME}_OBSERVATION_SIZE $n_observed
#define ${NAME}_ACTION_SIZE $n_actions
#define ${NAME}_HISTORY $length

/* All of the policy's working memory. Each plant needs one of its own. */
typedef struct {
    int started;
    float window[$n_window]; /* Each part's last values, oldest first, and then the actions between them. */
    float last[$n_actions]; /* The last action, in [-1, 1]. */
    float even[$n_even], odd[$n_odd]; /* The layers' outputs, in turn. */
} ${name}_state;

$tables
$routines
/* Begin an episode. A state of all zeros is also ready to begin. */
static inline void ${name}_reset(${name}_state *state) {
    state->started = 0;
}

/* Returns 1. If the observation or the network's result is not finite, returns 0 and repeats the last action,
 * which at an episode's start is the middle of the range. The action is always within its bounds. */
static inline int ${name}_act(${name}_state *state, const float *observation, float *action) {
    int i, is_sound = ${name}_nn_finite(observation, $n_observed);
    if (!state->started) {
        for (i = 0; i < $n_window; i++) state->window[i] = 0.0f;
        for (i = 0; i < $n_actions; i++) state->last[i] = 0.0f;
    }
    if (is_sound) {
$body
        state->started = 1;
    }
    for (i = 0; i < $n_actions; i++) {
        float value = ${name}_nn_centre[i] + ${name}_nn_radius[i] * state->last[i];
        action[i] = ${name}_nn_clip(value, ${name}_nn_low[i], ${name}_nn_high[i]);
    }
    return is_sound;
}

#endif
"""

# A routine uses only those above it.
ROUTINES = {
    "clip": """\
static inline float ${name}_nn_clip(float x, float low, float high) {
    return x < low ? low : x > high ? high : x;
}
""",
    "finite": """\
static inline int ${name}_nn_finite(const float *x, int n) {
    int i;
    for (i = 0; i < n; i++) if (!isfinite(x[i])) return 0;
    return 1;
}
""",
    "copy": """\
static inline void ${name}_nn_copy(float *y, const float *x, int n) {
    int i;
    for (i = 0; i < n; i++) y[i] = x[i];
}
""",
    "scale": """\
/* VecNormalize. The mean comes in two pieces, or its rounding would show where the spread is small. */
static inline void ${name}_nn_scale(
    float *x, int n, const float *mean, const float *remainder, const float *deviation, float limit
) {
    int i;
    for (i = 0; i < n; i++) x[i] = ${name}_nn_clip((x[i] - mean[i] - remainder[i]) / deviation[i], -limit, limit);
}
""",
    "push": """\
/* Drop the oldest of some frames of n values, and add x. With no past, every frame becomes x. */
static inline void ${name}_nn_push(float *frames, int count, const float *x, int n, int has_past) {
    int i;
    for (i = 1; i <= count; i++, frames += n) ${name}_nn_copy(frames, has_past && i < count ? frames + n : x, n);
}
""",
    "normalize": """\
static inline void ${name}_nn_normalize(
    float *y, const float *x, int n, const float *mean, const float *scale, float limit
) {
    int i;
    for (i = 0; i < n; i++) y[i] = ${name}_nn_clip((x[i] - mean[i]) * scale[i], -limit, limit);
}
""",
    "one_hot": """\
static inline void ${name}_nn_one_hot(float *y, int n, float x) {
    float code = 0.0f;
    int i;
    for (i = 0; i < n; i++, code += 1.0f) y[i] = code <= x && x < code + 1.0f ? 1.0f : 0.0f;
}
""",
    "linear": """\
static inline void ${name}_nn_linear(
    float *y, int n_out, const float *x, int n_in, const float *weight, const float *bias
) {
    int i, j;
    for (i = 0; i < n_out; i++, weight += n_in) {
        float sum = bias[i];
        for (j = 0; j < n_in; j++) sum += weight[j] * x[j];
        y[i] = sum;
    }
}
""",
}

ACTIVATION = """\
for (i = 0; i < {size}; i++) {{
    float x = {values}[i];
    {values}[i] = {formula};
}}"""


def _softplus(layer: nn.Softplus) -> str:
    beta = number(layer.beta)
    return f"{beta} * x > {number(layer.threshold)} ? x : log1pf(expf({beta} * x)) / {beta}"


def _gelu(layer: nn.GELU) -> str:
    if layer.approximate == "tanh":
        return f"0.5f * x * (1.0f + tanhf({number(np.sqrt(2 / np.pi))} * (x + 0.044715f * x * x * x)))"
    return f"0.5f * x * (1.0f + erff({number(np.sqrt(0.5))} * x))"


def _hardtanh(layer: nn.Hardtanh) -> str:
    return f"${{name}}_nn_clip(x, {number(layer.min_val)}, {number(layer.max_val)})"


# Each gives a formula in x. None turns NaN into a number.
FORMULAS: dict[type, Callable[[Any], str]] = {
    nn.ReLU: lambda _: "x < 0.0f ? 0.0f : x",
    nn.LeakyReLU: lambda layer: f"x < 0.0f ? {number(layer.negative_slope)} * x : x",
    nn.ELU: lambda layer: f"x < 0.0f ? {number(layer.alpha)} * expm1f(x) : x",
    nn.SELU: lambda _: "1.050701f * (x < 0.0f ? 1.6732632f * expm1f(x) : x)",
    nn.Tanh: lambda _: "tanhf(x)",
    nn.Sigmoid: lambda _: "1.0f / (1.0f + expf(-x))",
    nn.SiLU: lambda _: "x / (1.0f + expf(-x))",
    nn.Mish: lambda _: "x * tanhf(log1pf(expf(x)))",
    nn.Softsign: lambda _: "x / (1.0f + fabsf(x))",
    nn.Softplus: _softplus,
    nn.GELU: _gelu,
    nn.Hardtanh: _hardtanh,
    nn.ReLU6: _hardtanh,
}


def number(value: Any) -> str:
    """The shortest literal that gives this float32 exactly."""
    if not np.isfinite(single := np.float32(value)):
        raise ValueError(f"Nothing was written: the policy holds the number {value}. The actor may have diverged.")
    return f"{single!s}f"


def table(name: str, values: np.ndarray) -> str:
    literals = list(map(number, values.ravel()))
    rows = (", ".join(literals[start : start + 7]) for start in range(0, len(literals), 7))
    return f"static const float {name}[{values.size}] = {{\n{textwrap.indent(',\n'.join(rows), '    ')}\n}};\n"


def identifier(text: str) -> str:
    """The text's letters and digits, as a name that neither C nor C++ reserves."""
    plain = "".join(one for one in unicodedata.normalize("NFKD", text) if not unicodedata.combining(one))
    words = re.findall("[A-Za-z0-9]+", plain)
    return "_".join(words if words and words[0][0].isalpha() else ["policy", *words])


def quoted(text: Any) -> str:
    """The text for a comment, which it can then neither end, nest nor continue."""
    return ascii(text).replace("*", r"\x2a").replace("?", r"\x3f")
