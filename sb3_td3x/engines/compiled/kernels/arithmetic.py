"""The few operations to which a recording reduces the arithmetic between networks. Every value is a float32.

Only ``copy`` knows of strides. The others take contiguous values, in plain loops that LLVM vectorises.
"""

import math
from enum import IntEnum, auto
from typing import Any

import numpy as np

from sb3_td3x.engines.compiled.kernels.elementwise import exp, tanh
from sb3_td3x.engines.compiled.kernels.memory import FLOAT, floats, helper, kernel, portion, summing_kernel, unpack
from sb3_td3x.engines.compiled.kernels.vectors import LANES, copy_values

f32 = np.float32
BLOCK = 512  # A number that stands for a whole operand is written out this many times.


class Function(IntEnum):
    """Of up to three operands. Comparisons give 0 or 1."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LESS = auto()
    AT_MOST = auto()
    EQUAL = auto()
    WHERE = auto()
    CLAMP = auto()
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    TANH = auto()
    EXP = auto()
    # The rest call the C library.
    POWER = auto()
    LOG = auto()
    LOG1P = auto()
    EXPM1 = auto()
    SIN = auto()
    COS = auto()
    ROUND = auto()


class Reduction(IntEnum):
    SUM = auto()
    MAXIMUM = auto()
    MINIMUM = auto()


class Indexing(IntEnum):
    GATHER = auto()
    SCATTER = auto()
    SCATTER_ADD = auto()


@helper
def _larger(a: Any, b: Any) -> Any:
    """A NaN wins, as in torch."""
    return a if (a > b) | (a != a) else b


@helper
def _smaller(a: Any, b: Any) -> Any:
    return a if (a < b) | (a != a) else b


@helper
def _call_library(function: int, a: Any, b: Any) -> Any:
    if function == Function.POWER:
        return a**b
    if function == Function.LOG:
        return math.log(a)
    if function == Function.LOG1P:
        return math.log1p(a)
    if function == Function.EXPM1:
        return math.expm1(a)
    if function == Function.SIN:
        return math.sin(a)
    return math.cos(a) if function == Function.COS else np.rint(a)


@helper
def _apply(function: int, out: Any, a: Any, b: Any, c: Any, size: int) -> None:
    if function == Function.ADD:
        for i in range(size):
            out[i] = a[i] + b[i]
    elif function == Function.SUBTRACT:
        for i in range(size):
            out[i] = a[i] - b[i]
    elif function == Function.MULTIPLY:
        for i in range(size):
            out[i] = a[i] * b[i]
    elif function == Function.DIVIDE:
        for i in range(size):
            out[i] = a[i] / b[i]
    elif function == Function.MAXIMUM:
        for i in range(size):
            out[i] = _larger(a[i], b[i])
    elif function == Function.MINIMUM:
        for i in range(size):
            out[i] = _smaller(a[i], b[i])
    elif function == Function.LESS:
        for i in range(size):
            out[i] = a[i] < b[i]
    elif function == Function.AT_MOST:
        for i in range(size):
            out[i] = a[i] <= b[i]
    elif function == Function.EQUAL:
        for i in range(size):
            out[i] = a[i] == b[i]
    elif function == Function.WHERE:
        for i in range(size):
            chosen, other = b[i], c[i]
            out[i] = chosen if a[i] else other
    elif function == Function.CLAMP:
        for i in range(size):
            out[i] = _smaller(_larger(a[i], b[i]), c[i])
    elif function == Function.ABS:
        for i in range(size):
            out[i] = abs(a[i])
    elif function == Function.SQRT:
        for i in range(size):
            out[i] = math.sqrt(a[i])
    elif function == Function.FLOOR:
        for i in range(size):
            out[i] = np.floor(a[i])
    elif function == Function.TANH:
        for i in range(size):
            out[i] = tanh(a[i])
    elif function == Function.EXP:
        for i in range(size):
            out[i] = exp(a[i])
    else:
        for i in range(size):
            out[i] = _call_library(function, a[i], b[i])


@kernel
def map_values(arguments: int, part: int, parts: int) -> None:
    """``out = function(a, b, c)``. An operand's step is FLOAT, or 0 if it is one block that repeats."""
    function, size, out, a, a_step, b, b_step, c, c_step = unpack(arguments, 9)
    begin, end = portion(size, BLOCK, part, parts)
    for i in range(begin, end, BLOCK):
        first, second, third = floats(a + i * a_step), floats(b + i * b_step), floats(c + i * c_step)
        _apply(function, floats(out + i * FLOAT), first, second, third, min(BLOCK, end - i))


@kernel
def copy(arguments: int, part: int, parts: int) -> None:
    """``out[i, j, k] = a[i, j, k]``, for any strides."""
    n_i, n_j, n_k, out, out_i, out_j, out_k, a, a_i, a_j, a_k = unpack(arguments, 11)
    begin, end = portion(n_j, 1, part, parts)
    for i in range(n_i):
        for j in range(begin, end):
            target, source = out + i * out_i + j * out_j, a + i * a_i + j * a_j
            if out_k == FLOAT and a_k == FLOAT and n_k >= LANES:
                for k in range(0, n_k, LANES):  # The last vector overlaps the one before.
                    offset = min(k, n_k - LANES) * FLOAT
                    copy_values(LANES, target + offset, source + offset)
            elif out_k == FLOAT and a_k == 0:
                value = floats(source)[0]
                for k in range(n_k):
                    floats(target)[k] = value
            else:
                for k in range(n_k):
                    floats(target + k * out_k)[0] = floats(source + k * a_k)[0]


@helper
def _combine(reduction: int, a: Any, b: Any) -> Any:
    if reduction == Reduction.SUM:
        return a + b
    return _larger(a, b) if reduction == Reduction.MAXIMUM else _smaller(a, b)


@summing_kernel
def reduce(arguments: int) -> None:
    """``out = a.sum(axis)``, or the maximum or the minimum, for a matrix."""
    reduction, rows, columns, axis, out, a = unpack(arguments, 6)
    results = floats(out)
    for i in range(rows):
        row = floats(a + i * columns * FLOAT)
        if axis == 1:
            total = row[0]
            if reduction == Reduction.SUM:
                for j in range(1, columns):
                    total += row[j]
            else:
                for j in range(1, columns):
                    total = _combine(reduction, total, row[j])
            results[i] = total
        else:
            for j in range(columns):
                results[j] = _combine(reduction, results[j], row[j]) if i else row[j]


@kernel
def index(arguments: int) -> bool:
    """Move values between ``listed[i, j]`` and ``table[i, indices[i, j]]``. False if an index is out of range."""
    indexing, rows, columns, table_columns, table, listed, indices = unpack(arguments, 7)
    for i in range(rows):
        row = floats(table + i * table_columns * FLOAT)
        for place in range(i * columns, (i + 1) * columns):
            if not 0 <= floats(indices)[place] < table_columns:
                return False
            column = np.int64(floats(indices)[place])
            if indexing == Indexing.GATHER:
                floats(listed)[place] = row[column]
            else:
                row[column] = floats(listed)[place] + (row[column] if indexing == Indexing.SCATTER_ADD else f32(0))
    return True


@kernel
def normalize(arguments: int, part: int, parts: int) -> None:
    """``values = clip((values - shift) * scale, -limit, limit)``. A NaN stays a NaN.

    ``statistics`` is the address of the addresses of ``shift`` and ``scale``.
    """
    values, rows, columns, stride, statistics, limit = unpack(arguments, 6)
    shift, scale = unpack(statistics, 2)
    begin, end = portion(rows, 1, part, parts)
    for i in range(begin, end):
        row = floats(values + i * stride)
        for j in range(columns):
            value = (row[j] - floats(shift)[j]) * floats(scale)[j]
            row[j] = np.copysign(f32(limit), value) if abs(value) > f32(limit) else value
