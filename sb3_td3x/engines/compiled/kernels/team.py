"""The kernels' entry point, and the helper threads that share its work.

The caller posts an instruction on a board, does the first share, and then takes any share that no helper has begun. So it never
waits for a helper that is asleep or off its core. Whoever waits yields the core, which lets runs share a busy machine.
Numba's own thread pools spin instead, change torch's thread count, or abort when two threads use them.
"""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from sb3_td3x.engines.compiled.kernels.cache import compile_entry
from sb3_td3x.engines.compiled.kernels.interpreter import INSTRUCTION_BYTES, run_share
from sb3_td3x.engines.compiled.kernels.memory import pasted, read_flag, swap_flag, unpack, words, yield_processor
from sb3_td3x.engines.compiled.kernels.records import instruction_at

MOST_THREADS = 8
SLOT = 128  # The board's bytes for each share. Slot 0 holds the posted instruction; the others hold a flag.
DONE, OPEN, TAKEN = range(3)
SERVE = -1  # In place of a program: be the helper for one slot.
PATIENCE = 4000  # How often an idle helper yields before it goes to sleep: a millisecond or two.


@pasted
def _take(board: int, share: int) -> bool:
    """Do a share of the posted instruction, unless someone else has taken it."""
    flag = board + share * SLOT
    if read_flag(flag) != OPEN or not swap_flag(flag, OPEN, TAKEN):
        return False
    instruction, shares = unpack(board, 2)
    run_share(instruction, share, shares)
    swap_flag(flag, TAKEN, DONE)
    return True


@pasted
def _share_out(instruction: int, shares: int, board: int) -> None:
    words(board)[0], words(board)[1] = instruction, shares
    for share in range(1, shares):
        swap_flag(board + share * SLOT, DONE, OPEN)
    run_share(instruction, np.int64(0), shares)
    for share in range(1, shares):
        _take(board, share)
    for share in range(1, shares):
        while read_flag(board + share * SLOT) != DONE:
            yield_processor()


def _enter(program: int, length: int, threads: int, board: int) -> bool:
    """Run some instructions, and say whether all succeeded. With SERVE, ``threads`` is the slot to serve."""
    if program == SERVE:
        idle = 0
        while idle < PATIENCE:
            yield_processor()
            idle = 0 if _take(board, threads) else idle + 1
        return True
    end = program + length * INSTRUCTION_BYTES
    while program < end:
        instruction = instruction_at(program)
        shares = min(instruction.threads, threads)
        if shares > 1:
            _share_out(program, shares, board)
        elif not run_share(program, np.int64(0), shares):
            return False
        program += instruction.fellows * INSTRUCTION_BYTES
    return True


enter = compile_entry(_enter, "boolean(int64, int64, int64, int64)")


class Team:
    """The process's helper threads. They serve one caller at a time; any other works alone."""

    def __init__(self) -> None:
        self.board = np.zeros(MOST_THREADS * SLOT, np.uint8)
        self.address = self.board.ctypes.data
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(MOST_THREADS - 1, "td3x-helper")
        self.helpers: dict[int, Future[bool]] = {}

    def run(self, program: int, length: int, threads: int) -> bool:
        """Run the instructions at the given address, and say whether all succeeded."""
        if threads == 1 or self.lock.locked():
            return enter(program, length, 1, 0)
        with self.lock:
            self._wake(threads)
            return enter(program, length, threads, self.address)

    def _wake(self, threads: int) -> None:
        with suppress(RuntimeError):  # The pool refuses work once shutdown begins, though threads may still train.
            for slot in range(1, threads):
                if slot not in self.helpers or self.helpers[slot].done():
                    self.helpers[slot] = self.pool.submit(enter, SERVE, 0, slot, self.address)


team = Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: Team.__init__(team))  # A child process inherits no threads.
