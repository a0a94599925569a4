import pandas as pd
import pytest
from matplotlib.image import imread

from sb3_td3x.experiments.study import plan, plots, race, report, trial
from sb3_td3x.experiments.study.errors import StudyError

RACE = """\
steps: 60
seeds: [0, 1, 2]
eval_every: 20
eval_episodes: 1
minutes: 10
settings: {learning_starts: 10, batch_size: 8, buffer_size: 99, policy_kwargs: {net_arch: [8]}}
tasks:
  Pendulum-v1: {goal: 100}
variants:
  ours:
  theirs: {settings: {algorithm: "stable_baselines3:SAC"}}
"""


def read(folder, text=RACE):
    (file := folder / "race.yml").write_text(text)
    return plan.read(file)


@pytest.mark.parametrize(
    ("old", "new", "steps"),
    [("", "", [0, 20, 40, 60]), ("goal: 100", "goal: -9999", [0]), ("minutes: 10", "minutes: 1e-12", [0])],
)
def test_a_run_ends_at_the_goal_or_the_time_or_its_last_step(tmp_path, old, new, steps):
    study, runs = read(tmp_path, RACE.replace(old, new))
    store = {str(run): {"points": trial.execute(run, tmp_path, 0, id)} for run in runs[::3]}
    assert [[point["step"] for point in entry["points"]] for entry in store.values()] == [steps, steps]
    assert "theirs" in report.write(study, runs, store, tmp_path / "race")
    assert imread(tmp_path / "race.png").std() > 0


def test_a_variant_may_be_another_algorithm(tmp_path):
    assert [type(run.build()).__name__ for run in read(tmp_path)[1][::3]] == ["TD3X", "SAC"]


@pytest.mark.parametrize(
    ("ours", "theirs", "cells"),
    [
        ([1, 2, -10], [9, 5, 7], "9.0, 5.0, 7.0 | 7.0 | 3.5x"),
        ([1, 2, 3], [4, -10, -11], "4.0, over 10.0, over 11.0 | over 10.0 | over 5.0x"),
        ([1, -10, -10], [5, 5, 5], "5.0 | under 0.5x"),
        ([-10, -10, -10], [-10, -10, -10], "over 10.0 | unknown"),
    ],
)
def test_a_run_that_fell_short_gives_a_bound_and_not_a_time(tmp_path, ours, theirs, cells):
    """A negative number of minutes stands for a run that was stopped then."""
    points = pd.DataFrame(
        {"variant": name, "task": "Pendulum-v1", "seed": seed, "seconds": seconds, "return": value}
        for name, times in {"ours": ours, "theirs": theirs}.items()
        for seed, minutes in enumerate(times)
        for seconds, value in ((0, 0), (60 * abs(minutes), 100 if minutes > 0 else 99))
    )
    assert cells in " ".join(race.table(read(tmp_path)[0], points).splitlines()[-1].split())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("minutes: 10\n", "", "a race has"),
        ("{goal: 100}", "", "a race has"),
        ("goal: 100", "goal: 100, value_episodes: 1", "another algorithm"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(StudyError, match=message):
        read(tmp_path, RACE.replace(old, new))


def test_results_of_another_goal_are_not_taken_for_this_ones(tmp_path):
    first, second = (read(tmp_path, text)[1][0] for text in (RACE, RACE.replace("goal: 100", "goal: 0")))
    assert first.digest() != second.digest()


@pytest.mark.parametrize(("unit", "end", "label"), [("Steps", 300_000, "100k"), ("Minutes of training", 0.3, "0.1")])
def test_only_large_numbers_are_labelled_with_prefixes(tmp_path, unit, end, label):
    (axes,) = (
        panel.plot([0, end], [0, 1], label="run")[0].axes for panel in plots._panels(1, tmp_path / "a.png", unit)
    )
    assert label in [text.get_text() for text in axes.get_xticklabels()]
