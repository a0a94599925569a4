"""The table of a race: how long each variant took to reach each task's goal."""

import math
from statistics import median
from typing import NamedTuple

import pandas as pd

from sb3_td3x.experiments.study.plan import Study
from sb3_td3x.experiments.tables import markdown


class Span(NamedTuple):
    """What is known of a figure. A run that stopped short of the goal would have needed some longer time."""

    least: float
    most: float

    def text(self, unit: str = "") -> str:
        if self.least == self.most:
            return f"{self.least:.1f}{unit}"
        if self.most == math.inf:
            return f"over {self.least:.1f}{unit}" if self.least else "unknown"
        return f"under {self.most:.1f}{unit}"

    def over(self, other: Span) -> Span:
        return Span(self.least / other.most, self.most / other.least)


def table(study: Study, points: pd.DataFrame) -> str:
    """:param points: each run's evaluations, in order"""
    lines, ends = [], points.groupby(["variant", "task", "seed"]).tail(1)
    for task, group in ends.groupby("task", sort=False):
        goal, first = study.tasks[task].goal, None
        for variant, runs in group.groupby("variant", sort=False):
            minutes = runs["seconds"] / 60
            spans = [*map(Span, minutes, minutes.where(runs["return"] >= goal, math.inf), strict=True)]
            middle = Span(*map(median, zip(*spans, strict=True)))
            first = first or middle
            lines.append(
                {
                    "Task": task,
                    "Goal": f"{goal:,g}",
                    "Variant": variant,
                    "Each seed": ", ".join(span.text() for span in spans),
                    "Median": middle.text(),
                    "Times the first": "" if middle is first else middle.over(first).text("x"),
                    "Last return": f"{runs['return'].median():,.0f}",
                }
            )
    return markdown("Minutes of training until an evaluation reaches the goal", lines)
