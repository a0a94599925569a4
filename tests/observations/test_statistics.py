"""The statistics that a policy was trained on have one owner."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X
from tests.support import same_weights, small


def normalized(seed=0, kind=VecNormalize):
    return kind(make_vec_env("Pendulum-v1", seed=seed))


def recorded_mean(model):
    return model.preprocessing.scalings()[0].mean


@pytest.fixture
def trained(tmp_path):
    model = small(normalized()).learn(30)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    return model


@pytest.mark.parametrize("way", ["load", "set_env"])
def test_blank_wrapper_receives_them_and_cannot_change_the_record(tmp_path, trained, way):
    env, mean = normalized(1), trained.env.obs_rms.mean.copy()
    model = TD3X.load(tmp_path / "model", env) if way == "load" else trained
    model.set_env(env)
    np.testing.assert_array_equal(env.obs_rms.mean, mean)
    assert env.ret_rms.var == TD3X.load(tmp_path / "model").preprocessing.normalizers[0].returns.var
    env.reset()
    env.step(np.ones((1, 1)))
    model.save(tmp_path / "again")
    np.testing.assert_array_equal(recorded_mean(TD3X.load(tmp_path / "again")), mean)


def test_they_come_with_the_weights_of_a_file(tmp_path, trained):
    model = small(normalized(1))
    model.set_parameters(tmp_path / "model")
    for mean in (recorded_mean(model), model.env.obs_rms.mean):
        np.testing.assert_array_equal(mean, trained.env.obs_rms.mean)


def test_wrapper_with_its_own_keeps_them_and_takes_over_once_the_policy_trains(tmp_path, trained):
    env = normalized(1)
    env.reset()
    for _ in range(5):
        env.step(np.ones((1, 1)))
    own = env.obs_rms.mean.copy()
    model = TD3X.load(tmp_path / "model", env)
    np.testing.assert_array_equal(env.obs_rms.mean, own)
    np.testing.assert_array_equal(recorded_mean(model), trained.env.obs_rms.mean)
    np.testing.assert_array_equal(recorded_mean(model.learn(12)), env.obs_rms.mean)


def test_training_without_the_wrapper_is_refused(tmp_path, trained):
    model = TD3X.load(tmp_path / "model", "Pendulum-v1")
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        model.learn(12)
    assert same_weights(model, trained)


def test_training_without_an_env_normalises_as_before(tmp_path, trained):
    model = TD3X.load(tmp_path / "model")
    model.load_replay_buffer(tmp_path / "buffer")
    for one in (model, trained):
        one.train(4, 8)
    assert same_weights(model, trained)


def test_subclass_that_normalises_in_its_own_way_is_not_guessed_at(tmp_path):
    class Squashing(VecNormalize):
        def _normalize_obs(self, observations, running):
            return np.tanh(super()._normalize_obs(observations, running))

    small(normalized(kind=Squashing)).learn(12).save_checkpoint(tmp_path / "run")
    model = TD3X.load_checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match="Squashing"):
        model.export(tmp_path / "policy.pt2")
    with pytest.raises(ValueError, match="VecNormalize"):
        model.train(1)


def test_gymnasiums_wrappers_receive_theirs(tmp_path):
    def make_env():
        return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")))

    old, new = make_env(), make_env()
    small(old).learn(20).save(tmp_path / "model")
    TD3X.load(tmp_path / "model", new)
    np.testing.assert_array_equal(new.env.obs_rms.var, old.env.obs_rms.var)
    assert new.return_rms.var == old.return_rms.var


def test_compiled_policy_still_feeds_its_normaliser():
    plain = small(policy_kwargs={"normalize_observations": True}, engine="autograd")
    wrapped = copy.deepcopy(plain)
    wrapped.policy = torch.compile(wrapped.policy, backend="eager")
    probe = np.float32([0.6, -0.8, 3])
    before = plain.predict(probe)[0]
    assert wrapped.learn(9).predict(probe)[0] == plain.learn(9).predict(probe)[0] != before
