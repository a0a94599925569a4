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
    HAS_LARGE_CACHE,
    LANES,
    add_outer,
    copy_values,
    count_bits,
    load_block,
    lowest_bit,
    nonzero_bits,
    store_block,
    switch,
    transpose_square,
    write_column_bits,
)

# A tile holds up to DEPTH x WIDTH vectors, and leaves some room in the level-1 cache. Each row has a bit in a word.
WIDTH, DEPTH = 13 if LANES < 16 else 10 if HAS_LARGE_CACHE else 7, 64
TILE_STRIDE = WIDTH * LANES * FLOAT
TILE_BYTES = DEPTH * TILE_STRIDE
HEIGHT = 512  # The most rows of ``a`` that meet one copy of a tile.
MASK_BYTES = 8 * (HEIGHT + LANES)
# Where few zeros can be skipped, several rows share each load from the tile. Width in vectors: height in rows.
DENSE_BLOCKS = {1: 8, 2: 6, 3: 4} | ({4: 4, 5: 4} if LANES == 16 else {})  # AVX-512 has 32 registers.
DENSE_WIDTH = max(DENSE_BLOCKS)
LEAST_SPARSE_WIDTH = 4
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
    """It may start within a line. Loops of constant length save the product 4% of its time."""
    if row < values.rows:
        address, shorter = at(values, row, 0), DEPTH * FLOAT + CACHE_LINE
        for offset in range(0, shorter, CACHE_LINE):
            prefetch(address + offset)
        if values.columns > DEPTH:
            for offset in range(shorter, TILE_STRIDE + CACHE_LINE, CACHE_LINE):
                prefetch(address + offset)


def _strip_kernel(height: int, width: int) -> Any:
    @kernel
    def accumulate(strip: Strip) -> None:
        out, start, a, tile, masks, floor, upcoming = strip
        only_adds = start.address == out.address and floor == NO_FLOOR
        for row in range(0, a.rows, height):
            left = a.rows - row if height > 1 else 1
            bits = np.uint64(0)
            for offset in range(height):
                bits |= words(masks)[row + min(offset, left - 1)]
                _fetch_row(upcoming, row + offset)
            if only_adds and not bits:
                continue
            block = load_block(height, width, at(start, row, 0), start.row_stride, left)
            while bits:
                k = lowest_bit(bits)
                bits &= bits - ONE
                block = add_outer(block, tile + k * TILE_STRIDE, at(a, row, k), a.row_stride, left)
            store_block(block, floor, at(out, row, 0), out.row_stride, left)

    return accumulate


_sparse_strip = switch({width: _strip_kernel(1, width) for width in range(LEAST_SPARSE_WIDTH, WIDTH + 1)})
_dense_strip = switch({width: _strip_kernel(height, width) for width, height in DENSE_BLOCKS.items()})


@helper
def _by_rows(values: Matrix) -> Matrix:
    """The same memory, turned so that its rows are contiguous. It has no rows if it is empty."""
    values = values if values.column_stride == FLOAT else transposed(values)
    return values if values.columns > 0 else window(values, 0, 0, 0, 0)


@kernel
def _pack(tile: int, b: Matrix) -> None:
    """``tile[:rows, :columns] = b``, with zeros up to the next whole vector. At an edge, the last copy overlaps."""
    zeros = -b.columns % LANES
    if zeros:
        for k in range(b.rows):
            for lane in range(LANES):
                floats(tile + k * TILE_STRIDE)[b.columns + zeros - LANES + lane] = 0
    if b.column_stride == FLOAT and b.columns >= LANES:
        for k in range(b.rows):
            for next_j in range(0, b.columns, LANES):
                j = min(next_j, b.columns - LANES)
                copy_values(LANES, tile + k * TILE_STRIDE + j * FLOAT, at(b, k, j))
    elif b.row_stride == FLOAT and min(b.rows, b.columns) >= 4:
        side = LANES if min(b.rows, b.columns) >= LANES else 4
        for next_j in range(0, b.columns, side):
            for next_k in range(0, b.rows, side):
                k, j = min(next_k, b.rows - side), min(next_j, b.columns - side)
                if side == LANES:
                    transpose_square(
                        LANES, tile + k * TILE_STRIDE + j * FLOAT, TILE_STRIDE, at(b, k, j), b.column_stride
                    )
                else:
                    transpose_square(4, tile + k * TILE_STRIDE + j * FLOAT, TILE_STRIDE, at(b, k, j), b.column_stride)
    else:
        for k in range(b.rows):
            for j in range(b.columns):
                floats(tile + k * TILE_STRIDE)[j] = floats(at(b, k, j))[0]


@kernel
def _find_nonzeros(masks: int, a: Matrix, has_zeros: bool) -> tuple[int, int]:
    """Set bit k of ``masks[i]`` where ``a[i, k]`` may be non-zero.

    Count the values that would be multiplied if rows were taken singly, and if they were taken in fours.
    """
    every_column = ~np.uint64(0) >> np.uint64(64 - a.columns)
    if not has_zeros:
        for i in range(a.rows):
            words(masks)[i] = every_column
        return a.rows * a.columns, (a.rows + 3) // 4 * 4 * a.columns
    if a.column_stride == FLOAT:
        for i in range(a.rows):
            bits = np.uint64(0)
            for k in range(0, a.columns, LANES):
                bits |= nonzero_bits(at(a, i, k)) << np.uint64(k)
            words(masks)[i] = bits & every_column
    else:
        for i in range(0, a.rows, LANES):
            write_column_bits(masks + 8 * i, at(a, i, 0), a.column_stride, a.columns)
    singly = in_fours = 0
    for first in range(0, a.rows, 4):
        bits = np.uint64(0)
        for i in range(first, min(first + 4, a.rows)):
            singly += count_bits(words(masks)[i])
            bits |= words(masks)[i]
        in_fours += 4 * count_bits(bits)
    return singly, in_fours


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
            singly, in_fours = _find_nonzeros(masks, part, has_zeros)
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
                if width >= LEAST_SPARSE_WIDTH and singly * (max(width, 8) + 2) < in_fours * width:
                    _sparse_strip(width, Strip(target, start, part, tile, masks, least, upcoming))
                    continue
                blocks = -(-width // DENSE_WIDTH)
                for block in range(blocks):
                    first, last = width * block // blocks, width * (block + 1) // blocks
                    column, columns = first * LANES, (last - first) * LANES
                    narrow, narrow_start = (
                        window(target, 0, column, HEIGHT, columns),
                        window(start, 0, column, HEIGHT, columns),
                    )
                    work = Strip(narrow, narrow_start, part, tile + column * FLOAT, masks, least, upcoming)
                    _dense_strip(last - first, work)
                    upcoming = window(upcoming, 0, 0, 0, 0)
