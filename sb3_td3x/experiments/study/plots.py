"""Draws a study's learning curves and value estimates."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_td3x.experiments.study.plan import Study


def _tick(value: float, _: float) -> str:
    """Large numbers as 300k or 1M. Small ones stay plain, since 0.05 minutes would be "50m"."""
    return EngFormatter(sep="").format_eng(value) if value >= 1 else f"{value:g}"


def _panels(count: int, path: Path, unit: str = "Steps", lines: str = "Mean and range over runs") -> Iterator[Any]:
    columns = min(count, 4 if count != 6 else 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(4 * columns, 9), 3 * rows + 1), layout="constrained")
    legend: dict[str, Any] = {}
    for index in range(count):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=unit)
        axes.xaxis.set_major_formatter(_tick)
        yield axes
        legend |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    options: dict[str, Any] = {"loc": "outside lower center", "ncols": 4, "title": lines}
    figure.legend(legend.values(), legend, **options)
    figure.savefig(path, dpi=100)


def _curve(axes: Any, points: pd.DataFrame, column: str, label: str, colour: int, along: str = "step") -> None:
    curve = points.groupby(along)[column].agg(["mean", "min", "max"])
    axes.plot(curve.index, curve["mean"], label=label, color=f"C{colour}")
    axes.fill_between(curve.index, curve["min"], curve["max"], color=f"C{colour}", alpha=0.15, linewidth=0)


def _returns(axes: Any, study: Study, task: str, points: pd.DataFrame, along: str) -> None:
    axes.set(title=task, ylabel="Return")
    for variant, runs in points.groupby("variant", sort=False):
        label = f"{variant}, with each combination of factors" if study.factors else variant
        _curve(axes, runs, "return", label, list(study.variants).index(variant), along)


def plot_returns(study: Study, comparisons: list[tuple[str, int, pd.DataFrame]], path: Path) -> None:
    """:param comparisons: for each panel, a task, a number of steps and the points up to there"""
    for axes, (task, steps, group) in zip(_panels(len(comparisons), path), comparisons, strict=True):
        _returns(axes, study, task, group, "step")
        if marks := [(step, *figures) for step, figures in study.tasks[task].published.items() if step <= steps]:
            axes.errorbar(*np.transpose(marks), fmt="k.", linewidth=0.8, label="Published, with its deviation")


def plot_times(study: Study, points: pd.DataFrame, path: Path) -> None:
    """The returns at each step, placed at the mean time that the runs took to get there."""
    seconds = points.groupby(["variant", "task", "step"])["seconds"].transform("mean")
    groups = points.assign(minutes=seconds / 60).groupby("task", sort=False)
    for axes, (task, group) in zip(_panels(len(groups), path, "Minutes of training"), groups, strict=True):
        _returns(axes, study, task, group, "minutes")


def plot_race(study: Study, points: pd.DataFrame, path: Path) -> None:
    groups = points.groupby("task", sort=False)
    panels = _panels(len(groups), path, "Minutes of training", "A line for each run")
    for axes, (task, group) in zip(panels, groups, strict=True):
        axes.set(title=task, ylabel="Return")
        axes.axhline(study.tasks[task].goal, color="k", linestyle=":", linewidth=1)
        for (variant, _), run in group.groupby(["variant", "seed"], sort=False):
            colour = f"C{list(study.variants).index(variant)}"
            axes.plot(run["seconds"] / 60, run["return"], label=variant, color=colour, linewidth=1)


def plot_values(points: pd.DataFrame, path: Path) -> None:
    groups = points.groupby(["variant", "task"], sort=False)
    for axes, ((variant, task), runs) in zip(_panels(len(groups), path), groups, strict=True):
        axes.set(title=f"{variant} on {task}", ylabel="Value")
        _curve(axes, runs, "estimated", "Estimated", 3)
        _curve(axes, runs, "true", "True", 0)
