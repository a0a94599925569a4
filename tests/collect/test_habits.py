"""What programs written for SB3 take for granted, and what a long or broken run leaves behind."""

import contextlib
import gc
import threading
import tracemalloc

import psutil
import pytest
from stable_baselines3 import TD3
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X
from sb3_td3x.collect import episodes
from tests.support import At, Ledger, assert_train_alike, feed, small, vector


class Pasted(TD3X):
    train = TD3.train


@pytest.mark.parametrize("options", [{}, {"share_features_extractor": True}, {"n_critics": 3}], ids=str)
@pytest.mark.parametrize("as_dict", [False, True])
def test_pasted_train_gives_sb3s_updates(options, as_dict):
    settings = {"policy_kwargs": options, "target_policy_noise": 0.0}
    ours, theirs = (small(Ledger(as_dict=as_dict), algo=algo, **settings) for algo in (Pasted, TD3))
    ours.policy.load_state_dict(theirs.policy.state_dict())
    for model in (ours, theirs):
        model.set_logger(Logger(None, []))
        feed(model, 16)
    assert_train_alike(ours, theirs, 6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"n_steps": 3}, {"history": 2}, {"policy_kwargs": {"normalize_observations": True}}, {"engine": "compiled"}],
    ids=str,
)
def test_pasted_train_learns_logs_and_is_loaded_again(settings, tmp_path):
    small(VecNormalize(vector(Ledger())), algo=Pasted, **settings).learn(14, log_interval=1).save(tmp_path / "model")
    model = Pasted.load(tmp_path / "model", VecNormalize(vector(Ledger()))).learn(14)
    assert model._n_updates > 4
    assert model.logger.name_to_value["train/critic_loss"] > 0


def test_policy_has_sb3s_arguments_for_making_networks():
    ours, theirs = small().policy, small(algo=TD3).policy
    for name in ("net_args", "actor_kwargs", "critic_kwargs"):
        assert getattr(ours, name).items() >= getattr(theirs, name).items()


class Steps(KVWriter):
    def __init__(self, model):
        self.written = {}
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.written[step] = set(key_values)


def test_endless_episode_is_logged_at_intervals_and_at_the_end():
    model = small(Ledger(length=10**9), train_freq=100)
    steps = Steps(model)
    model.learn(2500, log_interval=1)
    assert list(steps.written) == [1001, 2002, 2500]
    assert all("train/critic_loss" in keys for keys in steps.written.values())


def test_episode_that_never_ends_after_others_that_did_is_logged():
    env = Ledger()
    model = small(env, train_freq=100)
    steps = Steps(model)
    model.learn(1100, At(7, lambda _: setattr(env, "length", 10**9)), log_interval=1)
    assert list(steps.written) == [5, 1006]


def test_memory_does_not_grow_with_an_endless_episode(monkeypatch):
    monkeypatch.setattr(episodes, "LONGEST_REPLAY", 100)
    env, sizes = Ledger(length=3000), []

    def measure(names, _):
        env.served.clear()
        if names["self"].num_timesteps in (500, 2500):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return True

    model = small(env, train_freq=50).learn(100)
    tracemalloc.start()
    try:
        model.learn(3000, measure)
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 2000 * 4
    assert (model.ep_info_buffer[0]["l"], model.ep_info_buffer[0]["r"]) == (3000, 3000 * 3001 / 2 + 3000 * 2 / 8)


def fail(_):
    raise ZeroDivisionError


@pytest.mark.filterwarnings("ignore:rich is experimental")
@pytest.mark.parametrize("method", ["learn", "learn_offline"])
@pytest.mark.parametrize("ending", [id, lambda _: False, fail], ids=["finished", "stopped", "failed"])
def test_learning_leaves_no_thread_and_no_file_open(method, ending, tmp_path):
    def learn():
        with contextlib.suppress(ZeroDivisionError):
            callback = At(model.num_timesteps + 2, ending)
            getattr(model, method)(4, callback, log_interval=1, reset_num_timesteps=False, progress_bar=True)
        model.logger.record("afterwards", 1)

    def threads():
        for thread in threading.enumerate():
            if type(thread).__name__ == "_RefreshThread":  # The progress bar tells it to stop, and does not wait.
                thread.join(5)
        return set(threading.enumerate())

    model = small(Ledger(), tensorboard_log=str(tmp_path)).learn(12)
    learn()  # tqdm starts one thread for the whole process.
    before = threads()
    for _ in range(3):
        learn()
    assert threads() <= before
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
    assert list(tmp_path.rglob("events.*"))
