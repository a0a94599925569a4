"""Runs the benchmark's sections, and keeps each one's results as soon as it ends."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import psutil

from sb3_td3x.experiments.bench import report, sections
from sb3_td3x.experiments.bench.arena import Arena
from sb3_td3x.extras import MissingExtraError
from sb3_td3x.persistence.files import replacing

WITH_SBX = ("early", "late", "tiny", "dense", "predict")
SECTIONS = (
    "default",
    *WITH_SBX,
    "uses",
    "options",
    "strong",
    "autograd",
    "replay",
    "offline",
    "busy",
    "processes",
    "peak",
)
NEEDS = {"mujoco": SECTIONS, "sbx": WITH_SBX, "onnxruntime": ("offline",)}


def _check_machine(names: list[str]) -> None:
    for module, users in NEEDS.items():
        if (
            set(names) & set(users) and importlib.util.find_spec(module) is None
        ):  # Not imported, which would start JAX's threads here.
            raise MissingExtraError(module, "bench")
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
            results["sections"] = {key: results["sections"][key] for key in SECTIONS if key in results["sections"]}
            if not only:
                with replacing(store, ".json") as file:
                    file.write(json.dumps(results).encode())
        print(report.table(results["sections"][name]), flush=True)
    if not only:
        report.publish(results, page)
        print(f"Wrote {page}")
