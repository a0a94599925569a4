import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import TD3, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise

from sb3_td3x import TD3X
from tests.support import At, Ledger, Spaces, assert_same_rows, returns, same_weights, small, stored, vector


def hold_actor_at(model, output):
    model.learning_rate = 0.0
    with torch.no_grad():
        model.actor.mu[-2].weight.zero_()
        model.actor.mu[-2].bias.fill_(output)
    return model


def actions(env, start=0):
    return np.array([action for _, action, *_ in env.served[start:]])


@pytest.mark.parametrize(
    ("noise", "deviation"),
    [
        ({}, 0.1),
        ({"exploration_noise": 0.25}, 0.25),
        ({"exploration_noise": 0}, 0),
        ({"exploration_noise": "auto"}, 0.4 / 5**0.5),
    ],
)
def test_exploration_noise_is_gaussian_on_the_scaled_action(noise, deviation):
    env = Ledger(action_space=spaces.Box(0, 20, (5,)))
    hold_actor_at(small(env, learning_starts=0, gradient_steps=0, **noise), 0).learn(400)
    assert actions(env).mean() == pytest.approx(10, abs=0.2)
    assert actions(env).std() == pytest.approx(10 * deviation, rel=0.06)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_auto_noise_has_lulls_which_the_envs_take_in_turn(n_envs):
    envs = [Ledger(name, action_space=spaces.Box(-1, 1, (2, 2))) for name in range(n_envs)]
    settings = {"learning_starts": 0, "gradient_steps": 0, "exploration_noise": "auto"}
    hold_actor_at(small(vector(*envs), **settings), 0).learn(1480 * n_envs)
    deviations = [actions(env).reshape(4, -1).std(axis=1) for env in envs]
    expected = [[0.2, 0.2, 0.025, 0.2], [0.2, 0.025, 0.2, 0.2], [0.025, 0.2, 0.2, 0.025]]
    np.testing.assert_allclose(deviations, expected[:n_envs], rtol=0.08)


def test_correlated_noise_keeps_its_size_and_is_each_envs_own():
    envs = [Ledger(name) for name in range(2)]
    settings = {"learning_starts": 0, "gradient_steps": 0, "exploration_correlation": 0.7}
    hold_actor_at(small(vector(*envs), **settings), 0).learn(6000)
    first, second = np.array([[step[1].item() for step in env.served] for env in envs])
    assert first.std() == pytest.approx(0.1, rel=0.08)
    assert np.corrcoef(first[1:], first[:-1])[0, 1] == pytest.approx(0.7, abs=0.04)
    assert np.corrcoef(first, second)[0, 1] == pytest.approx(0, abs=0.08)


def test_exploration_noise_follows_its_schedule():
    env = Ledger()
    hold_actor_at(small(env, learning_starts=0, exploration_noise=lambda left: 0.1 * (left > 0.5)), 0).learn(20)
    assert (actions(env)[:, 0] != 0).tolist() == [True] * 10 + [False] * 10


def test_action_noise_replaces_the_default_noise():
    env = Ledger()
    hold_actor_at(small(env, learning_starts=0, action_noise=NormalActionNoise([0.25], [0])), 0).learn(9)
    assert (actions(env) == 0.25).all()


def test_warm_up_is_uniform_and_as_long_as_sb3s():
    env = Ledger()
    model = hold_actor_at(small(env, learning_starts=300, exploration_noise=0), 0).learn(310)
    assert (actions(env)[:300].std(), np.count_nonzero(actions(env))) == (pytest.approx(3**-0.5, rel=0.1), 300)
    assert model._n_updates == small(Ledger(), algo=TD3, learning_starts=300).learn(310)._n_updates == 10


def test_warm_up_ends_although_the_buffer_is_smaller():
    assert small(Ledger(), buffer_size=5, learning_starts=20).learn(23)._n_updates == 3


@pytest.mark.parametrize(("size", "updates"), [(400, 11), (12, 19)])
def test_trained_model_acts_at_once_and_updates_when_its_buffer_is_ready(tmp_path, size, updates):
    hold_actor_at(small(Ledger()).learn(12), 0).save(tmp_path / "model")
    env = Ledger()
    model = TD3X.load(tmp_path / "model", env, learning_starts=20, buffer_size=size, exploration_noise=0).learn(30)
    assert not actions(env).any()
    assert model._n_updates == 2 + updates


def test_trained_parameters_also_end_the_warm_up():
    env, model = Ledger(), hold_actor_at(small(Ledger()).learn(12), 0)
    fresh = small(env, exploration_noise=0, learning_rate=0.0)
    fresh.set_parameters(model.get_parameters())
    fresh.learn(5)
    assert not actions(env).any()


def test_second_learn_goes_on_updating():
    assert small(Ledger()).learn(15).learn(5)._n_updates == 10


@pytest.mark.parametrize("noisy", [False, True])
@given(first=st.integers(1, 29))
def test_two_calls_equal_one(noisy, first):
    def build():
        return small(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)) if noisy else None)

    assert same_weights(build().learn(first).learn(30 - first, reset_num_timesteps=False), build().learn(30))


def test_other_models_and_global_draws_do_not_disturb_a_run(tmp_path):
    def disturb(model):
        small(seed=5).learn(12).save(tmp_path / "other")
        TD3X.load(tmp_path / "other")
        model.replay_buffer.sample(4)
        model.action_space.sample()

    assert same_weights(small().learn(30, At(15, disturb)), small().learn(30))


@given(
    bounds=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=2, max_size=2).map(sorted),
    shape=st.sampled_from([(), (1,), (3,), (2, 2)]),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    output=st.sampled_from([-50.0, 0.3, 50.0]),
)
def test_every_action_lies_inside_any_finite_box(bounds, shape, dtype, output):
    largest = float(np.finfo(dtype).max)
    low, high = (
        np.full(shape, bound / float(np.finfo(np.float32).max) * largest if abs(bound) > 6e4 else bound, dtype)
        for bound in bounds
    )
    env = Spaces(spaces.Box(0, 1, (2,)), spaces.Box(np.minimum(low, high), np.maximum(low, high), shape, dtype))
    model = hold_actor_at(small(env), output).learn(14)
    predictions = [predictor.predict(np.ones(2))[0] for predictor in (model, model.policy, model.actor)]
    assert all(env.action_space.contains(np.asarray(action)) for action in env.actions + predictions)
    assert (np.abs(model.replay_buffer.actions) <= 1).all()


def test_her_waits_for_an_episode_and_never_joins_two():
    env = Ledger(length=12, as_dict=True)
    model = small(env, replay_buffer_class=HerReplayBuffer, learning_starts=2).learn(11)
    assert model._n_updates == 0
    model.learn(4, reset_num_timesteps=False).learn(30)
    batch = model.replay_buffer.sample(500)
    assert model._n_updates == 34
    assert torch.equal(batch.observations["observation"][:, 1], batch.observations["desired_goal"][:, 1])


def test_sb3s_own_n_step_buffer_is_told_of_a_reset():
    options = {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3}}
    batch = small(Ledger(length=50), **options).learn(6).learn(6).replay_buffer.sample(300)
    assert torch.equal(batch.observations[:, 1], batch.next_observations[:, 1])
    assert not batch.dones.any()


def test_n_step_returns_stop_at_a_reset_that_the_observations_hide():
    env = Spaces(spaces.Box(0, 0, (3,)))
    model = small(env, n_steps=3, gamma=1).learn(3).learn(2)
    assert [row[5] for row in stored(model)] == [3, 2, 1, 2, 1]


def test_callbacks_see_sb3s_locals_and_can_edit_rewards():
    class Shaper(BaseCallback):
        def _on_step(self):
            self.locals["rewards"][:] = 7
            return True

    shapers = {algo: Shaper() for algo in (TD3X, TD3)}
    models = [small(Ledger(), algo=algo).learn(12, shaper) for algo, shaper in shapers.items()]
    assert shapers[TD3].locals.keys() - shapers[TD3X].locals.keys() <= {"idx", "done", "__class__"}
    assert (models[0].replay_buffer.rewards[:12] == 7).all()


def test_callback_can_swap_the_env():
    old, new = Ledger(0), Ledger(1)
    model = small(old, n_steps=3).learn(14, At(7, lambda model: model.set_env(new)))
    assert len(new.served) == 7
    assert_same_rows(stored(model), returns(old.served, n_steps=3) + returns(new.served, n_steps=3))


@pytest.mark.parametrize(
    ("settings", "n_envs", "updates"),
    [
        ({"gradient_steps": -1, "train_freq": 2}, 4, 40),
        ({"gradient_steps": -3}, 4, 120),
        ({"train_freq": (2, "episode"), "gradient_steps": 3}, 1, 12),
    ],
)
def test_number_of_updates(settings, n_envs, updates):
    assert small(vector(*map(Ledger, range(n_envs))), learning_starts=0, **settings).learn(40)._n_updates == updates


def test_with_a_half_life_learning_in_pieces_is_learning_at_once():
    schedules = {"learning_rate": lambda left: 0.01 * left, "exploration_noise": lambda left: left}
    whole, pieces = (small(Ledger(), schedule_half_life=10, **schedules) for _ in range(2))
    for _ in range(4):
        pieces.learn(10, reset_num_timesteps=False)
    assert same_weights(pieces, whole.learn(40))
    assert pieces.learn(1).actor.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 10 / (10 + 30))


def test_recency_bias_follows_its_schedule():
    late, never, always = (small(Ledger(), recency_bias=bias) for bias in (lambda left: 9.0 * (left < 0.5), 0, 9))
    for model in (never, always):
        model.learn(40, At(21, lambda model: setattr(model, "recency_bias", 9)))
    assert same_weights(late.learn(40), never)
    assert not same_weights(late, always)


def test_schedules_stay_in_range_when_the_last_rollout_overshoots():
    seen = []
    small(Ledger(), learning_rate=lambda left: seen.append(left) or 1e-3 * left, train_freq=8).learn(20)
    assert (min(seen), max(seen)) == (0, 1)
