"""The instructions of a recording, and the memory that they use.

A temporary has a made-up address until the recording is complete. Only then is it known which temporaries are needed,
and for how long, so that they can take turns in a few blocks that stay in the cache.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from sb3_td3x.engines import UnsupportedError
from sb3_td3x.engines.compiled import workspace
from sb3_td3x.engines.compiled.kernels.arithmetic import BLOCK, Function, Indexing, Reduction
from sb3_td3x.engines.compiled.kernels.memory import FLOAT
from sb3_td3x.engines.compiled.kernels.records import Op
from sb3_td3x.engines.compiled.kernels.vectors import LANES
from sb3_td3x.engines.compiled.program import VALUE_WORK, Instruction, Program, without_waste

MADE_UP, SPACING = 2**62, 2**40  # Made-up addresses start beyond any real one, this far apart.
MOST_INSTRUCTIONS = 20_000
LONG_ROW = 16  # A shorter row is not worth reducing on its own.


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(FLOAT * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """Float32 values in the allocation that starts at ``base``. Strides are in bytes."""

    base: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, base: int, shape: Sequence[int]) -> View:
        return cls(base, base, tuple(shape), _contiguous_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, _contiguous_strides(self.shape), strict=True)
        return all(length == 1 or stride == expected for length, stride, expected in steps)

    def broadcast(self, shape: Sequence[int]) -> View:
        kept = tuple(0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - len(kept)) + kept)

    def permute(self, axes: Sequence[int]) -> View:
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))


def _loops(out: View, source: View) -> list[tuple[int, int, int]]:
    """The fewest nested loops that copy ``source``, outermost first. Each is a length and the two strides."""
    loops: list[tuple[int, int, int]] = []
    for length, step, source_step in sorted(
        zip(out.shape, out.strides, source.strides, strict=True), key=lambda x: -x[1]
    ):
        if length > 1:
            if loops and loops[-1][1:] == (length * step, length * source_step):
                length *= loops.pop()[0]
            loops.append((length, step, source_step))
    if loops and loops[-1][0] < LANES:
        loops.sort()
    return [(1, 0, 0)] * (3 - len(loops)) + loops


class Tape:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.held: list[object] = []  # Whatever keeps the real addresses valid.
        self._sizes: dict[int, int] = {}  # Of the temporaries, by their made-up addresses.
        self._numbers: dict[str, int] = {}

    def add(self, instruction: Instruction) -> None:
        if len(self.instructions) == MOST_INSTRUCTIONS:
            raise UnsupportedError(f"it takes over {MOST_INSTRUCTIONS:,} instructions")
        self.instructions.append(instruction)

    def temporary(self, shape: Sequence[int]) -> View:
        base = MADE_UP + len(self._sizes) * SPACING
        self._sizes[base] = math.prod(shape)
        return View.whole(base, shape)

    def hold(self, values: np.ndarray) -> tuple[np.ndarray, View]:
        """A float32 copy of some values, which lasts as long as the tape."""
        self.held.append(array := workspace.zeros(values.shape))
        array[...] = values
        return array, View.whole(array.ctypes.data, values.shape)

    def _fills(self, out: View) -> bool:
        return self._sizes.get(out.base) == out.size

    def copy(self, out: View, source: View) -> None:
        if not out.size:
            return
        if out.base == source.base:  # They may overlap.
            source = self.copied(source)
        *outer, first, second, third = _loops(out, source.broadcast(out.shape))
        lengths, steps, source_steps = zip(first, second, third, strict=True)
        work, fills = math.prod(lengths) * VALUE_WORK if lengths[1] > 1 else 0, not outer and self._fills(out)
        for place in product(*(range(loop[0]) for loop in outer)):
            to, start = (sum(i * loop[side] for i, loop in zip(place, outer, strict=True)) for side in (1, 2))
            arguments = (*lengths, out.address + to, *steps, source.address + start, *source_steps)
            self.add(Instruction(Op.COPY, arguments, work, (source.base,), (out.base,), fills))

    def copied(self, source: View) -> View:
        self.copy(out := self.temporary(source.shape), source)
        return out

    def contiguous(self, source: View) -> View:
        return source if source.is_contiguous() else self.copied(source)

    def _operand(self, operand: View | float, shape: Sequence[int]) -> tuple[int, int, int]:
        """Its allocation, and its address and step for the kernel."""
        if not isinstance(operand, View):
            if repr(operand) not in self._numbers:
                with np.errstate(over="ignore"):
                    self._numbers[repr(operand)] = self.hold(np.full(BLOCK, operand, np.float32))[1].base
            return 0, self._numbers[repr(operand)], 0
        operand = operand.broadcast(shape)
        if operand.size > 1 and not any(operand.strides):
            block = self.copied(operand._replace(shape=(min(BLOCK, operand.size),), strides=(0,)))
            return block.base, block.address, 0
        operand = self.contiguous(operand)
        return operand.base, operand.address, FLOAT

    def map(self, function: Function, out: View, *operands: View | float) -> None:
        """``out = function(*operands)``, where ``out`` is a whole temporary."""
        places = [self._operand(operand, out.shape) for operand in operands]
        places += places[:1] * (3 - len(places))
        arguments = (function, out.size, out.address, *(number for place in places for number in place[1:]))
        reads = tuple(place[0] for place in places)
        self.add(Instruction(Op.MAP, arguments, out.size * VALUE_WORK // 4, reads, (out.base,), True))

    def reduce(self, reduction: Reduction, out: View, source: View, axes: Sequence[int]) -> None:
        kept = [axis for axis in range(len(source.shape)) if axis not in axes]
        count = source.size // out.size
        along_rows = count >= LONG_ROW and (out.size == 1 or not source.permute([*axes, *kept]).is_contiguous())
        source = self.contiguous(source.permute([*kept, *axes] if along_rows else [*axes, *kept]))
        shape = (out.size, count) if along_rows else (count, out.size)
        arguments = (reduction, *shape, along_rows, out.address, source.address)
        self.add(Instruction(Op.REDUCE, arguments, 0, (source.base,), (out.base,), True))

    def index(self, indexing: Indexing, table: View, listed: View, indices: View) -> None:
        """Along the last axis. The view that is written to is a whole temporary."""
        table, listed, indices = map(self.contiguous, (table, listed, indices))
        sizes = (math.prod(indices.shape[:-1]), indices.shape[-1], table.shape[-1])
        arguments = (indexing, *sizes, table.address, listed.address, indices.address)
        written = listed if indexing == Indexing.GATHER else table
        self.add(Instruction(Op.INDEX, arguments, 0, (table.base, listed.base, indices.base), (written.base,)))

    def link(self, wanted: Iterable[int]) -> list[Program | Callable[[], None]]:
        """The programs, with any calls between them, that change the networks and fill the ``wanted`` allocations."""
        instructions = without_waste(self.instructions, wanted)
        uses = [{base for base in (*one.reads, *one.writes) if base >= MADE_UP} for one in instructions]
        last_uses = {base: place for place, bases in enumerate(uses) for base in bases}
        free: dict[int, list[int]] = defaultdict(list)
        real: dict[int, int] = {}
        for place, bases in enumerate(uses):
            for base in sorted(bases - real.keys()):
                blocks = free[self._sizes[base]]
                real[base] = blocks.pop() if blocks else self.hold(np.zeros(self._sizes[base], np.float32))[1].base
            for base in sorted(bases):
                if last_uses[base] == place:
                    free[self._sizes[base]].append(real[base])

        def resolved(number: int) -> int:
            return real[number - number % SPACING] + number % SPACING if number >= MADE_UP else number

        stages: list[Program | Callable[[], None]] = []
        for call, run in groupby(instructions, lambda one: one.call):
            stages.append(call or Program(one._replace(arguments=tuple(map(resolved, one.arguments))) for one in run))
        return stages
