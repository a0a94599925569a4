"""The kernels' entry point, and the helper threads that share its work.

The caller posts a pass on a board, does the first share, and then takes any share that no helper has begun. So it never
waits for a helper that is asleep or off its core. Whoever waits yields the core, which lets runs share a busy machine.
Numba's own thread pools spin instead, change torch's thread count, or abort when two threads use them.
"""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from sb3_td3x.engines.compiled.kernels.cache import compile_entry
from sb3_td3x.engines.compiled.kernels.memory import pasted, read_flag, swap_flag, words, yield_processor
from sb3_td3x.engines.compiled.kernels.passes import count_step, normalize_inputs, run_share
from sb3_td3x.engines.compiled.kernels.records import Pass, task_at

MOST_THREADS = 8
SLOT = 128  # The board's bytes for each share. Slot 0 holds the posted pass; the others hold a flag.
DONE, OPEN, TAKEN = range(3)
SERVE = -1  # In place of a pass: be the helper for one slot.
PATIENCE = 4000  # How often an idle helper yields before it goes to sleep: a millisecond or two.


@pasted
def _take(board: int, share: int) -> bool:
    """Do a share of the posted pass, unless someone else has taken it."""
    flag = board + share * SLOT
    if read_flag(flag) != OPEN or not swap_flag(flag, OPEN, TAKEN):
        return False
    posted = words(board)
    run_share(np.int64(posted[0]), task_at(np.int64(posted[1])), share, np.int64(posted[2]))
    swap_flag(flag, TAKEN, DONE)
    return True


def _enter(kind: int, task: int, shares: int, board: int) -> bool:
    """Run a pass to its end, and say whether a helper was missing. With SERVE, ``shares`` is the slot to serve."""
    if kind == SERVE:
        idle = 0
        while idle < PATIENCE:
            yield_processor()
            idle = 0 if _take(board, shares) else idle + 1
        return False
    if kind == Pass.NORMALIZE:
        normalize_inputs(task_at(task))
        return False
    if kind == Pass.STEP:
        count_step(task_at(task))
    if shares > 1:
        posted = words(board)
        posted[0], posted[1], posted[2] = kind, task, shares
    for share in range(1, shares):
        swap_flag(board + share * SLOT, DONE, OPEN)
    run_share(kind, task_at(task), np.int64(0), shares)
    missing = False
    for share in range(1, shares):
        missing |= _take(board, share)
    for share in range(1, shares):
        while read_flag(board + share * SLOT) != DONE:
            yield_processor()
    return missing


enter = compile_entry(_enter, "boolean(int64, int64, int64, int64)")


class Team:
    """The process's helper threads. They serve one caller at a time; any other works alone."""

    def __init__(self) -> None:
        self.board = np.zeros(MOST_THREADS * SLOT, np.uint8)
        self.address = self.board.ctypes.data
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(MOST_THREADS - 1, "td3x-helper")
        self.helpers: dict[int, Future[bool]] = {}

    def run(self, kind: int, task: int, threads: int) -> None:
        """Run a pass over the task at the given address."""
        if threads == 1 or self.lock.locked():
            enter(kind, task, 1, 0)
            return
        with self.lock:
            if enter(kind, task, threads, self.address):
                self._wake(threads)

    def _wake(self, threads: int) -> None:
        with suppress(RuntimeError):  # The pool refuses work once shutdown begins, though threads may still train.
            for slot in range(1, threads):
                if slot not in self.helpers or self.helpers[slot].done():
                    self.helpers[slot] = self.pool.submit(enter, SERVE, 0, slot, self.address)


team = Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: Team.__init__(team))  # A child process inherits no threads.
