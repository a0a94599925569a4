"""Writes a study's finished runs as CSV files, plots and a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from sb3_td3x.experiments.study import factors, race
from sb3_td3x.experiments.study.plan import Run, Study
from sb3_td3x.experiments.study.plots import plot_race, plot_returns, plot_times, plot_values
from sb3_td3x.experiments.tables import markdown

KEYS = ["variant", "task", "seed", "step"]
LAST = 5  # A run's final return is the mean of this many evaluations.
MOST_CURVES = 3  # That can be told apart in one panel.


def _comparisons(points: pd.DataFrame) -> Iterator[tuple[str, int, pd.DataFrame]]:
    """Each task at each length of run. Longer runs also appear cut short, so that like is compared with like."""
    for task, group in points.groupby("task", sort=False):
        lengths = group.groupby("variant")["step"].transform("max")
        for steps in sorted(set(lengths)):
            yield task, steps, group[(lengths >= steps) & (group["step"] <= steps)]


def _pairs(comparisons: list[tuple[str, int, pd.DataFrame]]) -> Iterator[tuple[str, int, pd.DataFrame]]:
    """Where a comparison has too many curves to read, each variant beside the first alone."""
    for task, steps, group in comparisons:
        first, *others = group["variant"].unique()
        if len(others) >= MOST_CURVES:
            yield from ((task, steps, group[group["variant"].isin([first, other])]) for other in others)


def interval(samples: list[np.ndarray], digits: int) -> str:
    """The mean of the tasks' means, with a 95% interval from resampling each task's seeds."""

    def mean(*groups: np.ndarray, axis: int = -1) -> Any:
        return np.mean([group.mean(axis=axis) for group in groups], axis=0)

    text = f"{mean(*samples):z.{digits}f}"
    if min(map(len, samples)) < 2:
        return text
    low, high = bootstrap(samples, mean, method="percentile", rng=0).confidence_interval
    return f"{text} [{low:z.{digits}f}, {high:z.{digits}f}]"


class Final(NamedTuple):
    """One line of a table."""

    task: str
    steps: int
    variant: str
    by_seed: pd.DataFrame  # The means of each seed's last evaluations.

    def cells(self) -> dict[str, str]:
        seeds = str(len(self.by_seed))
        return {"Task": self.task, "Steps": f"{self.steps:,}", "Variant": self.variant, "Seeds": seeds}


def _finals(points: pd.DataFrame) -> Iterator[Final]:
    for task, steps, group in _comparisons(points):
        for variant, runs in group.groupby("variant", sort=False):
            yield Final(task, steps, variant, runs.groupby("seed").tail(LAST).groupby("seed").mean(numeric_only=True))


def _return_tables(study: Study, points: pd.DataFrame) -> str:
    returns: list[dict[str, str]] = []
    scores: dict[tuple[str, int], dict[str, np.ndarray]] = {}
    for final in _finals(points):
        samples = final.by_seed["return"].to_numpy()
        returns.append(final.cells() | {"Return": interval([samples], 1)})
        if reference := study.tasks[final.task].reference:
            scores.setdefault((final.variant, final.steps), {})[final.task] = samples / reference
    text = markdown(f"The mean of the last {LAST} evaluations, with 95% bootstrap intervals", returns)
    lines = [
        {"Variant": variant, "Steps": f"{steps:,}", "Tasks": ", ".join(tasks), "Score": interval([*tasks.values()], 2)}
        for (variant, steps), tasks in scores.items()
    ]
    return f"{text}\n{markdown('Return over the reference, averaged over tasks', lines)}" if lines else text


def _effect_table(study: Study, points: pd.DataFrame) -> str:
    finals = points.groupby(KEYS[:3]).tail(LAST).groupby(KEYS[:3], sort=False, as_index=False)["return"].mean()
    count = len(factors.combinations(len(study.factors), mirrored=False))
    finals = finals[finals.groupby(["task", "seed"])["return"].transform("size") == count]  # Only these are balanced.
    lines = []
    for place, name in enumerate(study.factors):
        line, scores = {"Factor": name}, []
        for task, runs in finals.groupby("task", sort=False):
            on, off = factors.split(runs, place)
            sides = [2 * on, -2 * off]  # The mean of their means is the difference.
            line[task] = interval(sides, 1)
            if reference := study.tasks[task].reference:
                scores += [side / reference for side in sides]
        lines.append(line | ({"Score": interval(scores, 2)} if scores else {}))
    title = f"The gain from each factor in the last {LAST} evaluations, with 95% bootstrap intervals"
    return markdown(title, lines)


def _value_table(values: pd.DataFrame) -> str:
    lines = []
    for final in _finals(values):
        true, estimated = final.by_seed["true"].to_numpy(), final.by_seed["estimated"].to_numpy()
        figures = {"True value": interval([true], 1), "Overestimate": interval([estimated - true], 1)}
        lines.append(final.cells() | figures)
    return markdown(f"Values over the last {LAST} evaluations, with 95% bootstrap intervals", lines)


def _curves(study: Study, points: pd.DataFrame, stem: Path) -> None:
    # A study of factors has one variant, and all its combinations share a curve.
    comparisons = list(_comparisons(points.assign(variant=next(iter(study.variants))) if study.factors else points))
    plot_returns(study, comparisons, Path(f"{stem}.png"))
    if not study.factors:
        plot_times(study, points, Path(f"{stem}_times.png"))
    if pairs := list(_pairs(comparisons)):
        plot_returns(study, pairs, Path(f"{stem}_pairs.png"))


def write(study: Study, runs: list[Run], store: dict[str, Any], stem: Path) -> str:
    """Write every file whose name starts with ``stem``, and give the tables."""
    finished = [run for run in runs if str(run) in store]
    if not finished:
        return "No run has finished."
    names = [(run, {"variant": run.variant, "task": run.task, "seed": run.seed}) for run in finished]
    points = pd.DataFrame(name | point for run, name in names for point in store[str(run)]["points"])
    points[[*KEYS, "return", "seconds"]].round({"seconds": 1}).to_csv(f"{stem}.csv", index=False)
    if study.minutes:
        plot_race(study, points, Path(f"{stem}.png"))
        tables = race.table(study, points)
    else:
        _curves(study, points, stem)
        tables = _effect_table(study, points) if study.factors else _return_tables(study, points)
    if "true" in points:
        values = points[[*KEYS, "estimated", "true"]].dropna()
        values.to_csv(f"{stem}_values.csv", index=False)
        plot_values(values, Path(f"{stem}_values.png"))
        Path(f"{stem}_values_table.md").write_text(_value_table(values), encoding="utf-8")
    text = f"{len(finished)} of the study's {len(runs)} runs have finished.\n\n{tables}"
    Path(f"{stem}_table.md").write_text(text, encoding="utf-8")
    return text
