import io
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_td3x import TD3X, Rule, preset, progress
from sb3_td3x.presets import CHANGES
from tests.support import ROOT, At, Ledger, same_weights, set_layer, small, weights


class Shifted(Rule):
    """Smoothing adds 0.2."""

    replayable = True

    def randn_like(self, like):
        return torch.ones_like(like)


def linear(name, engine):
    """Actors: 0.2 and, where there is a second, -0.4. Their targets: 0.6. Target critics: 10 + 4a and 13 - 4a."""
    settings = preset(name)
    settings["policy_kwargs"]["net_arch"] = []
    model = small(Ledger(), **settings | {"buffer_size": 10, "gamma": 0.5, "engine": engine}, rule=Shifted).learn(1)
    for key, action in {"actor": 0.2, "second_actor": -0.4, "actor_target": 0.6, "second_actor_target": 0.6}.items():
        if hasattr(model.policy, key):
            set_layer(getattr(model.policy, key).mu, [0.0, 0, 0], float(np.arctanh(action)))
    for network, slope, offset in zip(model.critic_target.q_networks, (4.0, -4.0), (10.0, 13.0), strict=False):
        set_layer(network, [0, 0, 0, slope], offset)
    return model


NEXT_VALUES = {
    "paper": [9.8, 9.8],  # min(10 + 4a, 13 - 4a) at a = 0.8
    "no_delay": [9.8, 9.8],
    "no_smoothing": [10.6, 10.6],  # The same at 0.6
    "no_clipped_double_q": [13.2],  # 10 + 4a at 0.8
    "ddpg": [12.4],  # The same at 0.6
    "ddqn_ac": [11.6],  # The same at 0.4
    "dq_ac": [11.4, 9.2],  # 13 - 4a at 0.4, and 10 + 4a at -0.2
}


@pytest.mark.parametrize("name", [name for name in CHANGES if name not in ("strong", "from_logs")])
def test_target_worked_by_hand(name, engine):
    model = linear(name, engine)
    for network in model.critic.q_networks:
        set_layer(network, [0.0, 0, 0, 0], 0.0)
    model.train(1, 1)
    # From a value of 0 the bias's gradient is -2y, and Adam's first average is a tenth of that. The reward is 1.125.
    targets = [-5 * model.critic.optimizer.state[net[0].bias]["exp_avg"].item() for net in model.critic.q_networks]
    assert targets == pytest.approx([1.125 + 0.5 * value for value in NEXT_VALUES[name]], rel=1e-5)
    assert bool(model.logger.name_to_value.get("train/actor_loss")) == (name in ("ddpg", "no_delay"))


@pytest.mark.parametrize(("pessimism", "value"), [(0, 11.5), (0.25, 11.075), (1, 9.8)])
def test_pessimism_leads_from_the_critics_mean_to_their_minimum(engine, pessimism, value):
    """The critics' targets give 13.2 and 9.8."""
    model = linear("paper", engine)
    model.pessimism = pessimism
    set_layer(model.critic.qf0, [0.0, 0, 0, 0], 0.0)
    model.train(1, 1)
    target = -5 * model.critic.optimizer.state[model.critic.qf0[0].bias]["exp_avg"].item()
    assert target == pytest.approx(1.125 + 0.5 * value, rel=1e-5)


@pytest.mark.parametrize(("pessimism", "step"), [(1, 1e-3), (0.9, -1e-3)])
def test_with_less_pessimism_the_actor_ascends_the_critics_mean(engine, pessimism, step):
    model = linear("paper", engine)
    model.pessimism = pessimism
    for network, slope in zip(model.critic.q_networks, (1.0, -3.0), strict=True):
        set_layer(network, [0, 0, 0, slope], 0.0)
    before = model.actor.mu[0].bias.item()
    model.train(2, 1)
    assert model.actor.mu[0].bias.item() - before == pytest.approx(step, rel=1e-3)


@pytest.mark.parametrize("pessimism", [1, 0.5])
def test_each_of_two_actors_ascends_its_own_critic(engine, pessimism):
    model = linear("dq_ac", engine)
    model.pessimism = pessimism
    for network, slope in zip(model.critic.q_networks, (1.0, -1.0), strict=True):
        set_layer(network, [0, 0, 0, slope], 0.0)
    actors = (model.actor, model.policy.second_actor)
    before = [actor.mu[0].bias.item() for actor in actors]
    model.train(2, 1)
    assert [actor.mu[0].bias.item() - start for actor, start in zip(actors, before, strict=True)] == pytest.approx(
        [1e-3, -1e-3], rel=1e-3
    )


def test_second_actor_survives_a_checkpoint(tmp_path):
    whole = small(target_rule="double_q").learn(30)
    small(target_rule="double_q").learn(20).save_checkpoint(tmp_path / "run")
    resumed = TD3X.load_checkpoint(tmp_path / "run", env="Pendulum-v1").learn(10, reset_num_timesteps=False)
    assert same_weights(resumed, whole)
    assert not torch.equal(weights(resumed.actor), weights(resumed.policy.second_actor))


def test_rules_that_do_not_fit_the_networks_are_refused():
    with pytest.raises(ValueError, match="n_critics=2"):
        small(target_rule="double_q", policy_kwargs={"n_critics": 3})
    model, file = small().learn(12), io.BytesIO()
    model.save(file)
    with pytest.raises(ValueError, match="target_rule"):
        TD3X.load(file, target_rule="double_q")
    model.target_rule = "double_q"
    with pytest.raises(ValueError, match="target_rule"):
        model.train(1)


def test_presets_are_fresh_and_unknown_names_are_refused():
    preset("paper")["policy_kwargs"]["net_arch"].clear()
    assert preset("paper")["policy_kwargs"] == {"net_arch": [400, 300]}
    with pytest.raises(ValueError, match=r"'ddpg'.*got 'td4'"):
        preset("td4")


@pytest.mark.parametrize("n_envs", [1, 16, 64])
def test_strong_run_has_an_update_for_each_transition_and_can_come_in_pieces(n_envs):
    settings = preset("strong") | {"learning_starts": 512, "batch_size": 8, "schedule_half_life": 99}
    whole, pieces = (small(make_vec_env("Pendulum-v1", n_envs), **settings) for _ in range(2))
    for _ in range(3):
        pieces.learn(512, reset_num_timesteps=False)
    assert same_weights(pieces, whole.learn(1536))
    assert whole._n_updates == 1024
    assert whole.engine_reason.endswith("is replayed")


@pytest.fixture
def cooled(monkeypatch):
    monkeypatch.setattr(progress, "SHORTEST_COOLED", 100)
    rates = {"learning_rate": 1e-3, "critic_learning_rate": 2e-3}
    return small(Ledger(), cooldown=0.3, train_freq=10, gradient_steps=2, **rates)


@pytest.mark.parametrize(
    ("steps", "stop", "factor"),
    [(100, 70, 1), (100, 90, 0.4), (100, 100, 0.1), (90, 90, 1), (math.inf, 200, 1)],
)
def test_cooldown_lowers_both_rates_at_the_end_of_a_long_call(cooled, steps, stop, factor):
    model = cooled.learn(steps, At(stop + 1, lambda _: False))
    rates = [network.optimizer.param_groups[0]["lr"] for network in (model.actor, model.critic)]
    assert rates == pytest.approx([factor * 1e-3, factor * 2e-3])


def test_cooldown_goes_on_in_a_resumed_run_and_not_in_a_further_call(cooled, tmp_path):
    cooled.learn(100, At(80, lambda _: False)).save(tmp_path / "model")
    for steps, factor in [(20, 0.1), (30, 1)]:
        model = TD3X.load(tmp_path / "model", Ledger()).learn(steps, reset_num_timesteps=False)
        assert model.actor.optimizer.param_groups[0]["lr"] == pytest.approx(factor * 1e-3)


def test_zoo_file_differs_from_the_preset_in_the_warm_up_alone():
    for task, entry in yaml.safe_load((ROOT / "hyperparams/td3x_paper.yml").read_text()).items():
        own = {"learning_starts": 1000 if task == "default" else 10_000, "policy": "MlpPolicy", "n_timesteps": 10**6}
        assert entry == preset("paper") | own


@pytest.mark.parametrize(("observations", "rewards"), [(128, 1), (1 / 128, 1), (1, 128), (1, 1 / 128)])
def test_strong_run_is_the_same_in_other_units(engine, observations, rewards):
    """The factors are powers of two, which round nothing."""

    def run(observations, rewards):
        env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: reward * rewards)
        env = gym.wrappers.TransformObservation(env, lambda seen: seen * observations, Ledger().observation_space)
        return small(env, **preset("strong") | {"learning_starts": 20, "batch_size": 8}, engine=engine).learn(40)

    assert same_weights(run(observations, rewards), run(1, 1))


class Telling(Rule):
    replayable = True

    def td_target(self, batch):
        self.log("pessimism", self.settings.pessimism)
        self.log("gamma", self.settings.gamma)
        self.log("discounts", batch.discounts)
        return super().td_target(batch)


@pytest.mark.parametrize(("terminates", "pessimism", "length"), [(False, 0.2, 0.4), (True, 0.8, 0.2125)])
def test_auto_settings_grow_cautious_where_episodes_terminate(engine, tmp_path, terminates, pessimism, length):
    """Three half-lives have passed. A time limit is no termination, and a file remembers one."""
    actions = spaces.Box(-1, 1, (16,))
    settings = {"pessimism": "auto", "exploration_noise": "auto", "schedule_half_life": 10, "learning_rate": 0.0}
    model = small(Ledger(terminates=terminates, action_space=actions), learning_starts=10, engine=engine, **settings)
    for parameter in model.actor.parameters():
        torch.nn.init.zeros_(parameter)
    model.learn(40).save(tmp_path / "model")

    model = TD3X.load(tmp_path / "model", env := Ledger(action_space=actions), gradient_steps=0, rule=Telling)
    model.learn(200).train(1, 8)
    assert np.std([action for _, action, *_ in env.served]) == pytest.approx(length / 4, rel=0.05)
    assert model.logger.name_to_value["train/pessimism"] == pytest.approx(pessimism)


@pytest.mark.parametrize("buffer", [None, ReplayBuffer])
@pytest.mark.parametrize(("terminates", "discount"), [(False, 0.9), (True, 0.975)])
def test_horizon_grows_where_episodes_terminate(engine, buffer, terminates, discount):
    """After three half-lives, it is three quarters of the way from 10 steps to 50."""
    settings = {"gamma": 0.9, "horizon_growth": 5, "schedule_half_life": 10, "replay_buffer_class": buffer}
    model = small(Ledger(terminates=terminates), learning_starts=10, engine=engine, rule=Telling, **settings).learn(40)
    assert (model.gamma, model.discount) == (0.9, pytest.approx(discount))
    model.logger.dump()
    model.train(1, 8)
    logged = model.logger.name_to_value
    assert [logged["train/gamma"], logged["train/discounts"]] == pytest.approx([discount] * 2)


def test_default_buffer_class_that_is_passed_by_hand_keeps_its_own_discount():
    settings = {"replay_buffer_class": type(small().replay_buffer), "replay_buffer_kwargs": {"gamma": 0.5}}
    model = small(Ledger(), learning_starts=10, rule=Telling, **settings).learn(10)
    model.train(1, 8)
    assert model.logger.name_to_value["train/discounts"] == 0.5
