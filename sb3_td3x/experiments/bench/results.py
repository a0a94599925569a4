"""What a section of the benchmark has measured, and its file."""

import importlib.metadata
import json
import platform
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Self

import torch

from sb3_td3x.persistence.files import replacing

PACKAGES = ("stable-baselines3", "sbx-rl", "jax", "rltools", "torch", "numba", "numpy", "mujoco")
SCALES = {"s": 1, "ms": 1e3, "us": 1e6, "MB": 1e-6}
EARLIER = "Earlier"  # The library that is TD3X at the baseline's commit.


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})" if values[1:] else f"{values[0]:.2f}"


@dataclass
class Row:
    name: str
    unit: str  # In which to show it. The samples are seconds, bytes or ratios.
    samples: dict[str, list[float]]  # By library, a value for each round.
    engine: str = ""  # TD3X's, with the reason.

    def speedups(self, peer: str) -> list[float]:
        """The peer's figure over ours, round by round."""
        return [theirs / ours for ours, theirs in zip(self.samples["TD3X"], self.samples[peer], strict=True)]


@dataclass
class Section:
    machine: str
    baseline: str | None  # The name of the earlier commit.
    rows: list[Row]

    def shown(self, library: str) -> str:
        return f"TD3X at {self.baseline}" if library == EARLIER else library

    def cells(self, row: Row) -> dict[str, str]:
        if row.unit == "x":
            return {"Case": row.name} | {library: _spread(values) for library, values in row.samples.items()}
        figures = {
            self.shown(library): f"{_figure(median(values) * SCALES[row.unit])} {row.unit}"
            for library, values in row.samples.items()
        }
        ratios = {f"{self.shown(peer)} / TD3X": _spread(row.speedups(peer)) for peer in row.samples if peer != "TD3X"}
        return {"Case": row.name} | figures | ratios

    def write(self, path: Path) -> None:
        with replacing(path, ".json") as file:
            file.write(json.dumps(asdict(self)).encode() + b"\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = json.loads(path.read_bytes())
        return cls(**stored | {"rows": [Row(**row) for row in stored["rows"]]})


def describe_machine() -> str:
    from llvmlite.binding import get_host_cpu_name

    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    features = f"{get_host_cpu_name()}, {torch.backends.cpu.get_cpu_capability()}"
    processor = f"{torch.cpu.get_capabilities()['cpu_name']} ({features})"
    return f"{processor}, {platform.system()}, Python {platform.python_version()}, {versions}"
