"""``out = maximum(bias + a @ b, floor)``: the one product behind forward passes and both kinds of gradient.

``b`` is copied a tile at a time into the level-1 cache, so it may be a parameter as torch holds it, transposed or not,
and no copy of it outlives the call. A block of ``out`` stays in registers while each non-zero ``a[i, k]`` adds its
multiple of the tile's row k. After a ReLU most of ``a`` is zero, and that work is skipped.

Every sum runs over k in rising order, so neither the block's shape nor the split between threads changes a result.

``out`` has contiguous rows and ``a`` has contiguous rows or columns, in both cases padded to whole vectors.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_td3x.engines.compiled.kernels.memory import (
    CACHE_LINE,
    FLOAT,
    Matrix,
    at,
    floats,
    helper,
    kernel,
    prefetch,
    stack_space,
    transposed,
    window,
    words,
)
from sb3_td3x.engines.compiled.kernels.vectors import (
    LANES,
    SQUARE,
    add_outer,
    count_bits,
    load_block,
    lowest_bit,
    nonzero_bits,
    store_block,
    switch,
    transpose_square,
)

# A tile holds up to DEPTH x WIDTH vectors, and leaves some room in a 32 KiB cache. Each row has a bit in a word.
WIDTH, DEPTH = (8, 48) if LANES == 16 else (13, 64)
TILE_STRIDE = WIDTH * LANES * FLOAT
TILE_BYTES = DEPTH * TILE_STRIDE
HEIGHT = 512  # The most rows of ``a`` that meet one copy of a tile.
MASK_BYTES = 8 * (HEIGHT + LANES)
# Where few zeros can be skipped, several rows share each load from the tile. Width in vectors: height in rows.
DENSE_BLOCKS = {1: 8, 2: 6, 3: 4}
DENSE_WIDTH = max(DENSE_BLOCKS)
NO_FLOOR = np.float32(-np.inf)
ONTO_OUT = -1  # In place of a bias: add the product to what ``out`` holds.
ONE = np.uint64(1)


class Strip(NamedTuple):
    """One tile's contribution to a strip of the result: ``out = maximum(start + a @ tile, floor)``."""

    out: Matrix
    start: Matrix
    a: Matrix
    tile: int
    masks: int  # A word for each row of ``a``: the columns to use.
    floor: np.float32
    upcoming: Matrix  # The next tile's values, as contiguous rows. Each row of work fetches one, which hides the wait.


@helper
def _fetch_row(values: Matrix, row: int) -> None:
    if row < values.rows:
        for offset in range(0, values.columns * FLOAT + CACHE_LINE, CACHE_LINE):  # A row may start within a line.
            prefetch(at(values, row, 0) + offset)


def _strip_kernel(height: int, width: int) -> Any:
    @kernel
    def accumulate(strip: Strip) -> None:
        out, start, a, tile, masks, floor, upcoming = strip
        for row in range(0, a.rows, height):
            left = a.rows - row
            bits = np.uint64(0)
            for offset in range(height):
                bits |= words(masks)[row + min(offset, left - 1)]
                _fetch_row(upcoming, row + offset)
            block = load_block(height, width, at(start, row, 0), start.row_stride, left)
            while bits:
                k = lowest_bit(bits)
                bits &= bits - ONE
                block = add_outer(block, tile + k * TILE_STRIDE, at(a, row, k), a.row_stride, left)
            store_block(block, floor, at(out, row, 0), out.row_stride, left)

    return accumulate


_sparse_strip = switch({width: _strip_kernel(1, width) for width in range(DENSE_WIDTH + 1, WIDTH + 1)})
_dense_strip = switch({width: _strip_kernel(height, width) for width, height in DENSE_BLOCKS.items()})


@helper
def _by_rows(values: Matrix) -> Matrix:
    """The same memory, turned so that its rows are contiguous. It has no rows if it is empty."""
    values = values if values.column_stride == FLOAT else transposed(values)
    return values if values.columns > 0 else window(values, 0, 0, 0, 0)


@kernel
def _pack(tile: int, b: Matrix) -> None:
    """``tile[:rows, :columns] = b``, with zeros up to the next whole vector."""
    zeros = -b.columns % LANES
    if zeros:
        for k in range(b.rows):
            for lane in range(LANES):
                floats(tile + k * TILE_STRIDE)[b.columns + zeros - LANES + lane] = 0
    whole_rows, whole_columns = b.rows - b.rows % SQUARE, b.columns - b.columns % SQUARE
    if b.column_stride == FLOAT:
        whole_rows, whole_columns = b.rows, b.columns - b.columns % LANES
        for k in range(b.rows):
            for j in range(0, whole_columns, LANES):
                store_block(load_block(1, 1, at(b, k, j), 0, 1), NO_FLOOR, tile + k * TILE_STRIDE + j * FLOAT, 0, 1)
    else:
        for j in range(0, whole_columns, SQUARE):
            for k in range(0, whole_rows, SQUARE):
                transpose_square(tile + k * TILE_STRIDE + j * FLOAT, TILE_STRIDE, at(b, k, j), b.column_stride)
    for k in range(b.rows):
        for j in range(whole_columns if k < whole_rows else 0, b.columns):
            floats(tile + k * TILE_STRIDE)[j] = floats(at(b, k, j))[0]


@kernel
def _find_nonzeros(masks: int, a: Matrix, has_zeros: bool) -> int:
    """Set bit k of ``masks[i]`` where ``a[i, k]`` may be non-zero, and count those bits."""
    every_column = ~np.uint64(0) >> np.uint64(64 - a.columns)
    if not has_zeros:
        for i in range(a.rows):
            words(masks)[i] = every_column
        return a.rows * a.columns
    if a.column_stride == FLOAT:
        for i in range(a.rows):
            bits = np.uint64(0)
            for k in range(0, a.columns, LANES):
                bits |= nonzero_bits(at(a, i, k)) << np.uint64(k)
            words(masks)[i] = bits & every_column
    else:
        for i in range(a.rows):
            words(masks)[i] = 0
        for k in range(a.columns):
            column, bit = floats(at(a, 0, k)), ONE << np.uint64(k)
            for i in range(a.rows):
                words(masks)[i] |= bit if column[i] != 0 else np.uint64(0)
    count = 0
    for i in range(a.rows):
        count += count_bits(words(masks)[i])
    return count


@kernel
def multiply(out: Matrix, a: Matrix, b: Matrix, bias: int, floor: np.float32, has_zeros: bool) -> None:
    """``out = maximum(bias + a @ b, floor)``.

    :param bias: the address of a value for each column, 0 for none, or ONTO_OUT
    :param has_zeros: whether ``a`` is worth searching for zeros
    """
    tile, first_row, masks = stack_space(TILE_BYTES), stack_space(TILE_STRIDE), stack_space(MASK_BYTES)
    vectors = -(-b.columns // LANES)
    strips = -(-vectors // WIDTH)
    for i in range(0, a.rows, HEIGHT):
        for k in range(0, a.columns, DEPTH):
            part = window(a, i, k, HEIGHT, DEPTH)
            nonzeros = _find_nonzeros(masks, part, has_zeros)
            least = floor if k + DEPTH >= a.columns else NO_FLOOR
            for strip in range(strips):
                begin, end = vectors * strip // strips, vectors * (strip + 1) // strips
                width, j = end - begin, begin * LANES
                _pack(tile, window(b, k, j, DEPTH, width * LANES))
                next_k, next_j = (k, end * LANES) if end < vectors else (k + DEPTH, 0)
                upcoming = _by_rows(window(b, next_k, next_j, DEPTH, WIDTH * LANES))
                target = start = window(out, i, j, HEIGHT, width * LANES)
                if k == 0 and bias != ONTO_OUT:
                    start = Matrix(first_row, target.rows, target.columns, 0, FLOAT)
                    for column in range(width * LANES):
                        floats(first_row)[column] = floats(bias)[j + column] if bias and column < target.columns else 0
                # A lone row needs 8 vectors to hide the latency of its additions, and pays about 2 to find each value.
                if width > DENSE_WIDTH and nonzeros * (max(width, 8) + 2) < part.rows * part.columns * width:
                    _sparse_strip(width, Strip(target, start, part, tile, masks, least, upcoming))
                    continue
                for vector in range(0, width, DENSE_WIDTH):
                    column = vector * LANES
                    narrow = window(target, 0, column, HEIGHT, DENSE_WIDTH * LANES)
                    narrow_start = window(start, 0, column, HEIGHT, DENSE_WIDTH * LANES)
                    work = Strip(narrow, narrow_start, part, tile + column * FLOAT, masks, least, upcoming)
                    _dense_strip(min(DENSE_WIDTH, width - vector), work)
                    upcoming = window(upcoming, 0, 0, 0, 0)
