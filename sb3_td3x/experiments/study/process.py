"""Gives each run a process of its own, so that a crash takes neither the worker nor its other runs with it.

Dask's workers are daemons, which ``multiprocessing`` allows no children. The job goes in as a pickle on stdin, and
lines of JSON come back on stdout.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sb3_td3x.experiments.study import trial
from sb3_td3x.experiments.study.errors import RunError
from sb3_td3x.experiments.study.imports import OwnCode
from sb3_td3x.experiments.study.plan import Run


class Job(NamedTuple):
    run: Run
    checkpoints: Path
    save_seconds: float
    code: OwnCode


def _environment() -> dict[str, str]:
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    variables["PJRT_NPROC"] = "1"  # The threads of JAX, which another algorithm may use.
    # Dask has malloc hand large blocks straight back, so each large temporary array would fault its pages in anew.
    variables.pop("MALLOC_TRIM_THRESHOLD_", None)
    return variables


def execute(job: Job, report: Callable[[int], None]) -> list[trial.Point]:
    """As ``trial.execute``, but every failure is a ``RunError``."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as process; process.serve({os.getpid()})"]
    child: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_environment())
    with child:
        with child.stdin:
            pickle.dump(job, child.stdin)
        for line in child.stdout:
            match json.loads(line):
                case {"step": step}:
                    report(step)
                case {"points": points}:
                    return points
                case {"error": text}:
                    raise RunError(text)
    if child.returncode < 0:
        raise RunError(f"its process was ended by signal {-child.returncode} ({signal.strsignal(-child.returncode)})")
    raise RunError(f"its process exited with status {child.returncode}")


def _end_with(worker: int) -> None:
    """Once the worker is gone, Dask gives the run to another. On Windows the next report ends this one."""
    while os.getppid() == worker:
        time.sleep(1)
    os._exit(1)


def serve(worker: int) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What an env prints must not mix with the replies.
    if sys.platform != "win32":  # A forked helper that outlived a crash would keep the worker waiting for replies.
        os.register_at_fork(after_in_child=replies.close)
        threading.Thread(target=_end_with, args=(worker,), daemon=True).start()

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        job = pickle.load(sys.stdin.buffer)
        with job.code.importable():
            reply(points=trial.execute(job.run, job.checkpoints, job.save_seconds, lambda step: reply(step=step)))
    except Exception as error:
        traceback.print_exc()
        reply(error=repr(error))
    except KeyboardInterrupt:
        sys.exit(130)
