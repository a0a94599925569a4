"""What an env gets wrong is named with its step, and what is merely unusual works."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor, VecNormalize

from tests.collect.envs import Faulty, Reshaped
from tests.support import Ledger, Spaces, assert_same_rows, returns, small, stored, vector

WAYS_IN = {
    "bare": lambda env: env,
    "time limit": lambda env: gym.wrappers.TimeLimit(env, 99),
    "make_vec_env": lambda env: make_vec_env(lambda: env),
    "normalised": lambda env: VecNormalize(VecMonitor(vector(env))),
    "gymnasium": lambda env: gym.vector.SyncVectorEnv([lambda: env]),
    "gymnasium, wrapped": lambda env: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([lambda: env])),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_reward_of_shape_one_is_stored_as_a_number(way):
    env = Ledger()
    model = small(WAYS_IN[way](Reshaped(env)), seed=None).learn(12)
    assert_same_rows(stored(model), returns(env.served))
    assert model.ep_info_buffer[0]["r"] == 15 + 5 / 8


@pytest.mark.parametrize(
    "unusual",
    [
        {"reward": np.array([[3.125]])},
        {"reward": [3.125]},
        {"reward": torch.tensor([3.125])},
        {"terminated": np.array([False]), "truncated": 0},
        {"observation": [0, 1, 3]},
        {"observation": np.array([[0.0], [1.0], [3.0]])},
        {"observation": torch.tensor([0.0, 1, 3])},
    ],
    ids=str,
)
def test_other_forms_of_the_right_values_work(unusual):
    env = Faulty(**unusual)
    assert_same_rows(stored(small(env).learn(4)), returns(env.served))


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("reward", None, "None as its reward"),
        ("reward", "1", "'1' as its reward"),
        ("reward", 1j, "1j as its reward"),
        ("reward", np.ones(2), r"shape \(2,\) as its reward"),
        ("reward", np.array([np.nan]), "nan as its reward"),
        ("terminated", None, "None as its terminated flag"),
        ("truncated", 0.5, "0.5 as its truncated flag"),
        ("truncated", np.zeros(2, bool), r"shape \(2,\) as its truncated flag"),
        ("info", None, "None as its info"),
        ("observation", None, "None as its observation"),
        ("observation", 1.0, "1.* as its observation"),
        ("observation", np.ones(4), r"shape \(4,\) as its observation"),
        ("observation", [1, [2], 3], r"\[1, \[2\], 3\] as its observation"),
        ("observation", np.float32([0, np.inf, 0]), r"inf as its observation at index \[1\]"),
    ],
    ids=str,
)
def test_fault_is_named_with_its_field_and_step_and_not_stored(way, field, value, message):
    env = Faulty(**{field: value})
    model = small(WAYS_IN[way](env), seed=None)
    with pytest.raises(ValueError, match=f"{message} at step 3"):
        model.learn(9)
    assert_same_rows(stored(model), returns(env.served[:2]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": ...}, r"the keys \['achieved_goal', 'desired_goal'\] as its observation"),
        ({"desired_goal": np.ones(2)}, r"shape \(2,\) as its observation 'desired_goal'"),
    ],
)
def test_faulty_part_of_a_dict_is_named_with_its_env(changes, message):
    observation = {key: part for key, part in (Ledger(as_dict=True).look() | changes).items() if part is not ...}
    with pytest.raises(ValueError, match=f"Env 1 returned .*{message} at step 6"):
        small(vector(Ledger(as_dict=True), Faulty(1, as_dict=True, observation=observation))).learn(20)


@pytest.mark.parametrize(
    ("space", "value"),
    [(spaces.Discrete(3), 3), (spaces.MultiDiscrete([2, 2]), [0, -1]), (spaces.Box(0, 9, (1,), np.uint8), [0.5])],
    ids=str,
)
def test_value_that_a_space_of_whole_numbers_cannot_hold_is_named(space, value):
    env = Spaces(space)
    env.step = lambda _: (value, 0, False, False, {})
    with pytest.raises(ValueError, match=r"as its observation at step 1.*whole number"):
        small(env).learn(2)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [("step", (np.ones(3), 0, False, {}), "4 values as its step"), ("reset", np.ones(3), r"\(3,\) as its reset")],
)
def test_interface_of_the_old_gym_is_named(method, result, message):
    env = Ledger()
    setattr(env, method, lambda *_, **__: result)
    with pytest.raises(ValueError, match=message):
        small(env).learn(2)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (1, np.zeros(3), "3 values as its rewards"),
        (1, [None, None], r"\[None, None\] as its rewards"),
        (3, {"a": np.ones(2), "b": np.ones(2)}, "as its infos"),
        (2, np.ones(2, bool), r"nothing as its info\['terminal_observation'\]"),
    ],
)
def test_fault_of_a_vector_wrapper_is_named(place, value, message):
    class Spoiling(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            result = [*self.venv.step_wait()[:3], [{"TimeLimit.truncated": True}] * 2]
            result[place] = value
            return result

    with pytest.raises(ValueError, match=f"{message} at step 2"):
        small(Spoiling(vector(Ledger(), Ledger()))).learn(4)
