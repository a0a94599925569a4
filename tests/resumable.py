"""A training script as a cluster job would have it. It prints the timestep at its start and after each step."""

import sys
from pathlib import Path

from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_td3x import TD3X, ResumeCallback
from tests.support import small


def make_env(processes=0):
    kind, options = (SubprocVecEnv, {"start_method": "fork"}) if processes else (DummyVecEnv, None)
    return VecNormalize(make_vec_env("Pendulum-v1", processes or 1, vec_env_cls=kind, vec_env_kwargs=options))


def build(processes=0):
    return small(make_env(processes), n_steps=3)


def run(path, steps, save_freq, processes=0):
    model = TD3X.load_checkpoint(path, env=make_env(processes)) if path.exists() else build(processes)

    def report(*_):
        print(model.num_timesteps, flush=True)
        return True

    report()
    callbacks = [ResumeCallback(path, save_freq), ConvertCallback(report)]
    model.learn(steps - model.num_timesteps, callbacks, reset_num_timesteps=False)


if __name__ == "__main__":
    run(Path(sys.argv[1]), *map(int, sys.argv[2:]))
