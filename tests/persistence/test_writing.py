"""No save replaces good data with worse."""

import numpy as np
import pytest
import torch

from sb3_td3x import TD3X
from tests.support import same_weights, small

DAMAGE = {
    "weight": lambda model: model.actor.mu[0].bias.data.fill_(np.nan),
    "huge target": lambda model: model.critic_target.qf1[0].weight.data.fill_(1e30),
    "normaliser": lambda model: model.policy.normalizer.mean.fill_(np.nan),
    "moment": lambda model: next(iter(model.critic.optimizer.state.values()))["exp_avg_sq"].fill_(np.inf),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("method", ["save", "save_checkpoint"])
def test_diverged_model_replaces_no_file_but_can_be_kept_for_study(tmp_path, method, damage):
    model = small(policy_kwargs={"normalize_observations": True}).learn(14)
    getattr(model, method)(good := tmp_path / "good.zip")
    before = good.read_bytes()
    DAMAGE[damage](model)
    with pytest.raises(ValueError, match=r"diverged, so .*good\.zip was left"):
        getattr(model, method)(good)
    assert good.read_bytes() == before
    getattr(model, method)(tmp_path / "bad.zip")
    found = TD3X.load(tmp_path / "bad.zip").policy.state_dict()
    torch.testing.assert_close(found, model.policy.state_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["run", "run.zip"])
def test_save_over_a_checkpoint_writes_a_checkpoint(tmp_path, name):
    model = small().learn(12)
    model.save_checkpoint(tmp_path / name)
    model.learn(5, reset_num_timesteps=False).save(tmp_path / name)
    saved = TD3X.load_checkpoint(tmp_path / name)
    assert saved.replay_buffer.size() == 17
    assert same_weights(saved, model)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("method", ["save", "save_checkpoint", "save_replay_buffer"])
def test_model_loaded_without_its_buffer_does_not_empty_the_checkpoint(tmp_path, method, steps):
    small().learn(12).save_checkpoint(path := tmp_path / "run.zip")
    with pytest.raises(ValueError, match="holds a replay buffer that this model was loaded without"):
        getattr(TD3X.load(path, "Pendulum-v1").learn(steps), method)(path)
    assert TD3X.load_checkpoint(path).replay_buffer.size() == 12


def test_loaded_model_does_not_empty_a_saved_buffer(tmp_path):
    model = small().learn(12)
    model.save(tmp_path / "run")
    model.save_replay_buffer(tmp_path / "run")
    model = TD3X.load(tmp_path / "run")
    with pytest.raises(ValueError, match="was left as it was"):
        model.save_replay_buffer(tmp_path / "run")
    model.load_replay_buffer(tmp_path / "run")
    model.save_replay_buffer(tmp_path / "run")
    assert model.replay_buffer.size() == 12


def test_buffer_does_not_take_the_place_of_a_checkpoint_or_a_model(tmp_path):
    model = small().learn(12)
    for method in ("save", "save_checkpoint"):
        getattr(model, method)(path := tmp_path / f"{method}.zip")
        with pytest.raises(ValueError, match="was left as it was"):
            model.save_replay_buffer(path)
        assert same_weights(TD3X.load(path), model)
