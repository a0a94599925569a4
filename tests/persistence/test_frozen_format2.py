"""The frozen files of format 2. ``tests/data/README.md`` says how they were made."""

import numpy as np
import pytest

from sb3_td3x import TD3X
from tests.data.format1.runs import facts
from tests.data.format2.runs import RUNS
from tests.support import ROOT

DATA = ROOT / "tests/data/format2"
pytestmark = pytest.mark.filterwarnings("error:The resumed run", "ignore:The environment is already wrapped")


def assert_whole(model, name):
    found, expected = facts(model), dict(np.load(DATA / name / "expected.npz"))
    np.testing.assert_allclose(found.pop("actions"), expected["actions"], atol=1e-5)
    np.testing.assert_equal(found, {key: expected[key] for key in expected.keys() - {"actions", "later"}})


@pytest.mark.parametrize("name", RUNS)
def test_model_buffer_and_checkpoint_open_whole(name):
    model = TD3X.load(DATA / name / "model.zip", RUNS[name][0]())
    model.load_replay_buffer(DATA / name / "buffer.pkl", truncate_last_traj=False)
    assert_whole(model, name)
    assert_whole(TD3X.load_checkpoint(DATA / name / "checkpoint.zip", RUNS[name][0]()), name)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "her"])  # That env has a generator of its own.
def test_checkpoint_carries_on_as_its_run_did(name):
    model = TD3X.load_checkpoint(DATA / name / "checkpoint.zip", RUNS[name][0]()).learn(6, reset_num_timesteps=False)
    np.testing.assert_allclose(facts(model)["actions"], np.load(DATA / name / "expected.npz")["later"], atol=2e-5)
