"""The kernels' entry point, and the helper threads that share its work.

The caller posts an instruction on a board, does the first share, and then takes any share that no helper has begun. So
it never waits for a helper that is asleep or off its core. Whoever waits yields the core, so runs share a busy machine.
Numba's own thread pools spin instead, change torch's thread count, or abort when two threads use them.
"""

import ctypes
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

from sb3_td3x.engines.compiled.kernels.cache import compile_entry
from sb3_td3x.engines.compiled.kernels.interpreter import INSTRUCTION_BYTES, run_share
from sb3_td3x.engines.compiled.kernels.memory import ask, pasted, read_flag, swap_flag, unpack, words, yield_processor
from sb3_td3x.engines.compiled.kernels.records import instruction_at

MOST_THREADS = 8
SLOT = 128  # The board's bytes for each share. Slot 0 holds the posted instruction; the others hold a flag.
DONE, OPEN, TAKEN = range(3)
RUNNING, SUCCEEDED, FAILED = range(3)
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


def _enter(address: int) -> bool:
    """Do a ``Job``, and say whether all its instructions succeeded. Slot 0 leads, and the others help."""
    _, program, length, threads, board, slot, slot_function = unpack(address, 7)
    if slot_function:
        slot = ask(slot_function)
    if slot:
        idle = 0
        while slot < MOST_THREADS and idle < PATIENCE and read_flag(address) == RUNNING:
            if _take(board, slot):
                idle = 0
            else:
                idle += 1
                yield_processor()
        return True
    end, succeeded = program + length * INSTRUCTION_BYTES, True
    while succeeded and program < end:
        instruction = instruction_at(program)
        shares = min(instruction.threads, threads)
        if shares > 1:
            _share_out(program, shares, board)
        else:
            succeeded = run_share(program, np.int64(0), shares)
        program += instruction.fellows * INSTRUCTION_BYTES
    swap_flag(address, RUNNING, SUCCEEDED if succeeded else FAILED)
    return succeeded


enter, _enter_address = compile_entry(_enter, "boolean(int64)")


class Job:
    """The entry point's arguments, in memory, since OpenMP passes only one. ``slot_function`` overrides ``slot``."""

    def __init__(self, program: int = 0, length: int = 0, board: int = 0, slot: int = 0) -> None:
        self.fields = np.zeros(7, np.int64)
        self.address, self.program, self.length = self.fields.ctypes.data, program, length
        self.write(self, 1, board, slot)

    def write(self, like: Job, threads: int, board: int, slot: int = 0, slot_function: int = 0) -> None:
        self.fields[:] = (RUNNING, like.program, like.length, threads, board, slot, slot_function)


class _OpenMP:
    """Torch's own threads. They spin for milliseconds after each of its operations, and leave our helpers no core."""

    def __init__(self) -> None:
        library = ctypes.CDLL(torch._C.__file__)  # Looking a name up there also searches the libraries that it uses.
        self.parallel = library.GOMP_parallel
        self.parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        self.thread_number = ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value or 0


class Team:
    """The process's helper threads. They serve one caller at a time; any other works alone."""

    def __init__(self, is_forked: bool = False) -> None:
        self._board = np.zeros(MOST_THREADS * SLOT, np.uint8)
        self._address = self._board.ctypes.data
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(MOST_THREADS - 1, "td3x-helper")
        self._jobs = [Job(board=self._address, slot=slot) for slot in range(MOST_THREADS)]
        self._helpers: dict[int, Future[bool]] = {}
        self._open_mp = None
        with suppress(AttributeError, OSError):  # Not every build of torch has it, and it does not survive a fork.
            self._open_mp = None if is_forked else _OpenMP()

    def run(self, job: Job, threads: int, beside_torch: bool) -> bool:
        """Say whether all the job's instructions succeeded. ``beside_torch`` takes torch's threads as the helpers."""
        if threads == 1:
            return enter(job.address)
        held: list[bool] = []
        try:
            held += map(self._lock.acquire, (False,))  # No signal is handled between the two.
            return self._run_together(job, threads, beside_torch) if held[0] else enter(job.address)
        finally:
            if held and held[0]:
                self._lock.release()

    def _run_together(self, job: Job, threads: int, beside_torch: bool) -> bool:
        shared = self._jobs[0]
        if beside_torch and self._open_mp is not None:
            shared.write(job, threads, self._address, slot_function=self._open_mp.thread_number)
            self._open_mp.parallel(_enter_address, shared.address, torch.get_num_threads(), 0)
            return shared.fields[0] == SUCCEEDED
        shared.write(job, threads, self._address)
        self._wake(threads)
        return enter(shared.address)

    def _wake(self, threads: int) -> None:
        for slot in range(1, threads):
            if slot not in self._helpers or self._helpers[slot].done():
                with suppress(RuntimeError):  # The pool refuses work once shutdown begins, though threads may train on.
                    self._helpers[slot] = self._pool.submit(enter, self._jobs[slot].address)


team = Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: Team.__init__(team, is_forked=True)
    )  # A child process inherits no threads.
