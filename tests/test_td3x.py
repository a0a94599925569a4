import copy
import io
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import DDPG, TD3, HerReplayBuffer
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.td3.policies import TD3Policy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_td3x import TD3X, MlpPolicy
from tests.support import Ledger, assert_same_rows, returns, same_weights, small, stored, vector, weights


def reloaded(model, *arguments, **options):
    file = io.BytesIO()
    model.save(file)
    return TD3X.load(file, *arguments, **options)


def test_learns_to_balance_the_pendulum():
    model = TD3X("MlpPolicy", "Pendulum-v1", gamma=0.98, policy_kwargs={"net_arch": [64, 64]}, seed=0).learn(15_000)
    assert model.engine_name == "compiled"
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", 10, seed=1), n_eval_episodes=10)[0] > -300


def test_same_seed_gives_sb3s_first_weights_under_the_same_keys():
    ours, theirs = small().policy.state_dict(), small(algo=TD3).policy.state_dict()
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_each_optimiser_follows_its_own_rate():
    def rates():
        model.train(1)
        return [network.optimizer.param_groups[0]["lr"] for network in (model.actor, model.critic)]

    model = small(learning_rate=0.01, critic_learning_rate=lambda left: 0.5 + left).learn(10)
    assert rates() == [0.01, 0.5]
    model.learning_rate, model.critic_learning_rate = 0.02, None
    assert rates() == [0.02, 0.02]


def test_tensorboard_gets_sb3s_keys(tmp_path):
    keys = []
    for algo in (TD3X, TD3):
        small(Ledger(), algo=algo, tensorboard_log=tmp_path / algo.__name__).learn(40, progress_bar=True)
        keys.append(set(EventAccumulator(str(tmp_path / algo.__name__ / "TD3_1")).Reload().Tags()["scalars"]))
    assert keys[0] >= keys[1] > {"train/actor_loss"}


def test_diverged_loss_stops_training(engine):
    model = small(engine=engine).learn(12)
    model.critic.qf0[-1].bias.data.fill_(1e30)
    with pytest.raises(ValueError, match="diverged: the critic loss is inf at update 3"):
        model.learn(5, reset_num_timesteps=False)


def test_diverged_actor_never_reaches_the_env():
    env = Ledger()
    model = small(env).learn(12)
    model.actor.mu[0].bias.data.fill_(np.nan)
    with pytest.raises(ValueError, match="NaN"):
        model.learn(5)
    assert len(env.served) == 12


def test_env_and_buffer_can_be_deleted_to_free_memory():
    model = small().learn(12)
    del model.env, model.replay_buffer
    assert (model.env, model.replay_buffer.size()) == (None, 0)


def test_training_without_data_says_so():
    with pytest.raises(ValueError, match="empty"):
        small().train(1)


@pytest.mark.parametrize("algo", [TD3X, TD3, DDPG])
def test_saved_model_and_buffer_carry_on_compiled(tmp_path, algo):
    env = Ledger()
    original = small(env, algo=algo, n_steps=3, action_noise=NormalActionNoise(np.zeros(1), np.ones(1))).learn(20)
    original.save(tmp_path / "model")
    original.save_replay_buffer(tmp_path / "buffer")
    model = TD3X.load(tmp_path / "model", gamma=0.5)
    torch.testing.assert_close(model.policy.state_dict(), original.policy.state_dict(), rtol=0, atol=0)
    model.load_replay_buffer(tmp_path / "buffer")
    model.train(4, 8)
    assert_same_rows(stored(model), returns(env.served, 0.5, 3))
    assert (model.engine_name, type(model.policy), model.policy_delay) == ("compiled", MlpPolicy, original.policy_delay)
    assert {int(state["step"]) for state in model.critic.optimizer.state.values()} == {14}
    assert reloaded(model, vector(Ledger(), Ledger())).learn(30)._n_updates == 14 + 11


def test_settings_changed_at_load_take_effect():
    changes = {"learning_rate": 0.5, "buffer_size": 30, "n_steps": 2, "train_freq": 5, "stats_window_size": 2}
    model = reloaded(small(Ledger()).learn(12), Ledger(), engine="autograd", **changes).learn(20)
    assert model.actor.optimizer.param_groups[0]["lr"] == 0.5
    assert (model.replay_buffer.buffer_size, model.replay_buffer.n_steps, model._n_updates) == (30, 2, 2 + 3)
    assert (model.engine_name, len(model.ep_info_buffer)) == ("autograd", 2)


def test_loaded_run_is_reproducible_and_follows_a_new_seed():
    model = small().learn(12)
    first, second, other = (reloaded(model, "Pendulum-v1", **seed).learn(20) for seed in ({}, {}, {"seed": 3}))
    assert same_weights(first, second)
    assert not same_weights(first, other)


def test_load_leaves_the_global_generators_unseeded():
    model, draws = small(), set()
    for _ in range(2):
        reloaded(model)
        draws |= {random.random(), np.random.random(), torch.rand(1).item()}
    assert len(draws) == 6


def test_her_model_loads_without_an_env_and_trains_once_it_has_one():
    model = reloaded(small(Ledger(as_dict=True), replay_buffer_class=HerReplayBuffer).learn(12))
    with pytest.raises(ValueError, match="set_env"):
        model.train(1)
    model.set_env(Ledger(as_dict=True))
    assert model.learn(12)._n_updates == 2 + 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(verbose=1),
        lambda: small(VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1", 2)), 2), engine="autograd"),
        lambda: small(Ledger(as_dict=True), replay_buffer_class=HerReplayBuffer),
    ],
)
def test_deep_copy_carries_on_exactly_as_the_original(make):
    model = make().learn(14)
    twins = model, copy.deepcopy(model)
    for one in twins:
        np.random.seed(0)  # For HER's sampling.
        one.learn(14, reset_num_timesteps=False)
    assert same_weights(*twins)
    assert twins[0].env is not twins[1].env


def test_deep_copy_shares_an_env_that_cannot_be_copied_and_stores_nothing_false():
    model = small(SubprocVecEnv([Ledger], "fork")).learn(12)
    twin = copy.deepcopy(model).learn(2, reset_num_timesteps=False)
    model.learn(2, reset_num_timesteps=False).env.close()
    assert twin.env is model.env
    assert all((row[5:8] - row[:3]).tolist() == [0, 0, 1] for row in stored(model) + stored(twin))


def test_subclass_can_train_with_plain_torch():
    class ByHand(TD3X):
        def train(self, gradient_steps, batch_size=100):
            super().train(gradient_steps, batch_size)
            batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            self.actor.optimizer.zero_grad()
            (100 * (self.actor(batch.observations) - 0.5).square().mean()).backward()
            self.actor.optimizer.step()

    model = small(Ledger(), algo=ByHand, learning_rate=0.01).learn(150)
    assert model.engine_name == "compiled"
    assert model.predict(np.array([0, 20, 2]))[0] == pytest.approx(0.5, abs=0.1)


def test_subclass_acts_through_its_own_predict():
    class Steady(TD3X):
        def predict(self, observation, **_):
            return np.full((1, 1), 0.25), None

    model = small(Ledger(), algo=Steady, learning_starts=0, exploration_noise=0).learn(5)
    assert (model.replay_buffer.actions[:5] == 0.25).all()


class OwnPolicy(TD3Policy):
    def make_actor(self, features_extractor=None):
        actor = super().make_actor(features_extractor)
        actor.mu.insert(1, torch.nn.Dropout(0.5))
        return actor


@pytest.mark.parametrize("algo", [TD3X, TD3])
def test_users_subclass_of_sb3s_policy_trains_and_reloads(algo):
    model = reloaded(small(policy=OwnPolicy, algo=algo).learn(14), "Pendulum-v1")
    before = weights(model.actor)
    model.learn(14)
    assert (type(model.policy), model.engine_name) == (OwnPolicy, "autograd")
    assert not torch.equal(weights(model.actor), before)
    assert model.predict(np.ones(3))[0] == model.predict(np.ones(3))[0]


def test_sb3s_callbacks_and_the_time_feature_wrapper(tmp_path):
    def make_env():
        return Monitor(TimeFeatureWrapper(gym.make("Pendulum-v1", max_episode_steps=10)))

    evaluation = callbacks.EvalCallback(make_env(), eval_freq=15, best_model_save_path=tmp_path, verbose=0)
    saving = callbacks.CheckpointCallback(20, tmp_path, save_replay_buffer=True)
    model = small(make_env()).learn(999, [evaluation, saving, callbacks.StopTrainingOnMaxEpisodes(3)])
    assert model.num_timesteps == model.replay_buffer.size() == 30
    assert TD3X.load(tmp_path / "best_model").engine_name == "compiled"

    # That file was saved in the middle of a step, so its last observation must not be trusted.
    resumed = TD3X.load(tmp_path / "rl_model_20_steps", model.env, force_reset=False)
    assert resumed.learn(1, reset_num_timesteps=False).replay_buffer.observations[0, 0, -1] == 1

    good_enough = callbacks.StopTrainingOnRewardThreshold(-np.inf)
    assert model.learn(999, callbacks.EvalCallback(make_env(), good_enough, eval_freq=7, verbose=0)).num_timesteps == 7
