import copy
import random
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_td3x import TD3X, ResumeCallback, preset
from tests import resumable
from tests.support import ROOT, At, Ledger, assert_same_rows, exported, returns, same_weights, small, stored, vector

DATA = ROOT / "tests/data/format1/first"


def pendulums(count=1, **options):
    return make_vec_env("Pendulum-v1", count, env_kwargs={"max_episode_steps": 13}, **options)


def decaying(left):
    return 1e-3 * left


RUNS = {
    "one env": (pendulums, {"learning_rate": decaying, "exploration_noise": decaying}),
    "wrappers": (lambda: VecMonitor(VecFrameStack(VecNormalize(pendulums(2)), 2)), {}),
    "full ring": (pendulums, {"buffer_size": 16, "n_steps": 3, "optimize_memory_usage": True, "train_freq": 3}),
    "priorities": (pendulums, {"prioritized_replay": "lap", "buffer_size": 50}),
    "strong": (lambda: pendulums(2), preset("strong") | {"learning_starts": 10, "batch_size": 8, "buffer_size": 99}),
    "noise state": (lambda: pendulums(3), {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}),
    "subprocesses": (lambda: pendulums(2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}), {}),
    "MuJoCo": (lambda: VecNormalize(make_vec_env("Hopper-v5", 2)), {"engine": "autograd"}),
}


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("stop", [6, 48, 78])
def test_run_resumes_bit_for_bit_in_a_new_env(tmp_path, name, stop):
    make_env, settings = RUNS[name]
    whole = small(make_env(), **copy.deepcopy(settings)).learn(120)

    def crash(_):
        raise KeyboardInterrupt

    broken = small(make_env(), **copy.deepcopy(settings))
    with pytest.raises(KeyboardInterrupt):
        broken.learn(120, [ResumeCallback(tmp_path / "run", stop), At(stop + broken.n_envs, crash)])
    np.random.seed(99)
    model = TD3X.load_checkpoint(tmp_path / "run", env=make_env())
    assert model.num_timesteps == stop
    model.learn(120 - stop, reset_num_timesteps=False)
    assert same_weights(model, whole)
    assert [info["r"] for info in model.ep_info_buffer] == [info["r"] for info in whole.ep_info_buffer]
    for one in (whole, broken, model):
        one.env.close()


@pytest.mark.parametrize("her", [False, True])
@pytest.mark.parametrize("same_object", [False, True])
def test_run_resumes_bit_for_bit_in_an_env_in_the_same_state(tmp_path, her, same_object):
    settings, env = {"replay_buffer_class": HerReplayBuffer if her else None}, Ledger(as_dict=True)
    whole = small(Ledger(as_dict=True), **settings).learn(40)
    small(env, **settings).learn(17).save_checkpoint(tmp_path / "run")
    model = TD3X.load_checkpoint(tmp_path / "run", env=env if same_object else copy.deepcopy(env))
    assert same_weights(model.learn(23, reset_num_timesteps=False), whole)


def test_env_elsewhere_starts_a_new_episode(tmp_path):
    old, new = Ledger(0), Ledger(1)
    small(old, n_steps=3).learn(17).save_checkpoint(tmp_path / "run")
    model = TD3X.load_checkpoint(tmp_path / "run", env=new).learn(9, reset_num_timesteps=False)
    assert_same_rows(stored(model), returns(old.served, n_steps=3) + returns(new.served, n_steps=3))


def test_replay_in_other_physics_is_found_out(tmp_path):
    small(gym.make("Pendulum-v1")).learn(17).save_checkpoint(tmp_path / "run")
    model = TD3X.load_checkpoint(tmp_path / "run", env=gym.make("Pendulum-v1", g=2.0))
    assert model.learn(3, reset_num_timesteps=False).replay_buffer.continues[14:19, 0].tolist() == [1, 1, 0, 1, 1]


def test_env_with_hidden_state_is_not_taken_to_be_in_place(tmp_path):
    class Hidden(gym.Env):
        observation_space, action_space = Ledger().observation_space, Ledger().action_space

        def __init__(self, name):
            self.simulator = Ledger(name)
            self.reset, self.step = self.simulator.reset, self.simulator.step

    old, new = Hidden(0), Hidden(1)
    model = small(vector(old), seed=None)
    new.np_random = copy.deepcopy(old.np_random)
    model.learn(17).save_checkpoint(tmp_path / "run")
    model = TD3X.load_checkpoint(tmp_path / "run", env=vector(new)).learn(4, reset_num_timesteps=False)
    assert_same_rows(stored(model), returns(old.simulator.served) + returns(new.simulator.served))


def test_statistics_wait_for_an_env_and_need_a_normaliser(tmp_path):
    model = small(VecNormalize(pendulums())).learn(17)
    model.save_checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match="VecNormalize"):
        TD3X.load_checkpoint(tmp_path / "run", env=pendulums())
    TD3X.load_checkpoint(tmp_path / "run").save_checkpoint(tmp_path / "run")
    loaded = TD3X.load_checkpoint(tmp_path / "run")
    for one in (model, loaded):
        one.train(2, 8)
    assert same_weights(loaded, model)
    loaded.set_env(VecNormalize(pendulums()))
    np.testing.assert_array_equal(loaded.env.obs_rms.var, model.env.obs_rms.var)


@pytest.mark.parametrize("her", [False, True])
def test_only_the_filled_rows_are_written_and_as_arrays(tmp_path, her):
    model = small(Ledger(as_dict=True), replay_buffer_class=HerReplayBuffer if her else None).learn(17)
    model.save_checkpoint(tmp_path / "run")
    with np.load(tmp_path / "run.zip") as archive:
        arrays = [archive[name] for name in archive if name.startswith("checkpoint/arrays")]
    assert {len(array) for array in arrays if array.size} == {17}
    assert any(np.array_equal(array, model.replay_buffer.rewards[:17]) for array in arrays)


@given(place=st.floats(0, 1, exclude_max=True))
def test_truncated_file_is_called_so(tmp_path, place):
    content = (DATA / "checkpoint.zip").read_bytes()
    (tmp_path / "run.zip").write_bytes(content[: int(place * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        TD3X.load_checkpoint(tmp_path / "run.zip")


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_flipped_bit_is_called_corrupt_or_changes_nothing(tmp_path, place, bit):
    content = bytearray((DATA / "checkpoint.zip").read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    (tmp_path / "run.zip").write_bytes(content)
    try:
        model = TD3X.load_checkpoint(tmp_path / "run.zip")
    except ValueError as error:
        assert "corrupt" in str(error)
    else:
        original = TD3X.load_checkpoint(DATA / "checkpoint.zip")
        assert same_weights(model, original)
        np.testing.assert_array_equal(stored(model), stored(original))


def test_other_files_are_told_apart(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"no checkpoint.*load\(\)"):
        TD3X.load_checkpoint(DATA / "model.zip")
    with pytest.raises(ValueError, match="no checkpoint"):
        TD3X.load_checkpoint(DATA / "buffer.pkl")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 2)
        small().save_checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match="newer format 2"):
        TD3X.load_checkpoint(tmp_path / "run")


def test_files_of_format_1_open_whole():
    """``tests/data/README.md`` says how they were made."""
    expected = np.load(DATA / "expected.npz")
    resumed = TD3X.load_checkpoint(DATA / "checkpoint.zip", env=resumable.make_env())
    loaded = TD3X.load(DATA / "model.zip")
    loaded.load_replay_buffer(DATA / "buffer.pkl")
    np.testing.assert_array_equal(resumed.env.obs_rms.mean, expected["mean"])
    for model in (resumed, loaded):
        np.testing.assert_array_equal(model.policy.parameters_to_vector(), expected["weights"])
        np.testing.assert_allclose(stored(model), expected["rows"], rtol=1e-6)
        assert (model.num_timesteps, model._n_updates, model.n_steps) == (30, 20, 3)
        model.train(1, 8)
        assert {int(state["step"]) for state in model.critic.optimizer.state.values()} == {21}
    assert resumed.learn(5, reset_num_timesteps=False).replay_buffer.size() == 35


def test_options_of_format_1_open_whole(tmp_path):
    model = TD3X.load_checkpoint(DATA / "options.zip")
    model.export(tmp_path / "policy.pt2")  # It needs both normalisers.
    assert exported(tmp_path / "policy.pt2")(np.float32([[0.6, -0.8, 1.5]])).item() == pytest.approx(0.37027, abs=1e-4)
    state = (model._reward_scale.value, model.replay_buffer.priorities.sum(), model._noise.item())
    assert state == pytest.approx((0.1404565, 51.6145, 0.12003994))
    assert model.exploration_noise(0.5) == pytest.approx(0.15)


def start(path, steps, save_freq):
    command = [sys.executable, "-m", "tests.resumable", str(path), str(steps), str(save_freq)]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    return process, int(process.stdout.readline())


def test_run_killed_20_times_ends_as_an_unbroken_one(tmp_path):
    path, steps, rng, starts = tmp_path / "run.zip", 4000, random.Random(0), []
    for _ in range(20):
        process, timestep = start(path, steps, save_freq=7)  # Saving so often, many kills land inside a save.
        with process:
            for _ in range(rng.randint(1, 60)):
                process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(rng.random() / 100)
            process.kill()
        starts.append(timestep)
    resumable.run(path, steps, save_freq=1000)
    assert len(set(starts)) > 10
    assert same_weights(TD3X.load_checkpoint(path), resumable.build().learn(steps))
    assert [file.name for file in tmp_path.iterdir()] == ["run.zip"]


def test_sigterm_saves_and_then_ends_the_process(tmp_path):
    process, _ = start(tmp_path / "run.zip", steps=10**6, save_freq=10**6)
    for _ in range(50):
        process.stdout.readline()
    process.terminate()
    process.communicate()
    assert process.returncode == -signal.SIGTERM
    model = TD3X.load_checkpoint(tmp_path / "run.zip", env=resumable.make_env())
    assert model.num_timesteps >= 50
    whole = resumable.build().learn(model.num_timesteps + 20)
    assert same_weights(model.learn(20, reset_num_timesteps=False), whole)


def test_sigterm_reaches_the_earlier_handler_even_after_an_exception(tmp_path):
    heard = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    with pytest.raises(ZeroDivisionError):
        small().learn(20, [ResumeCallback(tmp_path / "run", 100), At(5, lambda _: 1 / 0)])
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, earlier)
    assert heard == [True]
