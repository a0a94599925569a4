"""Spreads a study's unfinished runs over a Dask cluster, and stores each result as it comes back."""

import json
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, as_completed, get_worker
from tqdm import tqdm

from sb3_td3x.experiments.study import imports, plan, process, report, trial
from sb3_td3x.experiments.study.errors import RunError, StudyError
from sb3_td3x.experiments.study.plan import Run
from sb3_td3x.experiments.study.trial import Point
from sb3_td3x.persistence.files import replacing

SAVE_SECONDS = 60.0
REPORT_SHARE = 0.1  # Of the time. A report covers all the runs so far, so a large study cannot have one for each.
# By default Dask samples each worker every few milliseconds for its dashboard, on the cores that are training.
UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


def _work(job: process.Job, topic: str) -> list[Point] | RunError:
    try:
        return process.execute(job, lambda step: get_worker().log_event(topic, [str(job.run), step]))
    except RunError as error:
        return error  # If it were raised, Dask would log it with the whole job.


def _remove_checkpoint(run: Run, folder: Path) -> None:
    trial.checkpoint_path(run, folder).unlink(missing_ok=True)


def _connect(stack: ExitStack, scheduler: str | None, workers: int) -> Client:
    if scheduler is not None:
        try:
            return stack.enter_context(Client(scheduler))
        except (OSError, ValueError) as error:
            raise StudyError(f"--scheduler: {error}") from error
    stack.enter_context(dask.config.set(UNWATCHED))
    options: dict[str, Any] = {"threads_per_worker": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    return stack.enter_context(Client(stack.enter_context(LocalCluster(n_workers=workers, **options))))


def _advance(bar: tqdm, reached: dict[str, int], event: tuple[float, list[Any]]) -> None:
    name, step = event[1]
    if name not in reached:
        bar.initial += step  # Steps from a checkpoint would inflate the rate, and shorten the time left.
    reached[name] = step
    bar.update(sum(reached.values()) - bar.n)


def _outcomes(
    client: Client, runs: list[Run], folder: Path, code: imports.OwnCode
) -> Iterator[tuple[Run, list[Point] | RunError]]:
    """Each run with its points, or with what stopped it. The checkpoint goes once the caller has taken the points."""
    topic = uuid.uuid4().hex
    with tqdm(total=sum(run.steps for run in runs), unit="step", unit_scale=True, smoothing=0) as bar:
        client.subscribe_topic(topic, partial(_advance, bar, {}))
        futures = {
            client.submit(_work, process.Job(run, folder, SAVE_SECONDS, code), topic, priority=-place, pure=False): run
            for place, run in enumerate(runs)
        }
        for future in as_completed(futures):
            run = futures.pop(future)
            try:
                outcome = future.result()
            except Exception as error:  # Whatever it was, the other runs go on.
                outcome = RunError(repr(error))
            yield run, outcome
            if not isinstance(outcome, RunError):
                client.run(_remove_checkpoint, run, folder, on_error="ignore")
            future.release()  # Or Dask would run it again if its worker died.


def _read_store(path: Path, runs: list[Run]) -> dict[str, Any]:
    store = json.loads(path.read_text()) if path.exists() else {}
    if changed := [str(run) for run in runs if str(run) in store and store[str(run)]["digest"] != run.digest()]:
        raise StudyError(
            f"{path} holds results of other settings for: {'; '.join(changed)}. "
            "Rename the variant, choose another --output, or delete that file."
        )
    return store


def run(file: Path, output: Path | None, scheduler: str | None, workers: int, checkpoints: Path) -> None:
    stem, failures, report_due = (output or file.parent) / file.stem, 0, time.monotonic()
    store_path = Path(f"{stem}_runs.json")
    try:
        study, runs = plan.read(file)
        code = imports.OwnCode.imported_from(imports.folders_of(file))
        store = _read_store(store_path, runs)
        waiting = [run for run in runs if str(run) not in store]
        places = {seed: place for place, seed in enumerate(dict.fromkeys(run.seed for run in runs))}
        waiting.sort(key=lambda run: places[run.seed])  # So every variant and task soon has a result.
        print(f"{len(runs) - len(waiting)} of {len(runs)} runs are finished already.")
        with ExitStack() as stack:
            client = _connect(stack, scheduler, min(workers, len(waiting))) if waiting else None
            for run, outcome in _outcomes(client, waiting, checkpoints, code) if client else ():
                if isinstance(outcome, RunError):
                    failures += 1
                    tqdm.write(f"Failed: {run}: {outcome}")
                    continue
                store[str(run)] = {"digest": run.digest(), "points": outcome}
                with replacing(store_path, ".json") as draft:
                    draft.write(json.dumps(store).encode())
                if (start := time.monotonic()) >= report_due:
                    report.write(study, runs, store, stem)
                    report_due = start + (time.monotonic() - start) / REPORT_SHARE
    except StudyError as error:
        raise SystemExit(f"{file}: {error}") from None
    print(report.write(study, runs, store, stem))
    if failures:
        raise SystemExit(f"{failures} of {len(runs)} runs failed. The same command tries them again.")
