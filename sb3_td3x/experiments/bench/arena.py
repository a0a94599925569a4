"""Holds a process for each library and number of cores, and times them in turn."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

Key = TypeVar("Key", bound=Hashable)
SETTLE = 0.05  # Seconds in which the last contestant's threads stop spinning.


class Contestant:
    def __init__(self, library: str, cores: int, stack: ExitStack) -> None:
        self.library, self.cores = library, cores
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), library, str(cores)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process: Any = stack.enter_context(subprocess.Popen(command, text=True, bufsize=1, **pipes))

    def start(self, *call: Any) -> None:
        print(json.dumps(call), file=self.process.stdin)

    def finish(self) -> Any:
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        self.log.seek(0)
        raise RuntimeError(f"{self.library}'s process has failed:\n{self.log.read()[-3000:]}")

    def ask(self, *call: Any) -> Any:
        self.start(*call)
        return self.finish()


class Arena(ExitStack):
    def __init__(self, rounds: int) -> None:
        super().__init__()
        self.rounds = rounds
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        self._contestants: dict[tuple[str, int, int], Contestant] = {}

    def contestant(self, library: str, cores: int, copy: int = 0) -> Contestant:
        if (library, cores, copy) not in self._contestants:
            self._contestants[library, cores, copy] = Contestant(library, cores, self)
        return self._contestants[library, cores, copy]

    def interleave(
        self, keys: Iterable[Key], measure: Callable[[Key], float], rounds: int = 0
    ) -> dict[Key, list[float]]:
        """Measure each in turn, round after round, so that a noisy spell falls on all alike."""
        samples: dict[Key, list[float]] = {key: [] for key in keys}
        for _ in range(rounds or self.rounds):
            for key, values in samples.items():
                time.sleep(SETTLE)
                values.append(measure(key))
        return samples

    def race(self, contestants: list[Contestant], *call: Any) -> dict[Contestant, list[float]]:
        """Interleave one call, after an untimed one in which the libraries compile what they need."""
        ask_all(contestants, *call)
        return self.interleave(contestants, lambda contestant: contestant.ask(*call))


def ask_all(contestants: list[Contestant], *call: Any) -> list[Any]:
    """Make the call in all processes at once."""
    for contestant in contestants:
        contestant.start(*call)
    return [contestant.finish() for contestant in contestants]
