"""Opening a file runs none of its code."""

import base64
import json
import pickle
import sys

import pytest
import torch
from stable_baselines3 import TD3

from sb3_td3x import TD3X
from sb3_td3x.experiments.cli import main
from tests.persistence.archives import members_of, write_zip
from tests.support import ROOT, small

OLD = ROOT / "tests/data/format1/plain"


class Marking:
    """Unpickling it makes a file."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return exec, (f"open({str(self.mark)!r}, 'w').close()",)


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "mark"


def export(path, *options):
    main(["export", str(path), str(path.with_name("policy.pt2")), *map(str, options)])


OPENERS = [TD3X.load, TD3X.load_checkpoint, lambda path: small().load_replay_buffer(path), export]


def refusals(path, mark):
    """Open the file in every way, and give the messages of those that refuse it."""
    messages = []
    for open_file in OPENERS:
        try:
            open_file(path)
        except (ValueError, SystemExit) as error:
            messages.append(str(error))
        assert not mark.exists()
    return messages


@pytest.fixture(autouse=True)
def no_writing(monkeypatch):
    monkeypatch.setattr("sb3_td3x.export.writer.write", lambda *_, **__: {})


@pytest.mark.parametrize("place", ["attribute", "setting", "buffer"])
def test_pickle_in_format_2_is_named_and_runs_only_when_trusted(tmp_path, mark, place):
    model, path = small().learn(3), tmp_path / "run.zip"
    if place == "setting":
        model.tensorboard_log = Marking(mark)
    else:
        (model if place == "attribute" else model.replay_buffer).note = Marking(mark)
    model.save_checkpoint(path)
    field = {"attribute": "note", "setting": "tensorboard_log", "buffer": "replay_buffer"}[place]
    messages = refusals(path, mark)
    assert len(messages) >= 2
    assert all(f"{field} is a pickled Marking" in message and "trust=True" in message for message in messages)
    TD3X.load_checkpoint(path, custom_objects={field: None})
    assert not mark.exists()
    TD3X.load_checkpoint(path, trust=True)
    assert mark.exists()


def test_schedules_code_is_not_run_beside_its_table(tmp_path, mark):
    small(learning_rate=lambda left: left).save_checkpoint(path := tmp_path / "run.zip")
    members = members_of(path)
    (code,) = (name for name in members if name.startswith("pickles/"))
    write_zip(path, members | {code: pickle.dumps(Marking(mark))})
    assert refusals(path, mark) == []


@pytest.mark.parametrize("name", ["builtins:exec", "subprocess:Popen", "pathlib:Path", "torch:load", "unseen:Module"])
def test_format_2_can_name_no_function_and_import_nothing(tmp_path, monkeypatch, mark, name):
    (tmp_path / "unseen.py").write_text(f"open({str(mark)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    small().save_checkpoint(path := tmp_path / "run.zip")
    members, kind = members_of(path), {"$": "class", "name": name}
    for field, node in [
        *((field, kind) for field in ("model_class", "policy_class", "replay_buffer_class", "learning_rate", "rule")),
        ("policy_kwargs", {"activation_fn": kind}),
        ("policy_kwargs", {"optimizer_class": kind}),
        ("action_noise", {"$": "object", "class": kind, "state": {}}),
        ("ep_info_buffer", {"$": "enum", "class": kind, "name": "A"}),
    ]:
        index = json.loads(members["data"])
        index["fields"][field] = node
        write_zip(path, members | {"data": json.dumps(index)})
        with pytest.raises(ValueError, match=f"{field} is .*{name}"):
            TD3X.load(path)
    assert not mark.exists()


def test_file_cannot_replace_a_method(tmp_path):
    model = small()
    model.predict = torch.nn.Identity
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="replaces a method"):
        TD3X.load(tmp_path / "model")


@pytest.mark.parametrize("algo", [TD3X, TD3])
def test_no_pickle_in_an_older_zip_is_run(tmp_path, mark, algo):
    members = members_of(OLD / "checkpoint.zip" if algo is TD3X else OLD.with_name("sb3") / "model.zip")
    path, index, pickled = tmp_path / "run.zip", json.loads(members["data"]), pickle.dumps(Marking(mark))
    item = {":serialized:": base64.b64encode(pickled).decode()}
    keys = [key for key, value in index.items() if isinstance(value, dict) and ":serialized:" in value]
    assert len(keys) > 8
    for key in [*keys, "gamma", "note"]:
        write_zip(path, members | {"data": json.dumps(index | {key: item})})
        messages = refusals(path, mark)
    assert any("note is a pickle that calls builtins:exec" in message for message in messages)
    torch.save(Marking(mark), tmp_path / "tensors")
    for member in (name for name in members if name.endswith((".pkl", ".pth"))):
        write_zip(path, members | {member: pickled if member.endswith(".pkl") else (tmp_path / "tensors").read_bytes()})
        assert refusals(path, mark)


def test_pickled_buffer_and_statistics_are_not_run(tmp_path, mark):
    (path := tmp_path / "file.pkl").write_bytes(pickle.dumps(Marking(mark)))
    assert len(refusals(path, mark)) == len(OPENERS)
    with pytest.raises(SystemExit, match="no pickle of"):
        export(OLD / "model.zip", "--vec-normalize", path)
    assert not mark.exists()
    with pytest.raises(ValueError, match="not a replay buffer"):
        small().load_replay_buffer(path, trust=True)
    assert mark.exists()


@pytest.mark.parametrize(
    ("value", "is_normalized"), [("true", True), ("\"{'norm_obs': True}\"", True), ("{a: 1}", True), ("false", False)]
)
def test_zoos_settings_are_read_as_text(tmp_path, mark, value, is_normalized):
    (settings := tmp_path / "Pendulum-v1").mkdir()
    small(algo=TD3).save(path := tmp_path / "Pendulum-v1.zip")
    (settings / "args.yml").touch()
    (settings / "config.yml").write_text(
        "!!python/object/apply:collections.OrderedDict\n"
        f"- - [normalize, {value}]\n"
        f"  - [note, !!python/object/apply:builtins.open ['{mark}', w]]\n"
    )
    if is_normalized:
        with pytest.raises(SystemExit, match=r"vecnormalize\.pkl"):
            export(path)
    else:
        export(path)
    assert not mark.exists()


def test_export_imports_the_module_that_it_is_told_to(tmp_path, monkeypatch):
    (tmp_path / "layers.py").write_text("import torch\nclass Bend(torch.nn.Tanh): pass")
    monkeypatch.syspath_prepend(tmp_path)
    small().save(path := tmp_path / "model.zip")
    members = members_of(path)
    index = json.loads(members["data"])
    index["fields"]["policy_kwargs"]["activation_fn"] = {"$": "class", "name": "layers:Bend"}
    write_zip(path, members | {"data": json.dumps(index)})
    with pytest.raises(SystemExit, match=r"layers:Bend, which is not imported.*--import"):
        export(path)
    export(path, "--import", "layers")
    assert sys.modules.pop("layers")
