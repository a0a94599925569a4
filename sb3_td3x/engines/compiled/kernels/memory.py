"""Raw memory for the kernels: pointers, records, strided matrices, stack space and atomic flags."""

import sys
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # Its type hints do not know that callers leave out the first argument.

FLOAT = 4  # Bytes.
CACHE_LINE = 64
BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# Kernels are called from other kernels only, and "numpy" division needs no check for zero, so loops vectorise.
# They allocate nothing, and so need none of numba's runtime.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
kernel = njit(**OPTIONS)
summing_kernel = njit(fastmath={"reassoc", "contract"}, **OPTIONS)  # A sum vectorises only if its order may change.
helper = njit(forceinline=True, **OPTIONS)
# Numba optimises a callee again for each level of calls above it. Pasting in the levels above a large one saves that.
pasted = njit(inline="always", **OPTIONS)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Emit a call to a function of LLVM or of the operating system."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer_to(target: types.Type) -> Any:
    """Make the function that reads an address as ``target``, which numba must represent by a pointer."""

    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(target))

        return target(types.int64), emit

    return cast


floats = pointer_to(types.CPointer(types.float32))
integers = pointer_to(types.CPointer(types.int64))
words = pointer_to(types.CPointer(types.uint64))


@intrinsic(prefer_literal=True)
def unpack(_: Any, address: Any, count: Any) -> Any:
    """The ``count`` (a constant) 64-bit integers at an address, as a tuple."""
    result = types.UniTuple(types.int64, count.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], context.get_value_type(result).as_pointer()))

    return result(types.int64, count), emit


@helper
def portion(size: int, group: int, part: int, parts: int) -> tuple[int, int]:
    """Where one of the ``parts`` parts of ``size`` things begins and ends, if they are dealt in whole groups."""
    if parts == 1:
        return 0, size
    groups = -(-size // group)
    return min(groups * part // parts * group, size), min(groups * (part + 1) // parts * group, size)


class Matrix(NamedTuple):
    """A view of float32 values. Strides are in bytes."""

    address: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int


@helper
def at(matrix: Matrix, row: int, column: int) -> int:
    """The address of ``matrix[row, column]``."""
    return matrix.address + row * matrix.row_stride + column * matrix.column_stride


@helper
def window(matrix: Matrix, row: int, column: int, rows: int, columns: int) -> Matrix:
    """``matrix[row : row + rows, column : column + columns]``, cut short at the matrix's edges."""
    rows, columns = min(rows, matrix.rows - row), min(columns, matrix.columns - column)
    return Matrix(at(matrix, row, column), rows, columns, matrix.row_stride, matrix.column_stride)


@helper
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.address, matrix.columns, matrix.rows, matrix.column_stride, matrix.row_stride)


@intrinsic(prefer_literal=True)
def stack_space(_: Any, size: Any) -> Any:
    """The address of ``size`` bytes that last until the calling kernel returns. No thread shares them."""

    def emit(_context: Any, builder: Any, *_: Any) -> Any:
        space = cgutils.alloca_once(builder, BYTE, size=size.literal_value)
        space.align = CACHE_LINE
        return builder.ptrtoint(space, INT64)

    return types.int64(size), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for a line to be brought into the level-2 cache. Any address is allowed, since nothing is read."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> None:
        for_reading, level_2, as_data = INT32(0), INT32(2), INT32(1)
        pointer = builder.inttoptr(values[0], BYTE.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, level_2, as_data)

    return types.void(types.int64), emit


@intrinsic
def read_flag(_: Any, address: Any) -> Any:
    """Read a 64-bit flag, and with it all that its writer had written before."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], INT64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def swap_flag(_: Any, address: Any, old: Any, new: Any) -> Any:
    """Change a 64-bit flag from ``old`` to ``new`` in one step. False if it was not ``old``."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        flag = builder.inttoptr(values[0], INT64.as_pointer())
        return builder.extract_value(builder.cmpxchg(flag, values[1], values[2], "acq_rel", "acquire"), 1)

    return types.boolean(types.int64, types.int64, types.int64), emit


@intrinsic
def ask(_: Any, address: Any) -> Any:
    """Call the C function ``int f(void)`` at an address."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(INT32, []).as_pointer()), [])

    return types.int32(types.int64), emit


@intrinsic
def yield_processor(_: Any) -> Any:
    """Let any other thread that is ready have this core."""

    def emit(_context: Any, builder: Any, *_: Any) -> None:
        call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", INT32)

    return types.void(), emit
