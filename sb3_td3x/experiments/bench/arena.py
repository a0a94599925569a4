"""Holds a process for each library and number of cores, and times them in turn."""

import json
import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

import psutil

from sb3_td3x.experiments.bench import baseline
from sb3_td3x.experiments.bench.results import EARLIER
from sb3_td3x.experiments.bench.workers.timing import seconds

SETTLE = 0.05  # Seconds in which the last contestant's threads stop spinning.
BENCH = Path(__file__).parent


class Process(ExitStack):
    """A Python that is tied to some cores, and is ended on leaving."""

    def __init__(self, library: str, cores: int, arguments: Sequence[str], folder: Path, env: dict[str, str]) -> None:
        super().__init__()
        self.library, self.cores = library, cores
        self._log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command, env = [sys.executable, "-P", *arguments], os.environ | env | {"OMP_NUM_THREADS": str(cores)}
        self._child = psutil.Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._log, text=True, cwd=folder, env=env)
        self.enter_context(self._child)
        self.callback(lambda: self._child.poll() is None and self._child.kill())
        self._child.cpu_affinity(psutil.Process().cpu_affinity()[:cores])

    def _failure(self) -> RuntimeError:
        self._log.seek(0)
        return RuntimeError(f"{self.library}'s process has failed:\n{self._log.read()[-3000:]}")

    def wait(self) -> None:
        self._child.communicate()
        if self._child.returncode:
            raise self._failure()

    def start(self, *call: Any) -> None:
        """Call a method of the worker that this process serves."""
        print(json.dumps(call), file=self._child.stdin, flush=True)

    def finish(self) -> Any:
        if reply := self._child.stdout.readline():
            return json.loads(reply)
        raise self._failure()

    def ask(self, *call: Any) -> Any:
        self.start(*call)
        return self.finish()


class Arena(ExitStack):
    def __init__(self, rounds: int, earlier: str | None = None) -> None:
        """:param earlier: a checkout or a git ref"""
        super().__init__()
        self.rounds = rounds
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.baseline = None if earlier is None else baseline.find(earlier, self.folder)
        self._contestants: dict[tuple[str, int], Process] = {}

    def with_earlier(self, *libraries: str) -> tuple[str, ...]:
        return (*libraries, EARLIER) if self.baseline else libraries

    def _process(self, library: str, cores: int, arguments: Sequence[str], **env: str) -> Process:
        package = self.baseline.folder if self.baseline and library == EARLIER else BENCH.parents[2]
        inherited = [Path(path).resolve() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        env["PYTHONPATH"] = os.pathsep.join(map(str, [package, *inherited, BENCH]))
        if library == "RLtools":  # It links to libpython, where the loader may not look.
            folders = (os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR"))
            env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return Process(library, cores, arguments, self.folder, env)

    def newcomer(self, library: str, cores: int) -> Process:
        """A worker that has done nothing yet, for the caller to end."""
        return self._process(library, cores, ["-m", "workers", "TD3X" if library == EARLIER else library])

    def contestant(self, library: str, cores: int) -> Process:
        if (library, cores) not in self._contestants:
            self._contestants[library, cores] = self.enter_context(self.newcomer(library, cores))
        return self._contestants[library, cores]

    def time_command(self, library: str, *arguments: str, **env: str) -> float:
        """The seconds that a whole Python process takes, on two cores."""
        with self._process(library, 2, arguments, **env) as process:
            return seconds(process.wait)

    def interleave[K](self, keys: Iterable[K], measure: Callable[[K], float], most: int = 0) -> dict[K, list[float]]:
        """Measure each in turn, round after round, so that a noisy spell falls on all alike.

        :param most: a limit on the rounds, for what takes long
        """
        samples: dict[K, list[float]] = {key: [] for key in keys}
        for _ in range(min(self.rounds, most or self.rounds)):
            for key, values in samples.items():
                time.sleep(SETTLE)
                values.append(measure(key))
        return samples

    def race(self, contestants: list[Process], *call: Any) -> dict[Process, list[float]]:
        """Interleave one call, after an untimed one in which the libraries compile what they need."""
        ask_all(contestants, *call)
        return self.interleave(contestants, lambda contestant: contestant.ask(*call))


def ask_all(contestants: list[Process], *call: Any) -> list[Any]:
    """Make the call in all processes at once."""
    for contestant in contestants:
        contestant.start(*call)
    return [contestant.finish() for contestant in contestants]
