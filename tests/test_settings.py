import copy
import inspect
from typing import TYPE_CHECKING

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.noise import NormalActionNoise

from sb3_td3x import TD3X, MlpPolicy
from tests.support import Ledger, same_weights, small, vector

if TYPE_CHECKING:
    from decimal import Decimal as Unknown

BAD = {
    "learning_rate": [-1e-3, np.nan, "1e-3", None, lambda _: -1.0],
    "critic_learning_rate": [-1, np.inf],
    "exploration_noise": [-0.1, None, "lots"],
    "buffer_size": [0, 10.5, np.inf],
    "learning_starts": [-1],
    "batch_size": [0, True, "8"],
    "tau": [-0.1, 1.5, np.nan],
    "gamma": [-0.1, 99],
    "train_freq": [0, (1, "minute"), "4", (1, "step", 2), ()],
    "gradient_steps": ["-1", 0.5],
    "pessimism": [-0.1, 1.5, "Auto"],
    "horizon_growth": [0.5, float("inf")],
    "schedule_half_life": [0, 0.5],
    "cooldown": [-0.1, 1.5],
    "n_steps": [0],
    "policy_delay": [0, 1.5],
    "target_policy_noise": [-0.1],
    "target_noise_clip": [-0.1, np.nan],
    "stats_window_size": [0],
    "seed": [-1, 2**32, 0.5],
    "engine": ["fast"],
    "target_rule": ["min"],
    "normalize_rewards": ["yes"],
    "saturation_penalty": [-1, np.inf],
    "exploration_correlation": [-0.1, 1.5],
    "recency_bias": [-1, np.inf],
    "prioritized_replay": [True, "per"],
    "action_noise": [0.1, NormalActionNoise(np.zeros(4), np.ones(4))],
    "optimize_memory_usage": ["no"],
    "replay_buffer_class": ["HerReplayBuffer"],
    "replay_buffer_kwargs": [{"n_sampled_goal": 4}, {"n_steps": 3}, "dict()"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "model.zip"
    small().save(path)
    return path


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in BAD.items() for value in values])
def test_bad_value_is_named_at_construction_and_at_load(saved, name, value):
    with pytest.raises(ValueError, match=name):
        small(**{name: value})
    with pytest.raises(ValueError, match=name):
        TD3X.load(saved, **{name: value})


@pytest.mark.parametrize(
    "policy_kwargs",
    [
        {"n_critics": 0},
        {"net_arch": [0]},
        {"net_arch": [8.5]},
        {"net_arch": {"pi": [8]}},
        {"nets": 1},
        {"normalize_observations": "no"},
        {"critic_layer_norm": "no"},
        {"critic_forecasts": "no"},
        {"critic_gain": 0},
    ],
)
def test_bad_policy_setting_is_named(policy_kwargs):
    with pytest.raises(ValueError, match=next(iter(policy_kwargs))):
        small(policy_kwargs=policy_kwargs)


@pytest.mark.parametrize(("name", "value"), [("tau", 1.5), ("batch_size", "8"), ("learning_rate", -1), ("engine", "x")])
def test_bad_assignment_is_named_and_changes_nothing(name, value):
    model = small()
    before = getattr(model, name)
    with pytest.raises(ValueError, match=name):
        setattr(model, name, value)
    assert getattr(model, name) == before


def test_annotations_that_only_a_type_checker_can_read_are_left_alone(tmp_path):
    class Buffer(ReplayBuffer):
        def __init__(self, *arguments: Unknown, note: Unknown | None = None, **options):
            super().__init__(*arguments, **options)

    class Policy(MlpPolicy):
        def __init__(self, *arguments: Unknown, **options: Unknown):
            super().__init__(*arguments, **options)

    class Model(TD3X):
        def __init__(self, policy: Unknown, env: Unknown, **options):
            super().__init__(policy, env, **options)

    model = small(policy=Policy, algo=Model, replay_buffer_class=Buffer, replay_buffer_kwargs={"note": 1}).learn(12)
    model.save_checkpoint(tmp_path / "run")
    assert same_weights(Model.load_checkpoint(tmp_path / "run"), model)


def test_arguments_have_sb3s_order_and_defaults():
    ours, theirs = (list(inspect.signature(algo).parameters.values()) for algo in (TD3X, TD3))
    assert [(one.name, one.default) for one in ours[: len(theirs)]] == [(one.name, one.default) for one in theirs]
    assert {one.kind for one in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


def test_numbers_as_people_write_them_give_the_same_run():
    loose = small(
        buffer_size=4e2, batch_size=np.int64(8), train_freq=[1, "step"], gamma=np.float64(0.99), seed=np.int32(0)
    )
    assert same_weights(loose.learn(14), small().learn(14))


@pytest.mark.parametrize(
    ("space", "error", "message"),
    [
        (spaces.Box(0, 9, (1,), np.int64), ValueError, "int64"),
        (spaces.Box(-np.inf, 1, (1,)), AssertionError, "finite"),
        (spaces.Discrete(3), AssertionError, "Discrete"),
        (spaces.MultiBinary(3), AssertionError, "MultiBinary"),
    ],
)
def test_other_action_spaces_are_refused_by_name(space, error, message):
    with pytest.raises(error, match=message):
        small(Ledger(action_space=space))


def test_counting_episodes_needs_a_single_env():
    with pytest.raises(ValueError, match="train_freq"):
        small(vector(Ledger(), Ledger()), train_freq=(1, "episode"))


def test_schedule_that_turns_negative_is_named():
    with pytest.raises(ValueError, match="learning_rate at progress_remaining"):
        small(learning_rate=lambda left: left - 0.2).learn(20)


def test_callers_dicts_are_left_alone():
    env = FakeImageEnv(screen_height=36, screen_width=36, channel_first=True, discrete=False)
    options = {"policy_kwargs": {"normalize_images": False, "features_extractor_kwargs": {"features_dim": 4}}}
    options["replay_buffer_kwargs"] = {"handle_timeout_termination": True}
    before = copy.deepcopy(options)
    model = TD3X("CnnPolicy", env, buffer_size=10, n_steps=3, **options)
    assert options == before
    assert model.policy_kwargs == before["policy_kwargs"]


def test_mistyped_name_at_load_gives_a_warning(saved):
    with pytest.warns(UserWarning, match="learning_rat"):
        TD3X.load(saved, learning_rat=0.1)
