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


def _plot_returns(points: pd.DataFrame, variants: list[str], path: Path) -> None:
    tasks = points.groupby("task", sort=False)
    for axes, (task, group) in zip(_panels(len(tasks), path), tasks, strict=True):
        axes.set(title=task, ylabel="Return")
        for variant, runs in group.groupby("variant", sort=False):
            _curve(axes, runs, "return", variant, variants.index(variant))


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

    text = f"{mean(*samples):.{digits}f}"
    if min(map(len, samples)) < 2:
        return text
    low, high = bootstrap(samples, mean, method="percentile", rng=0).confidence_interval
    return f"{text} [{low:.{digits}f}, {high:.{digits}f}]"


def _final_returns(runs: pd.DataFrame, step: int) -> np.ndarray:
    return runs[runs["step"] <= step].groupby("seed").tail(LAST).groupby("seed")["return"].mean().to_numpy()


def _tables(study: Study, points: pd.DataFrame) -> str:
    """Longer runs also appear at the lengths of shorter ones, so that like can be compared with like."""
    returns: list[dict[str, str]] = []
    scores: dict[tuple[str, int], dict[str, np.ndarray]] = {}
    for task, group in points.groupby("task", sort=False):
        for step in sorted(set(group.groupby("variant")["step"].max())):
            for variant, runs in group.groupby("variant", sort=False):
                if runs["step"].max() >= step:
                    finals = _final_returns(runs, step)
                    cells = (task, f"{step:,}", variant, str(len(finals)), interval([finals], 1))
                    returns.append(dict(zip(("Task", "Steps", "Variant", "Seeds", "Return"), cells, strict=True)))
                    if reference := study.tasks[task].reference:
                        scores.setdefault((variant, step), {})[task] = finals / reference
    text = markdown(f"The mean of the last {LAST} evaluations, with 95% bootstrap intervals", returns)
    lines = [
        {"Variant": variant, "Steps": f"{step:,}", "Tasks": ", ".join(tasks), "Score": interval([*tasks.values()], 2)}
        for (variant, step), tasks in scores.items()
    ]
    return f"{text}\n{markdown('Return over the reference, averaged over tasks', lines)}" if lines else text


def write(study: Study, runs: list[Run], store: dict[str, Any], stem: Path) -> str:
    """Write every file whose name starts with ``stem``, and give the tables."""
    finished = [run for run in runs if str(run) in store]
    if not finished:
        return "No run has finished."
    names = [(run, {"variant": run.variant, "task": run.task, "seed": run.seed}) for run in finished]
    points = pd.DataFrame(name | point for run, name in names for point in store[str(run)]["points"])
    points[[*KEYS, "return", "seconds"]].round({"seconds": 1}).to_csv(f"{stem}.csv", index=False)
    _plot_returns(points, list(study.variants), Path(f"{stem}.png"))
    if "true" in points:
        values = points[[*KEYS, "estimated", "true"]].dropna()
        values.to_csv(f"{stem}_values.csv", index=False)
        _plot_values(values, Path(f"{stem}_values.png"))
    text = f"{len(finished)} of the study's {len(runs)} runs have finished.\n\n{_tables(study, points)}"
    Path(f"{stem}_table.md").write_text(text, encoding="utf-8")
    return text
