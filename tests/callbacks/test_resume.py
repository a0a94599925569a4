import copy
import os
import random
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_td3x import TD3X, ResumeCallback, preset
from tests import resumable
from tests.support import ROOT, At, Ledger, assert_same_rows, returns, same_weights, small, stored, vector

pytestmark = pytest.mark.filterwarnings("error:The resumed run")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
START_METHOD = "spawn" if sys.platform == "win32" else "fork"


def pendulums(count=1, **options):
    return make_vec_env("Pendulum-v1", count, env_kwargs={"max_episode_steps": 13}, **options)


def normalized(env):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def decaying(left):
    return 1e-3 * left


RUNS = {
    "one env": (pendulums, {"learning_rate": decaying, "exploration_noise": decaying}),
    "wrappers": (lambda: VecMonitor(VecFrameStack(VecNormalize(pendulums(2)), 2)), {}),
    "full ring": (pendulums, {"buffer_size": 16, "n_steps": 3, "optimize_memory_usage": True, "train_freq": 3}),
    "priorities": (pendulums, {"prioritized_replay": "lap", "buffer_size": 50}),
    "strong": (
        lambda: pendulums(2),
        preset("strong") | {"learning_starts": 10, "batch_size": 8, "buffer_size": 99, "train_freq": 3},
    ),
    "noise state": (lambda: pendulums(3), {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}),
    "subprocesses": (
        lambda: pendulums(2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": START_METHOD}),
        {},
    ),
    "Gymnasium's normalisers": (lambda: pendulums(2, wrapper_class=normalized), {}),
    "MuJoCo": (lambda: VecNormalize(make_vec_env("Hopper-v5", 2)), {"engine": "autograd"}),
}


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("stop", [6, 48, 78])
def test_run_resumes_bit_for_bit_in_a_new_env(tmp_path, name, stop):
    make_env, settings = RUNS[name]
    if name == "MuJoCo":
        pytest.importorskip("mujoco")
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
    with pytest.warns(UserWarning, match="not exact, and begins new episodes"):
        model = TD3X.load_checkpoint(tmp_path / "run", env=new).learn(9, reset_num_timesteps=False)
    assert_same_rows(stored(model), returns(old.served, n_steps=3) + returns(new.served, n_steps=3))


def test_replay_in_other_physics_is_found_out(tmp_path):
    small(gym.make("Pendulum-v1")).learn(17).save_checkpoint(tmp_path / "run")
    model = TD3X.load_checkpoint(tmp_path / "run", env=gym.make("Pendulum-v1", g=2.0))
    with pytest.warns(UserWarning, match="did not repeat its episode, from step 1"):
        model.learn(3, reset_num_timesteps=False)
    assert model.replay_buffer.continues[14:19, 0].tolist() == [1, 1, 0, 1, 1]


def test_replay_sends_no_action_after_an_observation_that_differs(tmp_path):
    class Slipping(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            observation, *rest = super().step(action)
            return observation + np.float32(self.steps == 4), *rest

    small().learn(17).save_checkpoint(tmp_path / "run")
    env = Slipping(gym.make("Pendulum-v1"))
    with pytest.warns(UserWarning, match="from step 4"):
        TD3X.load_checkpoint(tmp_path / "run", env=env).learn(0, reset_num_timesteps=False)
    assert env.steps == 4


def test_inexact_resumes_meet_new_start_states(tmp_path):
    small().learn(5).save_checkpoint(tmp_path / "run")
    for _ in range(3):
        model = TD3X.load_checkpoint(tmp_path / "run", env="Pendulum-v1", force_reset=True)
        model.learn(5, reset_num_timesteps=False).save_checkpoint(tmp_path / "run")
    assert len(set(model.replay_buffer.observations[:20:5, 0, 2])) == 4


def test_curved_schedule_says_that_its_table_is_not_exact(tmp_path):
    small(learning_rate=lambda left: 1e-3 * 0.1**left).learn(12).save_checkpoint(tmp_path / "run")
    with pytest.warns(UserWarning, match="not exact: learning_rate goes on from a table"):
        TD3X.load_checkpoint(tmp_path / "run", env="Pendulum-v1").learn(1, reset_num_timesteps=False)
    TD3X.load_checkpoint(tmp_path / "run", env="Pendulum-v1", trust=True).learn(1, reset_num_timesteps=False)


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
    with pytest.warns(UserWarning, match="not exact"):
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


def test_diverged_run_leaves_the_last_good_checkpoint(tmp_path):
    keeper = ResumeCallback(tmp_path / "run", 20)
    with pytest.raises(ValueError, match=r"diverged|NaN"):
        small().learn(100, [keeper, At(45, lambda model: setattr(model, "learning_rate", 1e30))])
    with pytest.warns(UserWarning, match="was left as it was"):
        keeper.on_training_end()  # As rl-zoo3 does, however training ends.
    assert TD3X.load_checkpoint(tmp_path / "run").num_timesteps == 40


def test_path_that_cannot_be_written_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    model = small()
    with pytest.raises(OSError, match="file"):
        model.learn(20, ResumeCallback(tmp_path / "file/run.zip", 100))
    assert model.num_timesteps == 0


def test_script_with_a_bare_name_finds_its_own_checkpoint(tmp_path, capsys):
    for steps in (20, 30):
        resumable.run(tmp_path / "run", steps, save_freq=100)
    assert capsys.readouterr().out.split().count("0") == 1
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def start(path, steps, save_freq, processes=0):
    command = [sys.executable, "-m", "tests.resumable", *map(str, (path, steps, save_freq, processes))]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True)
    return process, int(process.stdout.readline())


def test_run_killed_5_times_ends_as_an_unbroken_one(tmp_path):
    path, steps, rng, starts = tmp_path / "run.zip", 1000, random.Random(0), []
    for _ in range(5):
        process, timestep = start(path, steps, save_freq=7)  # Saving so often, many kills land inside a save.
        with process:
            for _ in range(rng.randint(1, 60)):
                process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(rng.random() / 100)
            process.kill()
        starts.append(timestep)
    for draft in tmp_path.glob(".*.draft"):  # An empty one is spared for a second, and the run may take less.
        os.utime(draft, (0, 0))
    resumable.run(path, steps, save_freq=1000)
    assert len(set(starts)) > 2
    assert same_weights(TD3X.load_checkpoint(path), resumable.build().learn(steps))
    assert [file.name for file in tmp_path.iterdir()] == ["run.zip"]


@needs_signals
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


@needs_signals
def test_sigterm_to_the_whole_process_group_saves(tmp_path):
    process, _ = start(tmp_path / "run.zip", steps=10**6, save_freq=10**6, processes=2)
    for _ in range(50):
        process.stdout.readline()
    os.killpg(process.pid, signal.SIGTERM)
    process.communicate()
    assert process.returncode == -signal.SIGTERM
    model = TD3X.load_checkpoint(tmp_path / "run.zip")
    assert model.replay_buffer.size() * 2 == model.num_timesteps >= 100


def test_run_is_saved_when_its_envs_processes_are_ended_first(tmp_path):
    env = VecNormalize(pendulums(2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": START_METHOD}))

    def end_them(_):
        for process in env.processes:
            process.terminate()
            process.join()

    model = small(env)
    with pytest.raises(ValueError, match="Its process has ended"):
        model.learn(100, [ResumeCallback(tmp_path / "run", 100), At(20, end_them)])
    saved = TD3X.load_checkpoint(tmp_path / "run")
    assert (saved.num_timesteps, saved.replay_buffer.size()) == (20, 10)
    assert same_weights(saved, model)


def test_sigterm_reaches_the_earlier_handler_even_after_an_exception(tmp_path):
    heard = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    with pytest.raises(ZeroDivisionError):
        small().learn(20, [ResumeCallback(tmp_path / "run", 100), At(5, lambda _: 1 / 0)])
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, earlier)
    assert heard == [True]
