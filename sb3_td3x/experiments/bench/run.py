"""Runs the benchmark's sections, and keeps each one's results as soon as it ends."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import psutil

from sb3_td3x.experiments.bench import report, sections
from sb3_td3x.experiments.bench.arena import Arena
from sb3_td3x.files import replacing

WITH_SBX = ("early", "late", "tiny", "dense", "predict")
SECTIONS = ("default", *WITH_SBX, "uses", "autograd", "replay", "busy", "processes", "peak")


def _check_machine(names: list[str]) -> None:
    for module in ("mujoco", "sbx") if set(names) & set(WITH_SBX) else ("mujoco",):
        if importlib.util.find_spec(module) is None:
            raise SystemExit(f"The benchmark needs {module}: run pip install '.[bench]' in the sb3-td3x folder.")
    if not hasattr(psutil.Process, "cpu_affinity") or len(psutil.Process().cpu_affinity()) < 2:
        raise SystemExit("The benchmark needs two cores, and a system that can tie a process to them.")


def run(only: list[str] | None, page: Path, resume: bool, rounds: int) -> None:
    names, store = only or list(SECTIONS), page.parent / "results" / "bench.json"
    _check_machine(names)
    results: dict[str, Any] = (
        json.loads(store.read_text()) if resume and store.exists() else {"machine": report.machine(), "sections": {}}
    )
    for name in names:
        if name not in results["sections"]:
            section = getattr(sections, name)
            with Arena(rounds) as arena:
                results["sections"][name] = {"title": section.__doc__, "rows": list(section(arena))}
            if not only:
                with replacing(store, ".json") as file:
                    file.write(json.dumps(results).encode())
        print(report.table(results["sections"][name]), flush=True)
    if not only:
        report.publish(results, page)
        print(f"Wrote {page}")
