"""Writes a study's finished runs as CSV files, plots and a table."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.stats import bootstrap

from sb3_td3x.experiments.study.plan import Run, Study
from sb3_td3x.experiments.tables import markdown

KEYS = ["variant", "task", "seed", "step"]
LAST = 5  # A run's final return is the mean of this many evaluations.


def _panels(count: int, path: Path) -> Iterator[Any]:
    columns = min(count, 4 if count != 6 else 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(4 * columns, 9), 3 * rows + 1), layout="constrained")
    legend: dict[str, Any] = {}
    for index in range(count):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel="Steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        yield axes
        legend |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    options: dict[str, Any] = {"loc": "outside lower center", "ncols": 4, "title": "Mean and range over seeds"}
    figure.legend(legend.values(), legend, **options)
    figure.savefig(path, dpi=100)


def _curve(axes: Any, points: pd.DataFrame, column: str, label: str, colour: int) -> None:
    curve = points.groupby("step")[column].agg(["mean", "min", "max"])
    axes.plot(curve.index, curve["mean"], label=label, color=f"C{colour}")
    axes.fill_between(curve.index, curve["min"], curve["max"], color=f"C{colour}", alpha=0.15, linewidth=0)


def _comparisons(points: pd.DataFrame) -> Iterator[tuple[str, int, pd.DataFrame]]:
    """Each task at each length of run. Longer runs also appear cut short, so that like is compared with like."""
    for task, group in points.groupby("task", sort=False):
        lengths = group.groupby("variant")["step"].transform("max")
        for steps in sorted(set(lengths)):
            yield task, steps, group[(lengths >= steps) & (group["step"] <= steps)]


def _plot_returns(study: Study, points: pd.DataFrame, path: Path) -> None:
    comparisons = list(_comparisons(points))
    for axes, (task, steps, group) in zip(_panels(len(comparisons), path), comparisons, strict=True):
        axes.set(title=task, ylabel="Return")
        for variant, runs in group.groupby("variant", sort=False):
            _curve(axes, runs, "return", variant, list(study.variants).index(variant))
        if marks := [(step, *figures) for step, figures in study.tasks[task].published.items() if step <= steps]:
            axes.errorbar(*np.transpose(marks), fmt="k.", linewidth=0.8, label="Published, with its deviation")


def _plot_values(points: pd.DataFrame, path: Path) -> None:
    groups = points.groupby(["variant", "task"], sort=False)
    for axes, ((variant, task), runs) in zip(_panels(len(groups), path), groups, strict=True):
        axes.set(title=f"{variant} on {task}", ylabel="Value")
        _curve(axes, runs, "estimated", "Estimated", 3)
        _curve(axes, runs, "true", "True", 0)


def interval(samples: list[np.ndarray], digits: int) -> str:
    """The mean of the tasks' means, with a 95% interval from resampling each task's seeds."""

    def mean(*groups: np.ndarray, axis: int = -1) -> Any:
        return np.mean([group.mean(axis=axis) for group in groups], axis=0)

    text = f"{mean(*samples):z.{digits}f}"
    if min(map(len, samples)) < 2:
        return text
    low, high = bootstrap(samples, mean, method="percentile", rng=0).confidence_interval
    return f"{text} [{low:z.{digits}f}, {high:z.{digits}f}]"


def _finals(points: pd.DataFrame) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """For each line of a table: its first cells, and a row for each seed with the means of its last evaluations."""
    for task, steps, group in _comparisons(points):
        for variant, runs in group.groupby("variant", sort=False):
            finals = runs.groupby("seed").tail(LAST).groupby("seed").mean(numeric_only=True)
            yield {"Task": task, "Steps": f"{steps:,}", "Variant": variant, "Seeds": str(len(finals))}, finals


def _return_tables(study: Study, points: pd.DataFrame) -> str:
    returns: list[dict[str, str]] = []
    scores: dict[tuple[str, str], dict[str, np.ndarray]] = {}
    for cells, finals in _finals(points):
        task, samples = cells["Task"], finals["return"].to_numpy()
        returns.append(cells | {"Return": interval([samples], 1)})
        if reference := study.tasks[task].reference:
            scores.setdefault((cells["Variant"], cells["Steps"]), {})[task] = samples / reference
    text = markdown(f"The mean of the last {LAST} evaluations, with 95% bootstrap intervals", returns)
    lines = [
        {"Variant": variant, "Steps": steps, "Tasks": ", ".join(tasks), "Score": interval([*tasks.values()], 2)}
        for (variant, steps), tasks in scores.items()
    ]
    return f"{text}\n{markdown('Return over the reference, averaged over tasks', lines)}" if lines else text


def _value_table(values: pd.DataFrame) -> str:
    lines = []
    for cells, finals in _finals(values):
        true, estimated = finals["true"].to_numpy(), finals["estimated"].to_numpy()
        lines.append(cells | {"True value": interval([true], 1), "Overestimate": interval([estimated - true], 1)})
    return markdown(f"Values over the last {LAST} evaluations, with 95% bootstrap intervals", lines)


def write(study: Study, runs: list[Run], store: dict[str, Any], stem: Path) -> str:
    """Write every file whose name starts with ``stem``, and give the tables."""
    finished = [run for run in runs if str(run) in store]
    if not finished:
        return "No run has finished."
    names = [(run, {"variant": run.variant, "task": run.task, "seed": run.seed}) for run in finished]
    points = pd.DataFrame(name | point for run, name in names for point in store[str(run)]["points"])
    points[[*KEYS, "return", "seconds"]].round({"seconds": 1}).to_csv(f"{stem}.csv", index=False)
    _plot_returns(study, points, Path(f"{stem}.png"))
    if "true" in points:
        values = points[[*KEYS, "estimated", "true"]].dropna()
        values.to_csv(f"{stem}_values.csv", index=False)
        _plot_values(values, Path(f"{stem}_values.png"))
        Path(f"{stem}_values_table.md").write_text(_value_table(values), encoding="utf-8")
    text = f"{len(finished)} of the study's {len(runs)} runs have finished.\n\n{_return_tables(study, points)}"
    Path(f"{stem}_table.md").write_text(text, encoding="utf-8")
    return text
