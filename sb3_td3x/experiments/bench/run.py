"""Runs the benchmark's sections, and keeps each one's results as soon as it ends."""

import importlib.util
import time
from pathlib import Path

import psutil

from sb3_td3x.experiments.bench.arena import Arena
from sb3_td3x.experiments.bench.results import Section, describe_machine
from sb3_td3x.experiments.bench.sections import SECTIONS
from sb3_td3x.extras import MissingExtraError

NEEDS = {"mujoco": list(SECTIONS), "sbx": ["mlps", "tiny"], "onnxruntime": ["interfaces"]}


def _check_machine(names: list[str]) -> None:
    for module, users in NEEDS.items():  # They are not imported, which would start JAX's threads here.
        if set(names) & set(users) and importlib.util.find_spec(module) is None:
            raise MissingExtraError(module, "bench")
    if names and (not hasattr(psutil.Process, "cpu_affinity") or len(psutil.Process().cpu_affinity()) < 2):
        raise SystemExit("The benchmark needs two cores, and a system that can tie a process to them.")


def _publish(folder: Path) -> None:
    """The import is late, so that a machine without the libraries for tables and charts still keeps its results."""
    from sb3_td3x.experiments.bench.report import publish

    publish(folder)


def run(only: list[str] | None, baseline: str | None, output: Path, rounds: int) -> None:
    """:param only: the sections to measure. With an empty list, the tables are written from the stored results."""
    names = list(SECTIONS) if only is None else only
    _check_machine(names)
    if not names:
        _publish(output)
    with Arena(rounds, baseline) as arena:
        for name in names:
            section, start = Section(describe_machine(), arena.baseline and arena.baseline.name, []), time.time()
            for row in SECTIONS[name](arena):
                section.rows.append(row)
                print("; ".join(f"{key}: {value}" for key, value in section.cells(row).items()), flush=True)
            section.write(output / f"{name}.json")
            _publish(output)
            print(f"Wrote {output / name}.md, after {time.time() - start:.0f} s\n", flush=True)
