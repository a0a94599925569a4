"""Updates on a thread of their own, beside a control loop that must not wait for them.

The two threads share nothing that either must wait for. The updating one owns the networks, the optimisers and the
buffer. The control loop acts on a copy of the actor, leaves its steps to be stored, and writes the log.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from statistics import median

import torch

from sb3_td3x.acting import Acting
from sb3_td3x.errands import Errands
from sb3_td3x.policies import TD3XPolicy
from sb3_td3x.progress import Log
from sb3_td3x.replay.store import Store

SWITCH_SECONDS = 1e-4  # How soon Python takes the GIL from a busy thread. Its default is 5 ms.
IDLE_SECONDS = 1e-3  # The thread polls, since being woken would make it compete for the GIL just as an action is due.

BEFORE_ACTION, AFTER_ACTION = 1.7e-3, 3e-4  # The seconds around an action in which no Python of an update may begin.


class Beat:
    """When a paced loop acts. The kernels run without the GIL, but the Python around them would delay an action."""

    def __init__(self) -> None:
        self._times = deque[float](maxlen=6)

    def note_action(self) -> None:
        self._times.append(time.perf_counter())

    def seconds_to_wait(self) -> float:
        """0 away from the next action, and if the loop leaves no such time."""
        times = self._times.copy()
        period = median([later - earlier for earlier, later in pairwise(times)] or [0])
        if period <= BEFORE_ACTION + AFTER_ACTION:
            return 0
        phase = (time.perf_counter() - times[-1] + BEFORE_ACTION) % period
        return max(BEFORE_ACTION + AFTER_ACTION - phase, 0)


class Background:
    """For the length of one ``learn()``.

    :param update: makes one update
    :param policy: gives the model's present policy
    """

    def __init__(
        self, update: Callable[[], None], policy: Callable[[], TD3XPolicy], acting: Acting, store: Store, log: Log
    ) -> None:
        self._update, self._policy, self._acting, self._store, self._log = update, policy, acting, store, log
        self._thread = threading.Thread(target=self._work, args=[torch.get_num_threads()], name="TD3X updates")
        self._steps, self._records = Errands(), Errands()
        self._turn = threading.RLock()  # Held by whoever is using what the updating thread owns.
        self._queue = threading.RLock()  # Locks are not fair, so a pause waits for its turn in here.
        self._stopping = threading.Event()
        self._due = self._made = 0  # Each is written by one thread.
        self.beat = Beat()
        self._error: BaseException | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Updates that are still due at the end are dropped. Every step is stored."""
        with ExitStack() as stack:
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_SECONDS)
            stack.callback(self._steps.run)
            stack.enter_context(self._store.deferring(self._steps))
            stack.callback(self._records.run)
            stack.enter_context(self._log.deferring(self._records, self._thread))
            self._thread.start()
            stack.callback(self._thread.join)
            stack.callback(self._stopping.set)
            yield
        self._raise_error()

    def ask(self, updates: int) -> None:
        """Called by the control loop, where it would otherwise train."""
        self._raise_error()
        self._records.run()
        self._log.logger.record("train/updates_behind", self._due - self._made)
        self._due += updates

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Between two updates, with every step stored."""
        if threading.current_thread() is self._thread:
            yield
            return
        with self._queue, self._turn, self._store.deferring(None):
            self._steps.run()
            yield
            self._acting.publish(self._policy())

    def _work(self, n_threads: int) -> None:
        torch.set_num_threads(max(n_threads - 1, 1))  # A core is left for the control loop.
        try:
            while not self._stopping.is_set():
                time.sleep(self.beat.seconds_to_wait())
                if self._steps or self._made < self._due:
                    self._take_turn()
                else:
                    self._stopping.wait(IDLE_SECONDS)
        except BaseException as error:
            self._error = error
        finally:
            torch.set_num_threads(n_threads)  # Threads that start later take the last value that was set.

    def _take_turn(self) -> None:
        with self._queue:
            pass
        with self._turn:
            self._steps.run()
            if self._made < self._due:
                self._update()
                self._made += 1
                time.sleep(self.beat.seconds_to_wait())
            self._acting.publish(self._policy())
