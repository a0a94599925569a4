"""Updates beside the control loop. Events order the two threads, so that nothing here depends on their speed."""

import copy
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_td3x import TD3X, Rule
from sb3_td3x.background import Beat
from tests.support import At, Ledger, assert_same_rows, returns, same_weights, small, stored

PATIENCE = 60  # Seconds. Only a fault waits so long.


class Until(BaseCallback):
    """From a timestep on, holds the control loop at each step until ``condition(model)``."""

    def __init__(self, timestep, condition):
        super().__init__()
        self.timestep, self.condition = timestep, condition

    def _on_step(self):
        for _ in range(PATIENCE * 1000 if self.num_timesteps >= self.timestep else 0):
            if self.condition(self.model):
                return True
            threading.Event().wait(0.001)
        return self.num_timesteps < self.timestep


def keeps_up(model):
    return model._n_updates >= model.num_timesteps - 20


def test_control_loop_goes_on_while_an_update_hangs():
    entered, released = threading.Event(), threading.Event()

    class Hanging(Rule):
        def td_target(self, batch):
            entered.set()
            released.wait(PATIENCE)
            return super().td_target(batch)

    env, seen = Ledger(), {}

    def look(model):
        seen.update(model.logger.name_to_value, updates=model._n_updates)
        released.set()

    model = small(env, rule=Hanging, background_updates=True, learning_starts=0)
    model.learn(60, [Until(3, lambda _: entered.is_set()), At(60, look)], log_interval=None)
    assert seen["updates"] == 0
    assert seen["train/updates_behind"] == 58
    assert_same_rows(stored(model), returns(env.served))


@pytest.mark.parametrize("engine", ["compiled", "autograd"])
def test_updates_keep_to_the_ratio_and_reach_the_actions(engine):
    env, start = Ledger(), np.float32([0, 1, 0])
    model = small(env, background_updates=True, engine=engine, train_freq=2, gradient_steps=1, learning_rate=0.01)
    actions = [model.predict(start)[0]]
    wait = Until(40, lambda model: model._n_updates >= 8)
    model.learn(
        60, [wait, At(50, lambda model: actions.append(model.predict(start)[0])), At(55, lambda m: m.env.reset())]
    )
    assert 8 <= model._n_updates <= 25
    assert actions[0] != actions[1]
    assert model.logger.name_to_value.get("train/n_updates", model._n_updates) == model._n_updates
    assert_same_rows(stored(model), returns(env.served))


def test_actions_never_come_from_half_written_weights():
    halfway, acted = threading.Event(), threading.Event()

    class Slow(TD3X):
        @torch.no_grad()
        def train(self, gradient_steps, batch_size):
            bias = self.actor.mu[0].bias
            kept = bias.clone()
            bias.fill_(np.nan)
            halfway.set()
            acted.wait(PATIENCE)
            bias.copy_(kept)

    env = Ledger()
    model = small(env, algo=Slow, background_updates=True, learning_starts=0)
    model.learn(20, [Until(3, lambda _: halfway.is_set()), At(20, lambda _: acted.set())])
    assert len(env.served) == 20
    assert np.isfinite([step[1] for step in env.served]).all()


class Failing(Rule):
    def critic_loss(self, batch, targets):
        raise ZeroDivisionError("in the rule")


class Diverging(Rule):
    def td_target(self, batch):
        return super().td_target(batch) * np.inf


@pytest.mark.parametrize(("rule", "message"), [(Failing, "in the rule"), (Diverging, "diverged")])
def test_error_in_an_update_stops_learning_and_leaves_nothing_changed(rule, message):
    before = threading.active_count(), sys.getswitchinterval(), torch.get_num_threads()
    model = small(rule=rule, background_updates=True)
    with pytest.raises((ZeroDivisionError, ValueError), match=message):
        model.learn(10**7)
    assert (threading.active_count(), sys.getswitchinterval(), torch.get_num_threads()) == before


def test_error_in_the_env_stops_the_updates():
    def fail(observation):
        if model.num_timesteps == 30:
            raise OSError("unplugged")
        return observation

    env = gym.wrappers.TransformObservation(Ledger(), fail, None)
    model, threads = small(env, background_updates=True), threading.active_count()
    with pytest.raises(OSError, match="unplugged"):
        model.learn(99)
    assert (threading.active_count(), model.replay_buffer.size()) == (threads, 30)


def test_checkpoints_and_copies_are_whole(tmp_path):
    copies = []

    def save(model):
        with model._state.still():
            model.save_checkpoint(tmp_path / "run")
            copies.append(copy.deepcopy(model))

    small(background_updates=True, history=2).learn(50, [Until(25, keeps_up), At(40, save)])
    loaded = TD3X.load_checkpoint(tmp_path / "run", "Pendulum-v1", force_reset=True)
    assert same_weights(loaded, copies[0])
    for model in (loaded, *copies):
        assert model.replay_buffer.size() == 39
        assert model.critic.optimizer.state[model.critic.qf0[0].bias]["step"] == model._n_updates >= 20
        goes_on = Until(70, lambda model: model._n_updates >= 40)  # Updates that were due at the save are not made up.
        assert model.learn(30, goes_on, reset_num_timesteps=False)._n_updates >= 40


def test_her_is_refused():
    with pytest.raises(ValueError, match="from another thread"):
        small(Ledger(as_dict=True), replay_buffer_class=HerReplayBuffer, background_updates=True)


@pytest.mark.parametrize(
    ("actions", "now", "wait"),
    [
        ([], 1, 0),
        ([0, 5, 10], 10.1, 0.2),  # The action is still on its way.
        ([0, 5, 10], 12, 0),
        ([0, 5, 10], 14, 1.3),  # The next observation is nearly due.
        ([0, 5, 10, 15, 900], 904, 1.3),  # A slow reset does not change the period.
        ([0, 5, 10], 42, 0),  # Nor does a pause stop the updates.
        ([0, 1, 2], 2.1, 0),  # This loop leaves no time.
    ],
)
def test_updates_keep_clear_of_a_paced_loops_actions(actions, now, wait, monkeypatch):
    beat, clock = Beat(), iter([*actions, now])
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: next(clock) / 1000)
        for _ in actions:
            beat.note_action()
        found = beat.seconds_to_wait()
    assert found == pytest.approx(wait / 1000)
