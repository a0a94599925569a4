import copy
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X, ResumeCallback
from tests.support import At, Ledger, as_log, feed, logged, same_weights, small, vector


def filled(env=None, **settings):
    model = small(env or Ledger(), **settings)
    model.add_transitions(*as_log(logged(Ledger(1), 23)))
    return model


@pytest.mark.parametrize("bc_alpha", [0, 2.5])
def test_actor_descends_the_papers_loss(engine, bc_alpha):
    model, twin = (filled(engine=engine, policy_delay=1, learning_rate=0) for _ in range(2))
    for one in (model, twin):
        feed(one, 8)
    model.learn_offline(1, bc_alpha=bc_alpha)
    batch = twin.replay_buffer.sample(8)
    actions = twin.actor(batch.observations)
    values = twin.critic.q1_forward(batch.observations, actions)
    loss = -bc_alpha / values.abs().mean().detach() * values.mean() + (actions - batch.actions).square().mean()
    expected = torch.autograd.grad(loss, list(twin.actor.parameters()))
    torch.testing.assert_close([parameter.grad for parameter in model.actor.parameters()], list(expected))
    assert model.logger.name_to_value["train/actor_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_env_is_left_alone_and_learning_goes_on_without_warm_up_or_cloning():
    env = Ledger()
    model = filled(env, learning_starts=1000, exploration_noise=0).learn_offline(6)
    assert (env.episode, model._n_updates, model.engine_name) == (0, 6, "compiled")
    model.learn(3)
    np.testing.assert_allclose([step[1] for step in env.served], [model.predict(step[0])[0] for step in env.served])
    twin = copy.deepcopy(model)
    for one in (model, twin):
        one.train(2)
    assert same_weights(model, twin)


def test_cloning_ends_with_an_exception_too():
    def crash(_):
        raise KeyboardInterrupt

    crashed, stopped = filled(), filled().learn_offline(9, At(3, lambda _: False))
    with pytest.raises(KeyboardInterrupt):
        crashed.learn_offline(9, At(3, crash))
    for model in (crashed, stopped):
        model.train(2)
    assert same_weights(crashed, stopped)
    assert stopped._n_updates == 3 + 2


def test_callbacks_logs_schedules_and_the_bar_count_updates(tmp_path, capsys):
    model = filled(learning_rate=lambda left: 1e-3 * left)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    evaluation = EvalCallback(Monitor(Ledger(2)), eval_freq=10, n_eval_episodes=1, log_path=tmp_path, verbose=0)
    model.learn_offline(20, [evaluation, CheckpointCallback(10, tmp_path)], log_interval=4, progress_bar=True)
    assert evaluation.evaluations_timesteps == [10, 20]
    assert sorted(path.name for path in tmp_path.glob("*.zip")) == ["rl_model_10_steps.zip", "rl_model_20_steps.zip"]
    log = pd.read_csv(tmp_path / "progress.csv").set_index("time/total_timesteps").dropna(subset="train/q_mean")
    assert log.index.tolist() == [4, 8, 12, 16, 20]
    assert log["train/learning_rate"][8] == pytest.approx(6e-4)
    assert "20/20" in capsys.readouterr().err


@pytest.mark.parametrize("with_env", [False, True])
def test_run_that_sigterm_ends_resumes_bit_for_bit(tmp_path, with_env):
    def make():
        settings = {"prioritized_replay": "lap", "policy_kwargs": {"normalize_observations": True}}
        return filled(VecNormalize(vector(Ledger())), learning_rate=lambda left: 1e-3 * left, **settings)

    def terminate(*_):
        raise SystemExit

    earlier = signal.signal(signal.SIGTERM, terminate)
    try:
        with pytest.raises(SystemExit):
            callbacks = [ResumeCallback(tmp_path / "run", 100), At(7, lambda _: signal.raise_signal(signal.SIGTERM))]
            make().learn_offline(20, callbacks)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    model = TD3X.load_checkpoint(tmp_path / "run", env=VecNormalize(vector(Ledger())) if with_env else None)
    assert model.num_timesteps == 7
    assert same_weights(model.learn_offline(13, reset_num_timesteps=False), make().learn_offline(20))


def test_bad_calls_are_refused(tmp_path):
    with pytest.raises(ValueError, match="add_transitions"):
        small().learn_offline(1)
    with pytest.raises(ValueError, match="bc_alpha"):
        filled().learn_offline(1, bc_alpha=-1)
    with pytest.raises(ValueError, match="gradient_steps"):
        filled().learn_offline(0.5)
    normalized = filled(VecNormalize(vector(Ledger()))).learn_offline(1)
    normalized.save(tmp_path / "model")
    normalized.save_replay_buffer(tmp_path / "buffer")
    model = TD3X.load(tmp_path / "model", env=Ledger())
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        model.learn_offline(1)
