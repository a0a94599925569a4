"""The frozen files of format 1 and of SB3. ``tests/data/README.md`` says how they were made."""

import numpy as np
import pytest
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_td3x import TD3X
from tests import resumable
from tests.data.format1 import write
from tests.data.format1.runs import RUNS, facts
from tests.support import ROOT, exported, same_weights, stored

DATA = ROOT / "tests/data/format1"
AGAIN = {name: write.FROM_MAIN[name] for name in ("lambda", "closure", "extractor", "own_buffer", "sb3_lambda")}
# The first env has a generator of its own. The second's observations were not stored, so a replay could not be checked.
INEXACT = ["her", "stacked"]
CHECKPOINTS = [name for name in RUNS if not name.startswith("sb3") and name not in INEXACT]
pytestmark = pytest.mark.filterwarnings("error:The resumed run", "ignore:The environment is already wrapped")


def assert_whole(model, name):
    found = facts(model)
    with np.load(DATA / name / "expected.npz") as expected:
        assert found.keys() == expected.keys() - {"later"}
        for key, value in found.items():
            if key == "actions":
                np.testing.assert_allclose(value, expected[key], atol=1e-5)
            elif key != "statistics" or model.preprocessing.normalizers[0].returns is not None:
                np.testing.assert_array_equal(value, expected[key], key)
            else:  # A model's zip has the observations' statistics alone, with epsilon in the variance.
                np.testing.assert_allclose(value[:-2], expected[key][:-2], atol=1e-7)


@pytest.mark.parametrize("name", RUNS)
def test_model_and_buffer_open_whole(name):
    path = DATA / name / ("checkpoint.zip" if name == "cnn" else "model.zip")
    model = TD3X.load(path, RUNS[name][0](), **AGAIN.get(name, {}))
    model.load_replay_buffer(DATA / name / "buffer.pkl", truncate_last_traj=False)
    assert_whole(model, name)
    assert model.learn(20)._n_updates > 16


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_opens_whole_and_carries_on_as_its_run_did(tmp_path, name):
    model = TD3X.load_checkpoint(DATA / name / "checkpoint.zip", RUNS[name][0](), **AGAIN.get(name, {}))
    assert_whole(model, name)
    model.save_checkpoint(tmp_path / "run")  # Format 2 then holds all of it.
    for one in (model, TD3X.load_checkpoint(tmp_path / "run", RUNS[name][0]())):
        assert_whole(one, name)
        one.learn(6, reset_num_timesteps=False)
        np.testing.assert_allclose(facts(one)["actions"], np.load(DATA / name / "expected.npz")["later"], atol=2e-5)


@pytest.mark.parametrize("name", INEXACT)
def test_checkpoint_whose_episode_cannot_be_replayed_opens_whole_and_says_so(name):
    env = RUNS[name][0]()
    env.seed(0)  # Four random bits could match by chance.
    env.reset()
    model = TD3X.load_checkpoint(DATA / name / "checkpoint.zip", env)
    assert_whole(model, name)
    with pytest.warns(UserWarning, match="not exact, and begins new episodes"):
        model.learn(6, reset_num_timesteps=False)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", AGAIN)
def test_bytecode_of_another_python_is_refused_by_its_field(name, trust):
    for open_file, file in ((TD3X.load, "model.zip"), (TD3X.load_checkpoint, "checkpoint.zip")):
        given = {}
        for field in sorted(AGAIN[name]) if (DATA / name / file).exists() else ():
            with pytest.raises(ValueError, match=rf"{file}, {field} is .*load\(path, {field}=") as error:
                open_file(DATA / name / file, trust=trust, **given)
            assert ("code from Python 3.11" if trust else "trust=True") in str(error.value)
            given[field] = AGAIN[name][field]


@pytest.mark.parametrize("trust", [False, True])
def test_buffer_of_a_class_from_main_needs_that_class(trust):
    model = TD3X.load(DATA / "own_buffer/model.zip", replay_buffer_class=ReplayBuffer)
    with pytest.raises(ValueError, match=r"buffer\.pkl, replay_buffer is .*replay_buffer_class"):
        model.load_replay_buffer(DATA / "own_buffer/buffer.pkl", trust=trust)


def test_earliest_files_open_whole_and_carry_on_their_episode():
    folder = DATA / "first"
    expected = np.load(folder / "expected.npz")
    resumed = TD3X.load_checkpoint(folder / "checkpoint.zip", env=resumable.make_env())
    loaded = TD3X.load(folder / "model.zip", env=resumable.make_env())
    loaded.load_replay_buffer(folder / "buffer.pkl")
    np.testing.assert_array_equal(resumed.env.obs_rms.mean, expected["mean"])
    loaded.env.obs_rms, loaded.env.ret_rms = resumed.env.obs_rms, resumed.env.ret_rms
    for model in (resumed, loaded):
        np.testing.assert_array_equal(model.policy.parameters_to_vector(), expected["weights"])
        np.testing.assert_allclose(stored(model), expected["rows"], rtol=1e-6)
        assert (model.num_timesteps, model._n_updates, model.n_steps) == (30, 20, 3)
        model.train(1, 8)
        assert {int(state["step"]) for state in model.critic.optimizer.state.values()} == {21}
    assert same_weights(loaded, resumed)
    buffer = resumed.learn(5, reset_num_timesteps=False).replay_buffer
    assert buffer.size() == 35
    assert buffer.continues[:34].all()
    np.testing.assert_array_equal(buffer.observations[30], buffer.next_observations[29])


def test_options_open_whole(tmp_path):
    model = TD3X.load_checkpoint(DATA / "first/options.zip")
    model.export(tmp_path / "policy.pt2")  # It needs both normalisers.
    assert exported(tmp_path / "policy.pt2")(np.float32([[0.6, -0.8, 1.5]])).item() == pytest.approx(0.37027, abs=1e-4)
    noise = model._state.explorer.state_dict()["last_noise"]
    state = (model.reward_scale, model.replay_buffer.priorities.sum(), noise.item())
    assert state == pytest.approx((0.1404565, 51.6145, 0.12003994))
    assert model.exploration_noise(0.5) == pytest.approx(0.15)
