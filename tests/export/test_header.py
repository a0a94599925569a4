import copy
import ctypes
import os
import shutil
import subprocess
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from sb3_td3x import MlpPolicy
from sb3_td3x.export.c_text import FORMULAS
from sb3_td3x.observations.parts import parts
from tests.support import Spaces, small, vector

C, CPP = ("gcc", "-std=c99", "-Wdeclaration-after-statement"), ("g++", "-std=c++11", "-xc++", "-Wold-style-cast")
STRICT = ["-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wdouble-promotion", "-Wvla", "-Werror"]
PROGRAM = """
#include <policy.h>
#include <policy.h>
#ifdef __cplusplus
extern "C" {
#endif
static NAME_state states[2];
void reset(int plant) { NAME_reset(states + plant); }
int act(int plant, const float *observation, float *action) { return NAME_act(states + plant, observation, action); }
#ifdef __cplusplus
}
#endif
"""
PRESSURE = spaces.Box(100, 110, (2,))
PARTS = {"speed": PRESSURE, "gear": spaces.Discrete(4), "grid": spaces.Box(-3, 9, (2, 2)), "truth": PRESSURE}
MIXED = spaces.Dict([*PARTS.items(), ("modes", spaces.MultiDiscrete([2, 3])), ("bits", spaces.MultiBinary(3))])
NORMALIZED = {"normalize_observations": True}


class Built:
    """A model's header, compiled with every warning as an error."""

    def __init__(self, folder, model, compiler=C, file="servo.h", name="servo"):
        if not shutil.which(compiler[0]):
            pytest.skip(f"{compiler[0]} is not installed")
        model.export(folder / file)
        self.header, self.shape = (folder / file).rename(folder / "policy.h"), model.action_space.shape
        (folder / "main.c").write_text(PROGRAM.replace("NAME", name))
        command = [*compiler, *STRICT, "-O2", "-shared", "-fPIC", "-I.", "main.c", "-lm", "-o", "main.so"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        self.library = ctypes.CDLL(os.fspath(folder / "main.so"))

    def act(self, observation, plant=0):
        """Dict observations must be in the space's order."""
        flat = np.float32(np.concatenate([np.ravel(part) for part in parts(observation).values()]))
        action = np.full(self.shape, np.nan, np.float32)
        self.is_sound = self.library.act(plant, flat.ctypes, action.ctypes)
        return action


def assert_acts_alike(built, model, space, prepare=lambda observation: observation):
    """On two plants in turn, one of which begins a second episode."""
    states, actions, unseen = [None, None], [], getattr(model.policy, "critic_only_keys", ())
    for step in range(24):
        plant, observation = step % 2, space.sample()
        if step == 11:
            states[plant] = None
            built.library.reset(plant)
        expected, states[plant] = model.predict(prepare(observation), states[plant])
        if isinstance(space, spaces.Dict):
            observation = {key: observation[key] for key in space if key not in unseen}
        actions.append(built.act(observation, plant))
        np.testing.assert_allclose(actions[-1], expected, rtol=1e-5, atol=2e-5)
        assert built.is_sound
    assert np.std(actions, axis=0).max() > 1e-3


@pytest.mark.parametrize("compiler", [C, CPP], ids=["C", "C++"])
def test_header_earns_the_models_return_in_closed_loop(tmp_path, compiler):
    wrapper = VecNormalize(make_vec_env("Pendulum-v1"))
    model = small(wrapper, history=4, policy_kwargs=NORMALIZED).learn(40)
    built, env, state = Built(tmp_path, model, compiler), gym.make("Pendulum-v1"), [None]

    def predict(observation):
        action, state[0] = model.predict(wrapper.normalize_obs(observation), state[0])
        return action

    def earned(controller):
        observation, total = env.reset(seed=0)[0], 0
        for _ in range(100):
            observation, reward, *_ = env.step(controller(observation))
            total += reward
        return total

    assert earned(built.act) == pytest.approx(earned(predict), rel=1e-4)


@pytest.mark.parametrize(("compiler", "length"), [(C, 1), (C, 2), (CPP, 3)])
def test_every_kind_of_part_with_both_normalisers_and_without_the_critics_keys(tmp_path, compiler, length):
    actions = spaces.Box(np.array([[-7.0, 3], [0, 1]]), np.array([[1.0, 3], [9, 2]]), dtype=np.float64)
    env = VecNormalize(vector(Spaces(copy.deepcopy(MIXED), actions)), norm_obs_keys=["speed", "truth"], clip_obs=1)
    model = small(env, history=length, policy_kwargs=NORMALIZED | {"critic_only_keys": ["truth"]}).learn(14)
    assert_acts_alike(Built(tmp_path, model, compiler), model, MIXED, env.normalize_obs)


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(-1, 1, (2, 3)), spaces.Box(-1, 1, (1,), np.float64)])
def test_lone_observation_of_any_kind(tmp_path, space, length):
    model = small(Spaces(space), history=length, policy_kwargs={"net_arch": []})
    assert_acts_alike(Built(tmp_path, model), model, space)


WITH_OPTIONS = [partial(nn.GELU, "tanh"), partial(nn.ELU, 0.3), partial(nn.Softplus, 2, 1), partial(nn.Hardtanh, -2, 3)]


@pytest.mark.parametrize("activation", [*FORMULAS, *WITH_OPTIONS, nn.Dropout])
def test_activation_is_torchs(tmp_path, activation):
    model = small(Spaces(space := spaces.Box(-9, 9, (3,))), policy_kwargs={"activation_fn": activation})
    assert_acts_alike(Built(tmp_path, model), model, space)


def test_sb3s_policy_is_written(tmp_path):
    model = small(policy=TD3Policy)
    assert_acts_alike(Built(tmp_path, model), model, model.observation_space)


def test_spread_that_float32_can_barely_hold_is_normalised_as_in_float64(tmp_path):
    env = VecNormalize(vector(Spaces(space := spaces.Box(101_325, 101_326, (2,)))), clip_obs=np.inf)
    env.obs_rms.mean[:], env.obs_rms.var[:] = 101_325.5039, 0.1
    assert_acts_alike(Built(tmp_path, model := small(env)), model, space, env.normalize_obs)


def test_saturated_action_is_inside_bounds_that_a_float_cannot_hold(tmp_path):
    model = small(Spaces(PRESSURE, space := spaces.Box(-0.1, 0.1, (2,), np.float64)))
    model.actor.mu[-2].bias.data[:] = torch.tensor([-999, 999])
    action = Built(tmp_path, model).act(PRESSURE.sample())
    assert np.float64(action) in space and action == pytest.approx([-0.1, 0.1])


def test_bad_sample_repeats_the_last_action_and_is_forgotten(tmp_path):
    model = small(Spaces(space := spaces.Box(-1, 1, (2,)), spaces.Box(0, 8, (1,))), history=3)
    model.actor.mu[0].weight.data *= 20
    built = Built(tmp_path, model)
    assert (built.act([np.nan, 0]), built.is_sound) == (4, 0)
    for bad in (np.nan, np.inf, -np.inf):
        last = built.act(observation := space.sample())
        assert last == built.act(observation, plant=1)
        assert (built.act([0, bad]), built.is_sound) == (last, 0)
    assert (built.act([3e38, -3e38]), built.is_sound) == (last, 0)  # The layers overflow.
    assert [np.isfinite(built.act(space.sample())) for _ in range(3)] == [True] * 3 and built.is_sound


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("2-axis  Kühler.v1.H", "policy_2_axis_Kuhler_v1"),
        ("温度.h", "policy"),
        ("__int $name;#error.h", "int_name_error"),
    ],
)
def test_files_name_and_keys_stay_text(tmp_path, file, name):
    keys = ["*/ #error /*", "two\nlines\\", "what??/", "$name {size} %s", "°C \N{RIGHT-TO-LEFT OVERRIDE}"]
    model = small(Spaces(space := spaces.Dict([(key, spaces.Box(-1, 1, (1,))) for key in keys])), history=2)
    built = Built(tmp_path, model, CPP, file, name)
    assert_acts_alike(built, model, space)
    assert "observation[3] to [3]: '$name {size} %s'" in built.header.read_text("ascii")


def test_two_headers_share_a_file_and_need_only_libm(tmp_path):
    Built(tmp_path, small(history=2, policy_kwargs={"activation_fn": nn.ELU}))
    small().export(tmp_path / "pump.h")
    (tmp_path / "both.c").write_text(
        '#include "pump.h"\n#include "policy.h"\n'
        "int both(pump_state *pump, servo_state *servo, float *x) {\n"
        "    return pump_act(pump, x, x + PUMP_OBSERVATION_SIZE) + servo_act(servo, x, x + SERVO_HISTORY);\n}\n"
    )
    alone = ["-ffreestanding", "-fno-stack-protector", "-shared", "-fPIC", "-nostdlib", "-Wl,--no-undefined"]
    subprocess.run([*C, *STRICT, *alone, "both.c", "-lm"], cwd=tmp_path, check=True)


class Limited(MlpPolicy):
    def _predict(self, observation, deterministic=False):
        return torch.where(observation[:, 2:] > 7.9, 0, super()._predict(observation))


class Squared(FlattenExtractor):
    def forward(self, observations):
        return observations**2


def edited(change):
    change((model := small()).actor)
    return model


REFUSED = {
    "it observes an image": lambda: small(Spaces(spaces.Box(0, 255, (1, 36, 36), np.uint8)), "CnnPolicy"),
    "its features come from a Squared": lambda: small(policy_kwargs={"features_extractor_class": Squared}),
    "its actor has a PReLU": lambda: small(policy_kwargs={"activation_fn": nn.PReLU}),
    "Limited._predict is code of your own": lambda: small(policy=Limited),
    "its Linear has a forward hook": lambda: edited(lambda actor: actor.mu[0].register_forward_hook(lambda *_: None)),
    "holds the number inf": lambda: edited(lambda actor: actor.mu[0].bias.data.fill_(np.inf)),
    "too wide for a float": lambda: small(Spaces(PRESSURE, spaces.Box(-1e300, 1e300, (1,), np.float64))),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_network_that_cannot_be_written_is_refused_with_the_reason(tmp_path, reason):
    with pytest.raises(ValueError, match=reason):
        REFUSED[reason]().export(tmp_path / "servo.h")
    assert not list(tmp_path.iterdir())
