import sys

import numpy as np
import pytest
from gymnasium import spaces

from tests.support import Ledger, as_log, assert_same_rows, logged, returns, small, stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # It asks for an author and the like.


@pytest.fixture
def make_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(*envs):
        episodes = []
        for env in envs:
            steps = logged(env, env.length)
            observations = as_log([*steps, (steps[-1][3], *steps[-1][1:])])[0]
            _, actions, rewards, _, terminations, truncations = as_log(steps)
            flags = {"terminations": terminations, "truncations": truncations}
            episodes.append(EpisodeBuffer(observations=observations, actions=actions, rewards=rewards, **flags))
        space = {"observation_space": envs[0].observation_space, "action_space": envs[0].action_space}
        return minari.create_dataset_from_buffers("ledger/small-v0", episodes, **space)

    return make


@pytest.mark.parametrize(("as_dict", "by_id"), [(False, True), (True, False)])
def test_episodes_are_stored_whole(make_dataset, as_dict, by_id):
    envs = [Ledger(name, length=3 + name, terminates=name == 1, as_dict=as_dict) for name in range(3)]
    dataset, model = make_dataset(*envs), small(Ledger(as_dict=as_dict), n_steps=3)
    model.add_minari_dataset(dataset.id if by_id else dataset)
    assert_same_rows(stored(model), [row for env in envs for row in returns(env.served, n_steps=3)])


def test_dataset_that_does_not_fit_is_refused(make_dataset):
    dataset = make_dataset(Ledger())
    with pytest.raises(ValueError, match="action space"):
        small(Ledger(action_space=spaces.Box(-2, 2, (1,)))).add_minari_dataset(dataset)
    with pytest.raises(ValueError, match="5 rows"):
        small(Ledger(), buffer_size=4).add_minari_dataset(dataset)
    with pytest.raises(ValueError, match="no episodes"):
        small(Ledger()).add_minari_dataset(dataset.filter_episodes(lambda _: False))
    with pytest.raises(FileNotFoundError, match="not found locally"):
        small(Ledger()).add_minari_dataset("ledger/other-v0")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (0, np.nan, r"observations must be finite.*nan in row 2, index \[0\]"),
        (1, 3.0, r"actions must be finite and inside.*3.0 in row 2"),
        (2, np.inf, r"rewards must be finite.*inf in row 2"),
    ],
)
def test_fault_is_named_with_its_field_and_episode(make_dataset, field, value, message):
    class Faulty(Ledger):
        def step(self, action):
            outcome = super().step(action)
            if self.time == 3:
                step = list(self.served[-1])
                step[field] = np.full_like(step[field], value)
                self.served[-1] = tuple(step)
            return outcome

    model = small(Ledger())
    with pytest.raises(ValueError, match=f"^In episode 1 of the dataset, {message}"):
        model.add_minari_dataset(make_dataset(Ledger(0), Faulty(1), Ledger(2)))
    assert model.replay_buffer.size() == 0


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r"^minari is not installed. Run: pip install 'sb3-td3x\[minari\]'$"):
        small().add_minari_dataset("ledger/small-v0")
