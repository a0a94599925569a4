"""Every stored step really happened, whatever the env does with its arrays and whoever else uses it."""

import os
import signal
import sys
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from tests.collect.envs import Faulty, OneArray, all_served
from tests.support import At, Ledger, assert_same_rows, returns, small, stored, vector

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
forks = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


class OwnStep(DummyVecEnv):
    """A subclass that must be stepped through its own method, and that hands out its own infos and buffers."""

    def step_wait(self):
        *result, infos = super().step_wait()
        kept = vars(self).setdefault("kept", [{} for _ in infos])
        for own, info in zip(kept, infos, strict=True):
            own.clear()
            own.update(info)
        return *result, kept


def own_step(*envs):
    return OwnStep([lambda env=env: env for env in envs])


VECTORS = {
    "dummy": vector,
    "subclass": own_step,
    "normalised": lambda *envs: VecNormalize(VecMonitor(vector(*envs))),
    "subclass, normalised": lambda *envs: VecNormalize(own_step(*envs)),
}


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", VECTORS)
def test_reused_observation_arrays_are_copied_before_the_reset(kind, as_dict):
    envs = [OneArray(name, length=3 + name, as_dict=as_dict) for name in range(2)]
    assert_same_rows(stored(small(VECTORS[kind](*envs)).learn(30)), all_served(envs))


@pytest.mark.parametrize("kind", ["dummy", "subclass"])
def test_array_that_a_wrapper_reuses_is_copied_too(kind):
    env, shown = Ledger(), np.zeros(3, np.float32)
    wrapped = gym.wrappers.TransformObservation(env, lambda seen: np.add(seen, 0, out=shown), None)
    assert_same_rows(stored(small(VECTORS[kind](wrapped)).learn(14)), returns(env.served))


def test_envs_may_share_one_array():
    envs = [OneArray(name) for name in range(2)]
    envs[0].shown = envs[1].shown = np.zeros(3, np.float32)
    assert_same_rows(stored(small(vector(*envs)).learn(30)), all_served(envs))


def test_env_may_write_over_its_action():
    class Scribbling(Ledger):
        def step(self, action):
            result = super().step(action)
            action[:] = 99
            return result

    env = Scribbling()
    assert_same_rows(stored(small(env).learn(14)), returns(env.served))


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("timestep", [4, 5], ids=["within an episode", "at its end"])
@pytest.mark.parametrize("kind", VECTORS)
def test_evaluation_in_a_callback_leaves_the_step_that_waits_to_be_stored(kind, timestep, as_dict):
    def evaluate(model):
        evaluate_policy(model, model.env, 2, warn=False)
        del env.served[timestep:]

    env = OneArray(as_dict=as_dict)
    model = small(VECTORS[kind](env), n_steps=2).learn(12, At(timestep, evaluate))
    assert_same_rows(stored(model), returns(env.served, n_steps=2))


def test_two_models_may_take_turns_in_one_env():
    env = Ledger(length=50)
    first, second = small(env, n_steps=3), small(env, n_steps=3)
    for model in (first, second, first):
        model.learn(4, reset_num_timesteps=False)
    assert_same_rows(stored(first), returns(env.served[:4] + env.served[8:], n_steps=3))


@pytest.fixture
def remote():
    made = []
    yield lambda *makers: made.append(SubprocVecEnv(list(makers), start_method="fork")) or made[-1]
    for env in made:
        for process in env.processes:
            process.kill()
            process.join()


def served_remotely(env):
    return [row for served in env.get_attr("served") for row in returns(served)]


@forks
@pytest.mark.parametrize("between_calls", [False, True])
@pytest.mark.parametrize("reset", [lambda env: env.reset(), lambda env: env.env_method("reset", indices=1)])
def test_envs_in_other_processes_give_true_steps_around_a_reset(remote, reset, between_calls):
    env = remote(*(partial(OneArray, name, as_dict=True) for name in range(2)))
    model = small(env).learn(6, None if between_calls else At(4, lambda model: reset(model.env)))
    if between_calls:
        reset(env)
    assert_same_rows(stored(model.learn(20, reset_num_timesteps=False)), served_remotely(env))


@forks
def test_interrupt_while_waiting_for_a_process_leaves_no_stale_reply(remote):
    class Interrupting(Ledger):
        def step(self, action):
            if (self.episode, self.time) == (1, 2):
                time.sleep(0.2)  # Until the learner waits for it.
                os.kill(os.getppid(), signal.SIGINT)
                time.sleep(0.2)
            return super().step(action)

    env = remote(Interrupting)
    model = small(env)
    with pytest.raises(KeyboardInterrupt):
        model.learn(9)
    model.learn(6, reset_num_timesteps=False)
    rows = served_remotely(env)
    assert_same_rows(stored(model), rows[:2] + rows[3:])


@forks
def test_env_whose_process_ends_is_named(remote):
    class Dying(Ledger):
        def step(self, action):
            return os._exit(1) if self.time == 2 else super().step(action)

    with pytest.raises(ValueError, match=r"Env 0 .* at step 6.*Its process has ended"):
        small(remote(Dying, Ledger)).learn(20)


def test_callback_sees_the_info_of_its_step_although_the_env_reuses_it():
    class OneInfo(Ledger):
        def step(self, action):
            *result, _ = super().step(action)
            info["times"][0][:] = self.time
            return *result, info

    info, seen = {"times": [np.zeros(1)]}, []
    small(vector(OneInfo())).learn(3, lambda names, _: seen.append(names["infos"][0]["times"]) or True)
    assert np.ravel(seen).tolist() == [1, 2, 3]


@pytest.mark.parametrize("info", [{"lock": threading.Lock()}, {"episode": 7}, {"episode": {"number": 7}}])
def test_env_may_put_anything_in_its_info(info):
    model = small(Faulty(info=info)).learn(12, log_interval=1)
    assert [record["l"] for record in model.ep_info_buffer] == [5, 5]
