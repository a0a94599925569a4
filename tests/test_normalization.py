import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X, TD3XPolicy
from sb3_td3x.algorithm.reward_scale import RewardScale
from sb3_td3x.observations.normalizer import Normalizer
from tests.support import Ledger, Spaces, assert_train_alike, feed, observation_spaces, same_weights, small, vector

NORMALIZED = {"policy_kwargs": {"normalize_observations": True}}


def test_values_worked_by_hand():
    normalizer = Normalizer(spaces.Box(-np.inf, np.inf, (3,)))
    assert normalizer(torch.tensor([[1.0, 2, 30]])).tolist() == [[1, 2, 10]]
    normalizer.update(np.array([[1.0, 0.1, 0], [5, 0.1, 1]]))  # Means 3, 0.1 and 0.5; deviations 2, 0 and 0.5.
    assert normalizer(torch.tensor([[4.0, 0.1, -99], [3, 0.2, 2]])).tolist() == [[0.5, 0, -10], [0, 0, 3]]


@given(cuts=st.lists(st.integers(1, 70_000), max_size=4), mean=st.floats(-1e3, 1e3), unit=st.floats(1e-6, 1e6))
def test_statistics_do_not_depend_on_the_batches_or_the_units(cuts, mean, unit):
    values = (np.random.default_rng(0).normal(mean, 1, (70_000, 2)) * unit).astype(np.float32)
    normalizer = Normalizer(spaces.Box(-np.inf, np.inf, (2,)))
    for batch in np.split(values, sorted(cuts)):
        normalizer.update(batch)
    found = normalizer(torch.from_numpy(values)).double()
    np.testing.assert_allclose([found.mean(0), found.std(0)], [[0, 0], [1, 1]], atol=1e-4)


def test_value_that_never_varied_in_training_does_not_move_the_action():
    model = small(Ledger(name=7.3), **NORMALIZED).learn(30)
    assert model.predict(np.array([7.3, 2, 3]))[0] == model.predict(np.array([7.31, 2, 3]))[0]
    model.set_env(Ledger(name=7.31))
    assert model.learn(1).predict(np.array([7.3, 2, 3]))[0] != model.predict(np.array([7.31, 2, 3]))[0]


def test_images_and_discrete_parts_are_left_alone():
    space = spaces.Dict(a=spaces.Box(0, 255, (3, 36, 36), np.uint8), b=spaces.Box(5, 9, (2,)), c=spaces.Discrete(3))
    model = small(Spaces(space), **NORMALIZED).learn(12)
    assert list(model.policy.normalizer.shapes) == ["b"]
    assert small(Spaces(spaces.Discrete(3)), **NORMALIZED).learn(12).policy.normalizer is None


@pytest.mark.parametrize("n_envs", [1, 2])
def test_each_stored_observation_is_counted_once(n_envs):
    envs = [Ledger(name) for name in range(n_envs)]
    normalizer = small(vector(*envs), **NORMALIZED).learn(14).learn(6).policy.normalizer
    seen = np.array([step[0] for env in envs for step in env.served])
    np.testing.assert_allclose(normalizer.mean, seen.mean(0), rtol=1e-6)
    np.testing.assert_allclose(normalizer.scale[1:], 1 / seen.std(0)[1:], rtol=1e-6)


def test_it_counts_what_vec_normalize_gives_the_policy():
    model = small(VecNormalize(vector(Spaces(spaces.Box(100, 101, (2,))))), **NORMALIZED).learn(30)
    assert model.policy.normalizer.mean.abs().max() < 1


@given(space=observation_spaces, size=st.integers(1, 40))
def test_both_engines_train_and_predict_alike(space, size):
    models = [small(Spaces(copy.deepcopy(space)), engine=name, **NORMALIZED) for name in ("compiled", "autograd")]
    for model in models:
        model.learn(9)
        model.policy.normalizer.scale.mul_(20)  # So that some values are clipped.
        feed(model, size)
    assert_train_alike(*models, updates=4, size=size)
    probe = space.sample()
    np.testing.assert_allclose(models[0].predict(probe)[0], models[0].policy.predict(probe)[0], atol=1e-5)


def test_units_of_the_observations_do_not_change_a_run():
    class Scaled(Ledger):
        def look(self):
            return super().look() * 1024

    plain, scaled = (small(kind(), **NORMALIZED).learn(40) for kind in (Ledger, Scaled))
    assert same_weights(plain, scaled)


EDITS = {
    "in place": lambda policy: policy.normalizer.mean.add_(1),
    "replaced": lambda policy: setattr(policy.normalizer, "mean", torch.ones(3)),
    "data replaced": lambda policy: setattr(policy.normalizer.scale, "data", torch.ones(3)),
    "shared memory": lambda policy: policy.share_memory().normalizer.mean.add_(1),
    "hook": lambda policy: policy.normalizer.register_forward_hook(lambda _m, _i, out: -out),
}


@pytest.mark.parametrize("name", EDITS)
def test_predict_sees_edits_to_the_statistics(name):
    model, probe = small(**NORMALIZED).learn(20), np.float32([0.5, 0.1, 0.3])
    before = model.predict(probe)[0]
    EDITS[name](model.policy)
    assert model.predict(probe)[0] == pytest.approx(model.policy.predict(probe)[0], abs=1e-5)
    assert model.predict(probe)[0] != pytest.approx(before, abs=1e-5)


def test_statistics_travel_with_the_model_and_with_the_policy(tmp_path):
    model, probe = small(**NORMALIZED).learn(20), np.float32([0.5, 0.1, 3])
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    for twin in (TD3X.load(tmp_path / "model"), TD3XPolicy.load(tmp_path / "policy"), copy.deepcopy(model)):
        assert twin.predict(probe)[0] == pytest.approx(model.predict(probe)[0], abs=1e-6)


@pytest.mark.parametrize("then", [lambda model: model.train(1), lambda model: model.learn(0)])
def test_new_model_takes_its_statistics_from_a_loaded_buffer(then):
    old, new, file = small(**NORMALIZED).learn(20), small(**NORMALIZED), io.BytesIO()
    old.save_replay_buffer(file)
    new.load_replay_buffer(io.BytesIO(file.getvalue()))
    then(new)
    torch.testing.assert_close(new.policy.normalizer.state_dict(), old.policy.normalizer.state_dict())


def test_users_own_module_named_normalizer_is_left_alone():
    class Policy(TD3XPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.normalizer = torch.nn.Identity()

    assert same_weights(*(small(policy=kind, engine="autograd").learn(20) for kind in (Policy, TD3XPolicy)))


def test_reward_scale_worked_by_hand():
    scale = RewardScale()
    assert scale.count_and_apply(np.zeros(2), np.zeros(2), n_steps=2).tolist() == [0, 0]
    # For each step, the squares are 0, 0, 36 and 64. Their mean is 5 ** 2.
    assert scale.count_and_apply(np.array([12.0, -16]), np.zeros(2), n_steps=2).tolist() == [2.4, -3.2]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([3, 4, 0, 0], 2.5),  # The root mean square, as if nothing terminated.
        ([-100, 3, 4, 0], 5),  # Twice that of the running rewards.
        ([-100, 0.03, 0.04, 0], 0.25),  # So that the final one is 400.
        ([100, 0, 0, 0], 0.25),
    ],
)
def test_large_final_reward_does_not_drown_the_running_ones(kind, rewards, expected):
    scale = RewardScale()
    scale.count_and_apply(kind(rewards), kind([1.0, 0, 0, 0]), n_steps=1)
    assert scale.value == pytest.approx(expected)


@given(
    rows=st.lists(st.tuples(st.integers(-1000, 1000), st.booleans()), min_size=1, max_size=20),
    unit=st.sampled_from([2.0**-20, 2.0**20]),
)
def test_scaled_rewards_are_bounded_and_have_no_units(rows, unit):
    rewards, terminated = np.array(rows, np.float64).T
    scaled, in_units = (RewardScale().count_and_apply(rewards * each, terminated, 1) for each in (1, unit))
    np.testing.assert_allclose(scaled, in_units)
    assert abs(scaled).max() < 400.001


@pytest.mark.parametrize("buffer", [None, ReplayBuffer])
def test_fall_is_left_out_of_a_models_scale_and_a_saved_models(buffer, tmp_path):
    env = gym.wrappers.TransformReward(gym.make("InvertedPendulum-v5"), lambda alive: 0.01 if alive else -100)
    model = small(env, normalize_rewards=True, replay_buffer_class=buffer).learn(100)
    model.save(tmp_path / "model")
    assert model.reward_scale == TD3X.load(tmp_path / "model").reward_scale == 0.25


@pytest.mark.parametrize(("setting", "places"), [(True, [1, 4]), ("first", [1])])
def test_layer_norm_bounds_the_critics_far_from_the_data(engine, setting, places, tmp_path):
    policy_kwargs = {"critic_layer_norm": setting, "net_arch": [16, 12]}
    small(engine=engine, policy_kwargs=policy_kwargs).learn(14).save(tmp_path / "model")
    model = TD3X.load(tmp_path / "model")
    assert model.engine_name == engine
    for critic in (model.critic, model.critic_target):
        assert [place for place, layer in enumerate(critic.qf1) if type(layer) is torch.nn.LayerNorm] == places
        far, farther = (critic(torch.full((1, 3), size), torch.full((1, 1), size)) for size in (1e5, 1e7))
        torch.testing.assert_close(far, farther, rtol=0, atol=1e-3)
