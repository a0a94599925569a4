import shutil
import subprocess

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from stable_baselines3 import TD3

from sb3_td3x import TD3X
from sb3_td3x.experiments.bench import baseline, cases, report, sections
from sb3_td3x.experiments.bench.arena import Arena
from sb3_td3x.experiments.bench.results import EARLIER, Row, Section
from sb3_td3x.experiments.bench.workers import setups
from sb3_td3x.experiments.bench.workers.models import Worker
from sb3_td3x.experiments.cli import main
from tests.support import ROOT

VARIANTS = {case.variant: case for case in (cases.TINY, cases.STRONG[0], *cases.USES, *cases.NETWORKS, *cases.RULES)}


def small(library, case, **changes):
    arguments = setups.arguments(library, case.task, [8], 4, case.variant) | {"learning_starts": 20, "device": "cpu"}
    return setups.algorithm(library, case.variant)(**arguments | changes)


@pytest.mark.parametrize("case", VARIANTS.values(), ids=VARIANTS)
def test_case_runs_in_the_way_that_it_is_meant_to_time(case):
    model = small("TD3X", case).learn(24)
    assert model._n_updates > 0
    assert model.engine_name == "compiled"
    if case.variant.startswith("Smooth"):
        assert case.variant.removeprefix("Smooth, ") in model.engine_reason


def test_peers_get_the_same_settings_and_noise():
    ours, theirs = (setups.arguments(library, cases.PENDULUM, [8], 4, "") for library in ("TD3X", "SB3"))
    np.testing.assert_array_equal(theirs.pop("action_noise")._sigma, [TD3X(**ours).exploration_noise])
    assert ours | {"env": None} == theirs | {"env": None}


def test_sb3_is_given_the_same_change_as_the_smooth_rule():
    case, rng = cases.TINY._replace(variant=cases.REPLAYED.variant), np.random.default_rng(0)
    ours, theirs, plain = (
        small(library, one, target_policy_noise=0.0, policy_delay=1)
        for library, one in (("TD3X", case), ("SB3", case), ("SB3", cases.TINY))
    )
    step = (*rng.normal(scale=3, size=(2, 1, 3)), np.zeros((1, 1)), np.ones(1), np.zeros(1), [{}])
    weights = {name: value.clone() for name, value in plain.policy.state_dict().items()}
    for model in (ours, theirs, plain):
        model.learn(0).policy.load_state_dict(weights)
        model.replay_buffer.add(*step)
        model.train(60, 4)
    torch.testing.assert_close(ours.actor.state_dict(), theirs.actor.state_dict(), atol=1e-5, rtol=0)
    assert type(plain) is TD3
    assert (ours.actor.mu[0].weight - plain.actor.mu[0].weight).abs().max() > 1e-3


def test_library_that_makes_too_few_updates_is_not_timed(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    worker = Worker("SB3")
    worker.model = small("SB3", cases.TINY).learn(16)
    with pytest.raises(RuntimeError, match="SB3 made 6 updates in place of 10"):
        worker.learn(10)


def test_failure_in_a_contestant_is_reported():
    with Arena(rounds=1) as arena, pytest.raises(RuntimeError, match="1/0"):
        arena.time_command("SB3", "-c", "1/0")


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_baseline_is_the_code_of_a_ref_or_of_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source := tmp_path / "sb3_td3x/__init__.py").parent.mkdir()
    source.write_text("AGE = 'committed'")
    for words in ("init", "add .", "-c user.name=x -c user.email=x commit --no-gpg-sign -m x"):
        subprocess.run(["git", *words.split()], check=True, capture_output=True)
    source.write_text("AGE = 'edited'")
    for given, age in (("HEAD", "committed"), (".", "edited")):
        with Arena(rounds=1, earlier=given) as arena:
            arena.time_command(EARLIER, "-c", f"import sb3_td3x; assert sb3_td3x.AGE == {age!r}")
            assert (tmp_path / ".git/objects" / arena.baseline.name[:2]).is_dir()
    with pytest.raises(SystemExit, match="--baseline must be a checkout"):
        baseline.find("--help", tmp_path)


def test_tables_hold_ratios_taken_round_by_round(tmp_path):
    rows = [
        Row("a", "ms", {"TD3X": [0.001, 0.002, 0.004], "SB3": [0.008, 0.016, 0.016], "SBX": [0.002, 0.004, 0.004]}),
        Row("b", "ms", {"TD3X": [0.001], "SB3": [0.002], "SBX": [0.008]}),
    ]
    Section("One machine", None, rows).write(tmp_path / "mlps.json")
    Section("Another", "abc", [Row(cases.STRONG[1].name, "ms", {"TD3X": [2], "SB3": [5], EARLIER: [3]})]).write(
        tmp_path / "strong.json"
    )
    main(["bench", "--only", "--output", str(tmp_path)])
    text = {path.stem: " ".join(path.read_text().split()) for path in tmp_path.glob("*.md")}
    assert "| a | 2.00 ms | 16.0 ms | 4.00 ms | 8.00 (4.00-8.00) | 2.00 (1.00-2.00) |" in text["mlps"]
    assert "| Geometric mean of 2 MLP cases | SBX | 4.00x (least 2.00x) |" in text["summary"]
    assert "preset, HalfCheetah | SB3 | 2.50x |" in text["summary"]
    assert "| TD3X at abc / TD3X |" in text["strong"]
    assert text["machines"] == "- `mlps`: One machine. - `strong`: Another."
    assert text["busy"] == "Not measured yet."
    assert imread(tmp_path / "mlps.png").std() > 0


def test_committed_tables_are_what_the_stored_results_give(tmp_path):
    stored = ROOT / "docs/results/bench"
    for path in stored.glob("*.json"):
        shutil.copy(path, tmp_path)
    report.publish(tmp_path)
    for name in (*sections.SECTIONS, "summary", "machines"):
        assert (tmp_path / f"{name}.md").read_text() == (stored / f"{name}.md").read_text()
