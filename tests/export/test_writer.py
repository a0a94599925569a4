import copy
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import TD3
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from sb3_td3x import TD3X
from sb3_td3x.observations.parts import each
from tests.support import ROOT, Ledger, Spaces, exported, same_weights, small, vector

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
PRESSURE = spaces.Box(100, 110, (2,))
MIXED = spaces.Dict(
    [
        ("pressure", PRESSURE),
        ("camera", IMAGE),
        ("gear", spaces.Discrete(4)),
        ("action", spaces.Box(-3, 9, (2, 2))),
        ("linear", spaces.MultiDiscrete([2, 3])),
        ("switches", spaces.MultiBinary(3)),
    ]
)
UNSIGHTED = spaces.Dict([(key, part) for key, part in MIXED.items() if key != "camera"])
ACTIONS = spaces.Box(np.array([[-7.0, 3], [0, 1]]), np.array([[1.0, 3], [100, 2]]), dtype=np.float64)


class Halved(TD3Policy):
    def _predict(self, observation, deterministic=False):
        return super()._predict(observation) / 2


def batch(space, rows):
    return each(lambda *parts: np.array(parts), *(space.sample() for _ in range(rows)))


def assert_acts_alike(path, model, space, prepare=lambda observations: observations):
    function = exported(path)
    for rows in (1, 3, 1100 if isinstance(space, spaces.Box) else 9):
        observations = batch(space, rows)
        expected = model.predict(prepare(observations))[0]
        found = function(each(lambda part: part.astype(np.float32), observations))
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert found.std(0).max() > 1e-3


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_every_kind_of_observation_with_both_normalisers(tmp_path, suffix):
    env = VecNormalize(vector(Spaces(copy.deepcopy(MIXED), ACTIONS)), norm_obs_keys=["pressure"], clip_obs=1)
    model = small(env, policy_kwargs={"normalize_observations": True}).learn(14)
    model.export(tmp_path / f"policy{suffix}")
    assert_acts_alike(tmp_path / f"policy{suffix}", model, MIXED, env.normalize_obs)
    assert [path.name for path in tmp_path.iterdir()] == [f"policy{suffix}"]
    assert str(ROOT).encode() not in (tmp_path / f"policy{suffix}").read_bytes()


def test_spread_that_float32_can_barely_hold_is_normalised_as_in_float64(tmp_path):
    space = spaces.Box(101_325, 101_326, (2,))
    env = VecNormalize(vector(Spaces(space)))
    env.obs_rms.mean[:], env.obs_rms.var[:] = 101_325.5039, 0.1  # Float32 has steps of 0.0078 here.
    model = small(env)
    model.export(tmp_path / "policy.onnx")
    assert_acts_alike(tmp_path / "policy.onnx", model, space, env.normalize_obs)


def test_policy_with_a_constant_input_is_exported(tmp_path):
    model = small(Ledger(), policy_kwargs={"normalize_observations": True}).learn(14)
    model.export(tmp_path / "policy.pt2")
    assert_acts_alike(tmp_path / "policy.pt2", model, spaces.Box(0, 5, (3,)))


def with_state(path):
    """An exported file, as a function from observations and states to actions and the next states."""
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda *inputs: [one.numpy() for one in module(*(each(torch.from_numpy, one) for one in inputs))]
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return lambda seen, state: session.run(
        ["next_action" if isinstance(seen, dict) else "action", "next_state"],
        (seen if isinstance(seen, dict) else {"observation": seen}) | {"state": state},
    )


@pytest.mark.parametrize(
    ("suffix", "space", "length"),
    [(".onnx", PRESSURE, 2), (".onnx", UNSIGHTED, 3), (".pt2", PRESSURE, 4), (".pt2", MIXED, 2)],
)
def test_file_carries_the_history_in_its_state(tmp_path, suffix, space, length):
    keys = ["pressure"] if isinstance(space, spaces.Dict) else None
    env = VecNormalize(vector(Spaces(copy.deepcopy(space), ACTIONS)), norm_obs_keys=keys)
    model = small(env, history=length, policy_kwargs={"normalize_observations": True}).learn(12)
    model.export(path := tmp_path / f"policy{suffix}")
    function, state, remembered = with_state(path), np.zeros((3, model.policy.window.state_size), np.float32), None
    for step in range(7):
        observations, starts = batch(space, 3), np.array([False, step == 4, False])
        expected, remembered = model.predict(env.normalize_obs(observations), remembered, starts)
        state[starts] = 0
        actions, state = function(each(lambda part: part.astype(np.float32), observations), state)
        np.testing.assert_allclose(actions, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_file_does_without_the_critics_keys(tmp_path, suffix):
    space = spaces.Dict(camera=IMAGE, sensor=PRESSURE, truth=spaces.Box(5, 9, (3,)))
    env = VecNormalize(vector(Spaces(space)), norm_obs_keys=["sensor", "truth"])
    options = {"critic_only_keys": ["camera", "truth"], "normalize_observations": True}
    model = small(env, policy_kwargs=options).learn(12)
    model.export(path := tmp_path / f"policy{suffix}")
    observations = batch(space, 5)
    expected = model.predict(env.normalize_obs(observations))[0]
    np.testing.assert_allclose(exported(path)({"sensor": observations["sensor"]}), expected, atol=1e-4)


def test_onnx_is_written_without_a_runtime_and_its_state_gives_way_to_a_key(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    small(Spaces(spaces.Dict(state=PRESSURE)), history=2).export(tmp_path / "policy.onnx")
    graph = onnx.load(tmp_path / "policy.onnx").graph
    assert [end.name for end in (*graph.input, *graph.output)] == [
        "state",
        "policy_state",
        "action",
        "next_policy_state",
    ]


def test_onnx_interface_has_plain_names(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    small().export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    ends = [(end.name, end.shape) for end in (*session.get_inputs(), *session.get_outputs())]
    assert ends == [("observation", ["batch", 3]), ("action", ["batch", 1])]


def test_file_holds_the_actor_alone_and_the_run_is_undisturbed(tmp_path):
    model, twin = (small(policy_kwargs={"net_arch": [16]}).learn(15) for _ in range(2))
    model.export(tmp_path / "policy.pt2")
    assert same_weights(model.learn(5), twin.learn(5))
    with zipfile.ZipFile(tmp_path / "policy.pt2") as archive:
        assert not any(
            b"critic" in archive.read(name) or b"target." in archive.read(name) for name in archive.namelist()
        )


@pytest.mark.parametrize(
    "reopen",
    [
        lambda path: TD3X.load(path),
        lambda path: TD3X.load(path, env=Spaces(PRESSURE)),
        lambda path: TD3X.load(path, env=VecNormalize(vector(Spaces(PRESSURE)))),
        lambda path: TD3X.load_checkpoint(path),
    ],
)
def test_saved_model_remembers_vec_normalize(tmp_path, reopen):
    env = VecNormalize(vector(Spaces(PRESSURE)))
    model = small(env).learn(14)
    model.save_checkpoint(tmp_path / "first")
    reopen(tmp_path / "first").save(tmp_path / "second")
    TD3X.load(tmp_path / "second").export(tmp_path / "policy.pt2")
    assert_acts_alike(tmp_path / "policy.pt2", model, PRESSURE, env.normalize_obs)


def test_statistics_outlast_a_change_of_env_until_training_goes_on(tmp_path):
    space = spaces.Box(2, 3, (2,))
    env = VecNormalize(vector(Spaces(space)))
    model = small(env).learn(14)
    model.set_env(Spaces(space))
    model.export(tmp_path / "policy.pt2")
    assert_acts_alike(tmp_path / "policy.pt2", model, space, env.normalize_obs)
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        model.learn(2)
    model.set_env(other := VecNormalize(vector(Spaces(space))))
    model.learn(9).export(tmp_path / "policy.pt2")
    assert_acts_alike(tmp_path / "policy.pt2", model, space, other.normalize_obs)


def test_normalised_images_are_taken_as_the_env_gives_them(tmp_path):
    env = VecNormalize(VecTransposeImage(vector(Spaces(IMAGE))))
    model = small(env).learn(5)
    model.export(tmp_path / "policy.pt2")
    assert_acts_alike(tmp_path / "policy.pt2", model, IMAGE, lambda raw: env.normalize_obs(np.moveaxis(raw, -1, 1)))


def test_frames_stacked_inside_vec_normalize_are_the_input(tmp_path):
    env = VecNormalize(VecFrameStack(vector(Spaces(spaces.Box(2, 3, (2,)))), 3))
    model = small(env).learn(14)
    model.export(tmp_path / "policy.pt2")
    assert_acts_alike(tmp_path / "policy.pt2", model, spaces.Box(2, 3, (6,)), env.normalize_obs)


def test_users_policy_is_exported_in_evaluation_mode(tmp_path):
    model = small(policy=Halved, policy_kwargs={"activation_fn": nn.Dropout}).learn(14)
    model.export(tmp_path / "policy.pt2")
    assert_acts_alike(tmp_path / "policy.pt2", model, model.observation_space)


def test_file_that_would_act_otherwise_is_not_written(tmp_path):
    class Cautious(TD3X):
        def predict(self, *arguments, **options):
            return 0.9 * super().predict(*arguments, **options)[0], None

    class Forgetful(TD3X):
        def predict(self, observation, state=None, **options):
            return super().predict(observation, None, **options)

    path, diverged = tmp_path / "policy.pt2", small()
    path.write_text("the old file")
    diverged.actor.mu[0].bias.data.fill_(np.nan)
    for model in (small(algo=Cautious), small(algo=Forgetful, history=2), diverged):
        with pytest.raises(ValueError, match="differ from predict's"):
            model.export(path)
    assert path.read_text() == "the old file"


def test_what_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"\.onnx, \.pt2 or \.h"):
        small().export(tmp_path / "policy.pt")
    with pytest.raises(ValueError, match="VecFrameStack changes observations after VecNormalize"):
        small(VecFrameStack(VecNormalize(vector(Ledger())), 2)).export(tmp_path / "policy.pt2")
    small(algo=TD3).save(tmp_path / "sb3")
    with pytest.raises(ValueError, match="does not say whether"):
        TD3X.load(tmp_path / "sb3").export(tmp_path / "policy.pt2")


@pytest.mark.parametrize("module", ["onnx.reference", "onnxscript"])
def test_missing_extra_is_named(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"^{module} is not installed. Run: pip install 'sb3-td3x\[onnx\]'$"):
        small().export(tmp_path / "policy.onnx")
