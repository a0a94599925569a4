"""Vector registers for the kernels. The LLVM code here is portable: only its sizes depend on the processor."""

import os
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

from sb3_td3x.engines.compiled.kernels.memory import FLOAT, INT32, INT64, call, intrinsic

_CHOSEN_FEATURES = vars(config)["CPU_FEATURES"]
FEATURES: str = get_host_cpu_features() if _CHOSEN_FEATURES is None else _CHOSEN_FEATURES
NATIVE_LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES.split(",") else 4
# LLVM splits vectors that are too wide for the processor, so the variable lets any machine test any layout.
LANES = int(os.environ.get("SB3_TD3X_LANES", NATIVE_LANES))
# Intel since Ice Lake and AMD since Zen 5 have 48 KiB of level-1 cache. Others are taken to have 32.
HAS_LARGE_CACHE = ("+avx512vp2intersect" if "+sse4a" in FEATURES else "+avx512vbmi2") in FEATURES

VECTOR = ir.VectorType(ir.FloatType(), LANES)


class Block(types.Type):
    """The numba type of ``rows`` x ``vectors`` vectors that stay in registers."""

    def __init__(self, rows: int, vectors: int) -> None:
        self.rows, self.vectors = rows, vectors
        super().__init__(f"Block({rows}, {vectors})")


@register_model(Block)
class BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(VECTOR, block.rows * block.vectors))


def _pointer(builder: Any, address: Any, offset: int, element: ir.Type = VECTOR) -> Any:
    return builder.inttoptr(builder.add(address, INT64(offset)), element.as_pointer())


def _row_addresses(builder: Any, block: Block, address: Any, stride: Any, rows: Any) -> list[Any]:
    """Where each row of a block starts. Past the last of ``rows`` that row is repeated, so edges need no code."""
    last = builder.sub(rows, INT64(1))
    indices = [call(builder, "llvm.smin.i64", INT64, INT64(row), last) for row in range(1, block.rows)]
    return [address] + [builder.add(address, builder.mul(index, stride)) for index in indices]


def _vector_pointers(builder: Any, block: Block, *place: Any) -> list[Any]:
    starts = _row_addresses(builder, block, *place)
    return [_pointer(builder, start, index * LANES * FLOAT) for start in starts for index in range(block.vectors)]


def _bundle(builder: Any, vectors: list[Any]) -> Any:
    block = ir.ArrayType(VECTOR, len(vectors))(ir.Undefined)
    for index, vector in enumerate(vectors):
        block = builder.insert_value(block, vector, index)
    return block


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(picks))(picks))


def _broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(VECTOR(ir.Undefined), scalar, INT32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


@intrinsic(prefer_literal=True)
def load_block(_: Any, height: Any, width: Any, address: Any, stride: Any, rows: Any) -> Any:
    """Load ``height`` x ``width`` vectors (both constants) from a matrix with ``rows`` rows left."""
    block = Block(height.literal_value, width.literal_value)

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointers = _vector_pointers(builder, block, *values[2:])
        return _bundle(builder, [builder.load(pointer, align=FLOAT) for pointer in pointers])

    return block(height, width, types.int64, types.int64, types.int64), emit


@intrinsic
def store_block(_: Any, block: Any, floor: Any, address: Any, stride: Any, rows: Any) -> Any:
    """Store ``maximum(block, floor)``. A NaN stays a NaN."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> None:
        least = _broadcast(builder, values[1])
        for index, pointer in enumerate(_vector_pointers(builder, block, *values[2:])):
            vector = builder.extract_value(values[0], index)
            builder.store(builder.select(builder.fcmp_ordered(">", least, vector), least, vector), pointer, align=FLOAT)

    return types.void(block, types.float32, types.int64, types.int64, types.int64), emit


@intrinsic
def add_outer(_: Any, block: Any, row: Any, column: Any, stride: Any, rows: Any) -> Any:
    """``block + outer(column, row)``, for a contiguous row and a strided column, each given by its address."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        offsets = [index * LANES * FLOAT for index in range(block.vectors)]
        vectors = [builder.load(_pointer(builder, values[1], offset), align=FLOAT) for offset in offsets]
        sums: list[Any] = []
        for address in _row_addresses(builder, block, *values[2:]):
            factor = _broadcast(builder, builder.load(_pointer(builder, address, 0, ir.FloatType())))
            for vector in vectors:
                total = builder.extract_value(values[0], len(sums))
                sums.append(call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, factor, vector, total))
        return _bundle(builder, sums)

    return block(block, types.int64, types.int64, types.int64, types.int64), emit


def _mover(adds: bool) -> Any:
    @intrinsic(prefer_literal=True)
    def move(_: Any, count: Any, target: Any, source: Any) -> Any:
        def emit(_context: Any, builder: Any, _: Any, values: Any) -> None:
            kind = ir.VectorType(ir.FloatType(), count.literal_value)
            to, start = (_pointer(builder, address, 0, kind) for address in values[1:])
            vector = builder.load(start, align=FLOAT)
            builder.store(builder.fadd(builder.load(to, align=FLOAT), vector) if adds else vector, to, align=FLOAT)

        return types.void(count, types.int64, types.int64), emit

    return move


# ``target[:count] = source[:count]`` and ``+=``, given ``(count, target, source)`` with a constant count.
copy_values, add_values = _mover(adds=False), _mover(adds=True)


@intrinsic
def nonzero_bits(_: Any, address: Any) -> Any:
    """Bit i is set where value i of the vector at ``address`` is not zero."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector = builder.load(_pointer(builder, values[0], 0), align=FLOAT)
        flags = builder.fcmp_unordered("!=", vector, VECTOR([0.0] * LANES))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), INT64)

    return types.uint64(types.int64), emit


@intrinsic
def write_column_bits(_: Any, masks: Any, address: Any, stride: Any, rows: Any) -> Any:
    """For a matrix one vector wide, set bit k of the 64-bit ``masks[i]`` where row k is not zero in lane i."""
    words = ir.VectorType(INT64, LANES)

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> None:
        bits, bit = (cgutils.alloca_once_value(builder, words([start] * LANES)) for start in (0, 1))
        with cgutils.for_range(builder, values[3]) as loop:
            row = _pointer(builder, builder.add(values[1], builder.mul(values[2], loop.index)), 0)
            flags = builder.fcmp_unordered("!=", builder.load(row, align=FLOAT), VECTOR([0.0] * LANES))
            before, this = builder.load(bits), builder.load(bit)
            builder.store(builder.select(flags, builder.or_(before, this), before), bits)
            builder.store(builder.add(this, this), bit)
        builder.store(builder.load(bits), _pointer(builder, values[0], 0, words), align=8)

    return types.void(types.int64, types.int64, types.int64, types.int64), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit. There must be one."""
    return types.int64(types.uint64), lambda _c, builder, _s, values: builder.cttz(values[0], ir.IntType(1)(1))


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda _c, builder, _s, values: builder.ctpop(values[0])


@intrinsic(prefer_literal=True)
def transpose_square(_: Any, size: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Copy ``size`` x ``size`` values (a constant power of 2), transposed, by swapping ever smaller squares."""
    square = size.literal_value

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> None:
        def pointers(address: Any, stride: Any) -> list[Any]:
            starts = [builder.add(address, builder.mul(stride, INT64(row))) for row in range(square)]
            return [_pointer(builder, start, 0, ir.VectorType(ir.FloatType(), square)) for start in starts]

        rows = [builder.load(pointer, align=FLOAT) for pointer in pointers(*values[3:])]
        side = square // 2
        while side:
            upper = [square + lane - side if lane & side else lane for lane in range(square)]
            lower = [pick + side for pick in upper]
            rows = [
                _shuffle(builder, rows[row & ~side], rows[row | side], lower if row & side else upper)
                for row in range(square)
            ]
            side //= 2
        for row, pointer in zip(rows, pointers(*values[1:3]), strict=True):
            builder.store(row, pointer, align=FLOAT)

    return types.void(size, types.int64, types.int64, types.int64, types.int64), emit


def switch(cases: dict[int, Any]) -> Any:
    """Make ``function(key, argument)``, which calls the kernel ``cases[key]``. Numba has no table of kernels."""

    @intrinsic
    def select(typing: Any, key: Any, argument: Any) -> Any:
        callees = {number: types.Dispatcher(case) for number, case in cases.items()}
        signatures = {number: callee.get_call_type(typing, (argument,), {}) for number, callee in callees.items()}

        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            for number, callee in callees.items():
                with builder.if_then(builder.icmp_signed("==", values[0], INT64(number))):
                    context.get_function(callee, signatures[number])(builder, values[1:])

        return types.void(types.int64, argument), emit

    return select
