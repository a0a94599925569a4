import json
import shutil
import sys

import numpy as np
import pytest
from matplotlib.image import imread

from sb3_td3x import TD3X
from sb3_td3x.experiments.bench import cases, report, setups
from sb3_td3x.experiments.bench.arena import Arena
from sb3_td3x.experiments.cli import main
from tests.support import ROOT


@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_demo_writes_a_model_and_a_curve(tmp_path, capsys):
    main(["demo", "--folder", str(tmp_path), "--episodes", "6"])
    assert "Return over 20 new episodes" in capsys.readouterr().out
    assert TD3X.load(tmp_path / "model.zip")._n_updates == 200
    assert imread(tmp_path / "learning_curve.png").std() > 0


@pytest.mark.parametrize("case", [*cases.USES, *cases.OPTIONS, *cases.STRONG, *cases.AUTOGRAD, cases.DENSE[1]], ids=str)
def test_benchmark_case_runs_on_the_engine_that_it_is_meant_to_time(case):
    model = TD3X(**setups.arguments("TD3X", case.task, [8], 4, case.variant), learning_starts=20).learn(22)
    assert model._n_updates > 0
    assert model.engine_name == ("autograd" if case in cases.AUTOGRAD else "compiled")


def test_peers_get_the_same_settings_and_noise():
    ours, theirs = (setups.arguments(library, cases.PENDULUM, [8], 4, "") for library in ("TD3X", "SB3"))
    np.testing.assert_array_equal(theirs.pop("action_noise")._sigma, [TD3X(**ours).exploration_noise])
    assert ours | {"env": None} == theirs | {"env": None}


def test_failure_in_a_contestant_is_reported():
    with Arena(rounds=1) as arena, pytest.raises(RuntimeError, match="Nowhere"):
        arena.contestant("SB3", 1).ask("build", *cases.Case("Nowhere-v0"))


@pytest.mark.parametrize(
    ("target", "met"),
    [("3x SB3", True), ("3.1x SB3", False), ("2x SB3, 2x SBX", False), ("at most 1.9", False), ("SBX + 0.1", True)],
)
def test_targets_are_judged_on_medians(target, met):
    samples = {"TD3X": [1, 2, 9], "SB3": [3, 6, 9], "SBX": [1, 2, 9]}
    assert report.is_met({"target": target, "samples": samples}) is met


def test_performance_page_is_what_the_stored_results_give(tmp_path):
    page = shutil.copy(ROOT / "docs/performance.md", tmp_path / "performance.md")
    report.publish(json.loads((ROOT / "docs/results/bench.json").read_text()), page)
    assert page.read_text() == (ROOT / "docs/performance.md").read_text()


def test_missing_extra_is_one_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "sb3_td3x.experiments.study.run", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SystemExit, match=r"^distributed is not installed. Run: pip install 'sb3-td3x\[study\]'$"):
        main(["study", "mine.yml"])
