import sys

import numpy as np
import pytest
from gymnasium import spaces
from rl_zoo3.train import train
from stable_baselines3 import TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X, zoo
from sb3_td3x.experiments.cli import main
from tests.support import Spaces, exported, small, vector

PROBES = np.random.default_rng(0).uniform(-1, 1, (9, 3)).astype(np.float32)


def export(tmp_path, source, *options):
    main(["export", str(source), str(tmp_path / "policy.pt2"), *map(str, options)])
    return exported(tmp_path / "policy.pt2")(PROBES)


@pytest.mark.parametrize(("algo", "normalize"), [("td3x", True), ("td3", True), ("td3", False)])
def test_zoo_run_is_exported_with_its_statistics(tmp_path, monkeypatch, algo, normalize):
    zoo.register()
    task = ["--algo", algo, "--env", "Pendulum-v1", "-n", "30", "-f", str(tmp_path), "--eval-freq", "-1"]
    monkeypatch.setattr(sys, "argv", ["train", *task, "-params", f"normalize:{normalize}", "buffer_size:99"])
    train()
    run, seen = tmp_path / algo / "Pendulum-v1_1", PROBES
    if normalize:
        seen = VecNormalize.load(run / "Pendulum-v1/vecnormalize.pkl", make_vec_env("Pendulum-v1")).normalize_obs(seen)
    expected = TD3X.load(run / "Pendulum-v1.zip").predict(seen)[0]
    np.testing.assert_allclose(export(tmp_path, run), expected, atol=1e-5)
    with pytest.raises(SystemExit, match=r"not the folder of a finished rl-zoo3 run.*Pendulum-v1_1"):
        export(tmp_path, run.parent)
    if normalize and algo == "td3":
        (run / "Pendulum-v1/vecnormalize.pkl").unlink()
        with pytest.raises(SystemExit, match=r"vecnormalize\.pkl"):
            export(tmp_path, run)


def test_checkpoint_is_exported_with_its_statistics(tmp_path, capsys):
    model = small(VecNormalize(make_vec_env("Pendulum-v1"))).learn(30)
    model.save_checkpoint(tmp_path / "run.zip")
    (tmp_path / "run").mkdir()  # As for the run's logs.
    expected = model.predict(model.env.normalize_obs(PROBES))[0]
    np.testing.assert_allclose(export(tmp_path, tmp_path / "run"), expected, atol=1e-5)
    assert "with VecNormalize's statistics.\nInput observation: float32, batch x 3" in capsys.readouterr().out


def test_header_is_written_and_its_layout_is_printed(tmp_path, capsys):
    model = small(Spaces(spaces.Dict(angle=spaces.Box(0, 1, (2,)), goal=spaces.Box(0, 1, (1,)))), history=2)
    model.save(tmp_path / "model")
    model.export(tmp_path / "direct/servo.h")
    main(["export", str(tmp_path / "model.zip"), str(tmp_path / "servo.h")])
    assert (tmp_path / "servo.h").read_text() == (tmp_path / "direct/servo.h").read_text()
    assert "observation[0] to [1]: 'angle'\nobservation[2] to [2]: 'goal'" in capsys.readouterr().out


def test_sb3s_zip_needs_to_be_told_of_its_statistics(tmp_path):
    model, source = small(VecNormalize(make_vec_env("Pendulum-v1")), algo=TD3).learn(30), tmp_path / "model.zip"
    model.save(source)
    model.env.save(tmp_path / "right.pkl")
    VecNormalize(vector(Spaces(spaces.Box(0, 1, (1,))))).save(tmp_path / "wrong.pkl")
    for choice, seen in ((tmp_path / "right.pkl", model.env.normalize_obs(PROBES)), ("none", PROBES)):
        np.testing.assert_allclose(
            export(tmp_path, source, "--vec-normalize", choice), model.predict(seen)[0], atol=1e-5
        )
    for arguments, message in [
        ([source], "Pass --vec-normalize"),
        ([source, "--vec-normalize", tmp_path / "wrong.pkl"], r"shape \(1,\), and observations \(3,\)"),
        ([source, "--vec-normalize", source], "no pickle of SB3's VecNormalize"),
        ([tmp_path / "absent.zip"], r"No such file.*absent\.zip"),
        ([tmp_path / "right.pkl"], "zip"),
    ]:
        with pytest.raises(SystemExit, match=message):
            export(tmp_path, *arguments)
