"""A convolution and its gradients, as products with a matrix that has one patch of the images in each row.

That matrix is gathered a few rows at a time, so it stays in the cache. Every kernel takes a CONVOLUTION record.
"""

from typing import Any

import numpy as np

from sb3_td3x.engines.compiled.kernels import elementwise
from sb3_td3x.engines.compiled.kernels.memory import (
    FLOAT,
    Matrix,
    at,
    helper,
    integers,
    kernel,
    pasted,
    portion,
    transposed,
    unpack,
    window,
)
from sb3_td3x.engines.compiled.kernels.product import NO_FLOOR, ONTO_OUT, multiply
from sb3_td3x.engines.compiled.kernels.records import Op, convolution_at, row_stride
from sb3_td3x.engines.compiled.kernels.vectors import add_values, copy_values

SHORT, LONG = 8, 16  # A patch is made of pieces of this many neighbouring values.
GROUP = 16  # The sizes of a patch and of an output pixel are multiples of this, and so are whole vectors.
CHUNK = 192  # The rows gathered at a time.


@kernel
def _move(layer: Any, patches: Matrix, first_row: int, first_column: int, adds_back: bool) -> None:
    """Fill a part of the matrix of patches from the images, or add it back onto them."""
    line, x = divmod(first_row, layer.width)
    image, y = divmod(line, layer.height)
    offsets, pieces = integers(layer.offsets + first_column // layer.piece * 8), patches.columns // layer.piece
    for row in range(patches.rows):
        corner = layer.images + image * layer.image_step + y * layer.y_step + x * layer.x_step
        place = at(patches, row, 0)
        if adds_back and layer.piece == LONG:
            for piece in range(pieces):
                add_values(LONG, corner + offsets[piece], place + piece * LONG * FLOAT)
        elif adds_back:
            for piece in range(pieces):
                add_values(SHORT, corner + offsets[piece], place + piece * SHORT * FLOAT)
        elif layer.piece == LONG:
            for piece in range(pieces):
                copy_values(LONG, place + piece * LONG * FLOAT, corner + offsets[piece])
        else:
            for piece in range(pieces):
                copy_values(SHORT, place + piece * SHORT * FLOAT, corner + offsets[piece])
        x += 1
        if x == layer.width:
            image, y, x = (image + 1, 0, 0) if y + 1 == layer.height else (image, y + 1, 0)


@helper
def _contiguous(address: int, rows: int, columns: int) -> Matrix:
    return Matrix(address, rows, columns, columns * FLOAT, FLOAT)


@pasted
def convolve(op: int, arguments: int, part: int, parts: int) -> None:
    """One of three products. Parts share the images, or for the last the columns, so no sum is split.

    CONVOLVE: ``outputs = patches @ weight.T + bias``
    SPREAD: ``patches += outputs @ weight``, for the images' gradient
    CORRELATE: ``weight = outputs.T @ patches`` and ``bias = outputs.sum(axis=0)``, for the parameters' gradients
    """
    layer = convolution_at(unpack(arguments, 1)[0])
    pixels, stride = layer.height * layer.width, row_stride(layer.n_in)
    first, last, left, right = 0, layer.count * pixels, 0, layer.n_in
    if op == Op.CORRELATE:
        left, right = portion(layer.n_in, GROUP, part, parts)
    else:
        first, last = portion(last, pixels, part, parts)
    weight = window(_contiguous(layer.weight, layer.n_out, layer.n_in), 0, left, layer.n_out, right - left)
    for row in range(first, last, CHUNK):
        patches = Matrix(layer.scratch + part * CHUNK * stride, min(CHUNK, last - row), right - left, stride, FLOAT)
        outputs = window(_contiguous(layer.outputs, last, layer.n_out), row, 0, CHUNK, layer.n_out)
        if op == Op.SPREAD:
            out, a, b, start = patches, outputs, weight, 0
        elif op == Op.CONVOLVE:
            out, a, b, start = outputs, patches, transposed(weight), layer.bias
        else:
            out, a, b, start = weight, transposed(outputs), patches, ONTO_OUT if row else 0
            if part == 0:
                elementwise.sum_rows(layer.bias, outputs, row)
        if op != Op.SPREAD:
            _move(layer, patches, row, left, op == Op.SPREAD)
        multiply(out, a, b, np.int64(start), NO_FLOOR, op != Op.CONVOLVE or layer.has_zeros != 0)
        if op == Op.SPREAD:
            _move(layer, patches, row, left, op == Op.SPREAD)
