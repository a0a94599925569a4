import enum
import io
import json
import math
import re
import sys
import threading
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_td3x import TD3X, Rule, preset
from sb3_td3x.persistence.encoding import PYTHON
from tests.persistence.archives import members_of, write_zip
from tests.support import ROOT, Ledger, Spaces, same_weights, small


def reloaded(model, kind=TD3X, **options):
    model.save(file := io.BytesIO())
    return kind.load(file, **options)


def as_if_from_another_python(path):
    members = members_of(path)
    write_zip(path, members | {"data": members["data"].replace(f'"python":"{PYTHON}"'.encode(), b'"python":"3.9"')})


class Mood(enum.Enum):
    CALM = 1


class OwnNoise(ActionNoise):
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return np.zeros(1)


class OwnExtractor(FlattenExtractor):
    pass


class OwnBuffer(ReplayBuffer):
    pass


class OwnRule(Rule):
    weight: float = 0.1
    bend: object = None


class OwnModel(TD3X):
    pass


def test_values_come_back_as_they_were():
    values = [
        *(None, True, 2**70, -0.0, math.inf, math.nan, "\ud800é", b"\0a", Path("a/b"), Mood.CALM, torch.nn.ELU, float),
        *((1, [2]), {3}, frozenset("a"), deque([1], 5), OrderedDict(b=1), {1: 2, (3,): 4}, {"$": "pickle"}, {}, []),
        *(np.float32(0.1), np.int8(-3), np.bool_(1), np.dtype("<f2"), np.zeros((0, 2)), np.array(1.5), np.array(["a"])),
        *(np.arange(6).reshape(2, 3).T, np.array([{}, None]), torch.ones(2, dtype=torch.bfloat16), torch.tensor(3)),
        *(torch.float16, torch.device("cpu"), spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])),
        *(spaces.MultiBinary([2, 2]), spaces.Dict([("b", spaces.Box(0, 1)), ("a", spaces.Discrete(2))])),
    ]
    model = small()
    model.notes = values
    assert [(type(one), repr(one)) for one in reloaded(model).notes] == [(type(one), repr(one)) for one in values]


@pytest.mark.parametrize(
    "settings",
    [
        preset("strong") | {"learning_starts": 10, "buffer_size": 99},
        preset("dq_ac") | {"learning_starts": 10, "buffer_size": 99, "policy_kwargs": None},
        {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1))},
        {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"goal_selection_strategy": "final"}},
        {"policy_kwargs": {"optimizer_class": RMSpropTFLike, "activation_fn": torch.nn.GELU}},
    ],
)
def test_ordinary_file_is_json_and_arrays_alone(tmp_path, settings):
    model = small(Ledger(as_dict=True), **settings).learn(17)
    model.save_checkpoint(tmp_path / "run")
    with np.load(tmp_path / "run") as archive:  # It refuses pickles.
        assert json.loads(archive["data"])["sb3_td3x_format"] == 2
        arrays = [archive[name] for name in archive if name != "data"]
    assert all(isinstance(array, np.ndarray) for array in arrays)
    assert any(np.array_equal(array, model.replay_buffer.rewards[: model.num_timesteps]) for array in arrays)
    assert not any(array.shape[:1] == (model.replay_buffer.buffer_size,) and array.ndim > 1 for array in arrays)
    assert same_weights(TD3X.load_checkpoint(tmp_path / "run", Ledger(as_dict=True)), model)


def test_users_classes_need_no_flag_once_they_are_imported(tmp_path):
    settings = {"replay_buffer_class": OwnBuffer, "policy_kwargs": {"features_extractor_class": OwnExtractor}}
    small(action_noise=OwnNoise(), **settings).learn(12).save_checkpoint(tmp_path / "run")
    model = TD3X.load_checkpoint(tmp_path / "run")
    assert (type(model.replay_buffer), type(model.actor.features_extractor)) == (OwnBuffer, OwnExtractor)
    assert (model.replay_buffer.size(), model.action_noise.calls) == (12, 12)


def test_what_can_only_be_a_pickle_has_two_ways_out(tmp_path):
    options = {"activation_fn": lambda: torch.nn.LeakyReLU(0.3)}
    model, path = small(policy_kwargs=options), tmp_path / "model.zip"
    model.save(path)
    with pytest.raises(ValueError, match=r"policy_kwargs is a pickled function.*policy_kwargs=\.\.\..*trust=True"):
        TD3X.load(path)
    assert TD3X.load(path, trust=True).actor.mu[1].negative_slope == 0.3
    as_if_from_another_python(path)
    with pytest.raises(ValueError, match=r"policy_kwargs is code from Python 3\.9"):
        TD3X.load(path, trust=True)
    assert same_weights(TD3X.load(path, policy_kwargs=model.policy_kwargs), model)


POINTS = np.random.default_rng(0).random(200).tolist()


@pytest.mark.parametrize(
    ("schedule", "error"),
    [
        (lambda left: 0.3 * left + 0.1, 1e-12),
        (lambda left: 0.1 if left > 1 / 3 else 0.01, 0),
        (lambda left: 1 + math.cos(math.pi * left) / 2, 1e-7),
    ],
)
def test_schedule_goes_on_from_its_table_under_any_python(tmp_path, schedule, error):
    small(exploration_noise=schedule).save(path := tmp_path / "model.zip")
    TD3X.load(path).save(path)  # The code is kept, though it is not run.
    assert TD3X.load(path, trust=True).exploration_noise.__code__.co_code == schedule.__code__.co_code
    as_if_from_another_python(path)
    for trust in (False, True):
        found = TD3X.load(path, trust=trust).exploration_noise
        np.testing.assert_allclose([*map(found, POINTS)], [*map(schedule, POINTS)], rtol=error)


def test_schedule_that_cannot_be_pickled_is_saved_as_its_table():
    lock = threading.Lock()
    assert reloaded(small(learning_rate=lambda left: left + lock.locked()), trust=True).learning_rate(0.25) == 0.25


def test_schedule_with_a_state_is_not_tabulated_or_moved_on_by_saving():
    class Counting:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return 1 / self.calls

    model = small(exploration_noise=Counting())
    calls = model.exploration_noise.calls
    with pytest.raises(ValueError, match="exploration_noise is a pickled Counting"):
        reloaded(model)
    assert model.exploration_noise.calls == calls


def test_schedule_that_fails_somewhere_is_still_saved():
    model = small(learning_rate=lambda left: [0.1, 0.2][int(2 - 2 * left)])
    assert reloaded(model, trust=True).learning_rate(0.25) == 0.2


def test_rule_comes_back_with_its_schedule_as_a_table_and_no_other_function(tmp_path):
    model = reloaded(small(rule=OwnRule, rule_kwargs={"weight": lambda left: left / 4}).learn(12))
    assert (model.rule, model.rule_kwargs["weight"](0.5)) == (OwnRule, 0.125)
    with pytest.raises(ValueError, match="rule_kwargs is a pickled function"):
        reloaded(small(rule=OwnRule, rule_kwargs={"bend": lambda error: error * 2}))


def test_subclass_comes_back_as_itself_with_its_attributes():
    model = small(algo=OwnModel)
    model.gain = 3
    loaded = reloaded(model)
    assert (type(loaded), loaded.gain) == (OwnModel, 3)
    assert type(reloaded(small(), OwnModel)) is OwnModel
    with pytest.warns(UserWarning, match="saved by another class"):
        reloaded(model, type("Other", (TD3X,), {}))


def test_subclass_that_is_not_imported_does_not_load_as_plain_td3x(tmp_path):
    small(algo=OwnModel).save(path := tmp_path / "model.zip")
    members = members_of(path)
    write_zip(path, members | {"data": members["data"].replace(b":OwnModel", b":Absent")})
    with pytest.raises(ValueError, match=r"Absent, which is not imported.*model_class=TD3X"):
        TD3X.load(path)
    assert type(TD3X.load(path, model_class=TD3X)) is TD3X


def test_other_files_are_told_apart(tmp_path):
    model = small()
    model.save(path := tmp_path / "model.zip")
    model.save_replay_buffer(buffer := tmp_path / "buffer.pkl")
    for file, opener in ((path, r"load\(\)"), (buffer, "load_replay_buffer")):
        for one in (file, ROOT / "tests/data/format1/plain" / file.name):
            with pytest.raises(ValueError, match=f"no checkpoint.*{opener}"):
                TD3X.load_checkpoint(one)
    with pytest.raises(ValueError, match="holds a model, which has no replay_buffer"):
        model.load_replay_buffer(path)
    with pytest.raises(ValueError, match="another algorithm"):
        reloaded(small(algo=SAC))
    write_zip(path, {"data": '{"sb3_td3x_format": 3}'})
    with pytest.raises(ValueError, match="newer format 3"):
        TD3X.load(path)


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc")
@pytest.mark.parametrize("kind", [None, OwnBuffer])
@pytest.mark.parametrize("method", ["save_replay_buffer", "save_checkpoint"])
def test_partly_filled_buffer_loads_in_the_memory_of_its_filled_rows(tmp_path, kind, method):
    def build():
        return small(Spaces(spaces.Box(0, 1, (1000,))), buffer_size=40_000, replay_buffer_class=kind)

    model = build()
    buffer, filled = model.replay_buffer, 2 * 10_000 * 1000 * 4
    buffer.observations[:10_000] = buffer.next_observations[:10_000] = 0.5
    buffer.pos = 10_000
    getattr(model, method)(path := tmp_path / "file.x")
    model = build()
    Path("/proc/self/clear_refs").write_text("5")  # The peak falls to the present use.
    before = peak_memory()
    model.load_replay_buffer(path)
    assert peak_memory() - before < 1.25 * filled
    assert model.replay_buffer.next_observations[9_999:10_001, 0, 0].tolist() == [0.5, 0]
