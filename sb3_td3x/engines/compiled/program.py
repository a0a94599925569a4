"""Programs for the kernels: lists of instructions that hold raw addresses."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from sb3_td3x.engines.compiled.kernels.records import ARGUMENTS, Op
from sb3_td3x.engines.compiled.kernels.team import MOST_THREADS, Job, team

# Below this many multiplications for each thread, moving the data between cores costs more than another core saves.
LEAST_WORK = 600_000
VALUE_WORK = 32  # Reading and writing a value takes as long as this many multiplications in a product.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_PADDING = (0,) * ARGUMENTS


class Instruction(NamedTuple):
    """One call of a kernel. ``reads`` and ``writes`` name allocations by their addresses, for ``without_waste``."""

    op: Op
    arguments: tuple[int, ...]
    work: int = 0  # In multiplications. 0 if threads cannot share it.
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()  # Empty if it changes the networks themselves.
    overwrites: bool = False  # Whether nothing remains of what ``writes`` held.
    group: int = 0  # Neighbours with the same number here, other than 0, may run side by side.
    call: Callable[[], None] | None = None  # With Op.CALL.


def without_waste(instructions: Sequence[Instruction], wanted: Iterable[int]) -> list[Instruction]:
    """Only the instructions that change the networks, or lead to those or to the ``wanted`` allocations."""
    live, kept = set(wanted), []
    for instruction in reversed(instructions):
        if not instruction.writes or not live.isdisjoint(instruction.writes):
            kept.append(instruction)
            if instruction.overwrites:
                live.difference_update(instruction.writes)
            live.update(instruction.reads)
    return kept[::-1]


class Program:
    """Instructions, laid out for the kernels. Whoever runs it must hold all the memory that they name."""

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        rows, self.threads = [], 1
        for _, group in groupby(instructions, lambda instruction: instruction.group or object()):
            fellows = list(group)
            threads = max(min(sum(one.work for one in fellows) // LEAST_WORK, MOST_THREADS, CORES), 1)
            rows += [
                (one.op, len(fellows), threads, *one.arguments, *_PADDING[len(one.arguments) :]) for one in fellows
            ]
            self.threads = max(self.threads, threads)
        self.table = np.array(rows, np.int64)
        self._job = Job(self.table.ctypes.data, len(rows))

    def run(self, beside_torch: bool = False) -> None:
        """:param beside_torch: whether torch's own threads are at work between one program and the next"""
        threads = 1 if self.threads == 1 else min(self.threads, torch.get_num_threads())
        if not team.run(self._job, threads, beside_torch):
            raise IndexError("An index is out of range in a gather or a scatter.")
