"""Turns the benchmark's results into tables and a chart."""

import importlib.metadata
import platform
import re
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from matplotlib.figure import Figure

from sb3_td3x.experiments.bench.sections import Row
from sb3_td3x.experiments.tables import markdown

BEGIN, END = "<!-- The benchmark writes from here. -->", "<!-- The benchmark writes to here. -->"
SCALES = {"s": 1, "ms": 1e3, "us": 1e6, "MB": 1e-6, "x": 1, "GFLOP/s": 1e-9}
PACKAGES = ("stable-baselines3", "sbx-rl", "jax", "rltools", "torch", "numba", "numpy", "mujoco")
MLP_SECTIONS = ("early", "late")
MLP_TARGETS = {"SBX": 3, "SB3": 6}


def machine() -> str:
    from llvmlite.binding import get_host_cpu_name

    from sb3_td3x.engines.compiled.kernels.vectors import LANES

    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    processor = f"{torch.cpu.get_capabilities()['cpu_name']} ({get_host_cpu_name()}, {32 * LANES}-bit vectors)"
    return f"{processor}, {platform.system()}, Python {platform.python_version()}, {versions}"


def speedups(row: Row, peer: str) -> list[float]:
    """The peer's figure over ours, round by round."""
    return [theirs / ours for ours, theirs in zip(row["samples"]["TD3X"], row["samples"][peer], strict=True)]


def is_met(row: Row) -> bool:
    """Targets read "3x SB3" (several with commas), "at most 1.3" or "SB3 + 2"."""
    ours = median(row["samples"]["TD3X"])
    if match := re.fullmatch(r"at most (.+)", row["target"]):
        return ours <= float(match[1])
    if match := re.fullmatch(r"(\w+) \+ (.+)", row["target"]):
        return ours <= median(row["samples"][match[1]]) + float(match[2])
    factors = (part.split("x ") for part in row["target"].split(", "))
    return all(median(speedups(row, peer)) >= float(factor) for factor, peer in factors)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})" if values[1:] else f"{values[0]:.2f}"


def _cells(row: Row) -> dict[str, str]:
    cells = {"Case": row["name"]}
    for library, values in row["samples"].items():
        cells[library] = (
            _spread(values) if row["unit"] == "x" else f"{_figure(median(values) * SCALES[row['unit']])} {row['unit']}"
        )
    if row["unit"] != "x":
        cells |= {f"{peer} / TD3X": _spread(speedups(row, peer)) for peer in row["samples"] if peer != "TD3X"}
    if "target" in row:
        cells["Target"] = f"{row['target']}: {'met' if is_met(row) else '**short**'}"
    if shares := row.get("shares"):
        cells["Arithmetic, env"] = f"{shares['arithmetic']:.0%}, {shares['env']:.0%}"
    return cells


def _rows(results: dict[str, Any], names: tuple[str, ...], having: str = "samples") -> list[Row]:
    return [row for name in names for row in results["sections"][name]["rows"] if having in row]


def table(section: dict[str, Any]) -> str:
    return markdown(section["title"], [_cells(row) for row in section["rows"] if "samples" in row])


def _summary(results: dict[str, Any]) -> str:
    groups = {results["sections"][name]["title"]: (name,) for name in MLP_SECTIONS} | {"Both": MLP_SECTIONS}
    lines = [{"Rows": title} for title in groups]
    for line, names in zip(lines, groups.values(), strict=True):
        for peer, target in MLP_TARGETS.items():
            mean = geometric_mean(median(speedups(row, peer)) for row in _rows(results, names))
            line[f"{peer} / TD3X (target {target})"] = f"{mean:.2f}"
    return markdown("Geometric means", lines)


def _limit_cells(row: Row, peak: float) -> dict[str, str]:
    limit = row["limit"]
    dense, sparse = (limit[kind] / (2 * peak) for kind in ("dense", "sparse"))
    return {
        "Stage": row["name"],
        "Dense work": f"{limit['dense'] / 1e6:.0f} MFLOP, {dense * 1e3:.2f} ms",
        "Work without zeros": f"{limit['sparse'] / 1e6:.0f} MFLOP, {sparse * 1e3:.2f} ms",
        "Measured": f"{limit['seconds'] * 1e3:.2f} ms",
        "Share of the limit": f"{sparse / limit['seconds']:.0%}",
    }


def _chart(results: dict[str, Any], path: Path) -> None:
    stages = {name: _rows(results, (name,)) for name in MLP_SECTIONS}
    figure = Figure(figsize=(9, 2 + 0.27 * sum(map(len, stages.values()))), layout="constrained")
    panels = figure.subplots(len(stages), sharex=True, height_ratios=list(map(len, stages.values())))
    for axes, (name, rows) in zip(panels, stages.items(), strict=True):
        for offset, peer in ((-0.2, "SB3"), (0.2, "SBX")):
            ratios = [speedups(row, peer) for row in rows]
            errors = [
                [median(values) - min(values) for values in ratios],
                [max(values) - median(values) for values in ratios],
            ]
            places = [index + offset for index in range(len(rows))]
            axes.barh(places, list(map(median, ratios)), 0.4, xerr=errors, error_kw={"linewidth": 0.7}, label=peer)
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
        axes.set(title=results["sections"][name]["title"], ylim=(len(rows) - 0.4, -0.6))
        axes.axvline(1, color="black", linewidth=0.7)
    panels[0].legend(title="Peer", loc="lower right")
    panels[-1].set_xlabel("The peer's time for a step over TD3X's (median and range)")
    figure.savefig(path, dpi=110)


def publish(results: dict[str, Any], page: Path) -> None:
    """Write the chart, and the tables between the page's two markers. The rest of the page is kept."""
    chart = page.with_suffix(".png")
    _chart(results, chart)
    peak = _rows(results, ("peak",))[0]["samples"]["TD3X"][0]
    limits = [_limit_cells(row, peak) for row in _rows(results, MLP_SECTIONS, having="limit")]
    parts = [f"Measured on {results['machine']}.\n", f"![Speed-up over SB3 and SBX]({chart.name})\n", _summary(results)]
    parts += [
        *map(table, results["sections"].values()),
        markdown("The default update against the limit of two cores", limits),
    ]
    before, _, rest = (page.read_text(encoding="utf-8") if page.exists() else "").partition(BEGIN)
    page.write_text(
        "\n".join([before + BEGIN + "\n", *parts, END + (rest.partition(END)[2] or "\n")]), encoding="utf-8"
    )
