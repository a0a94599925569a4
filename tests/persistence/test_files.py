"""Saving works wherever SB3's does, and is whole or not at all."""

import errno
import io
import os
import stat
import sys
import threading

import pytest

from sb3_td3x import TD3X
from sb3_td3x.persistence.files import replacing
from tests.support import same_weights, small

METHODS = ["save", "save_replay_buffer", "save_checkpoint"]
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="It is about POSIX's modes, links or pipes")


@pytest.fixture(scope="module")
def model():
    return small().learn(12)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def put(path, content):
    with replacing(path, ".zip") as file:
        file.write(content)


@pytest.mark.parametrize("method", METHODS)
def test_failed_save_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch, model, method):
    (tmp_path / "file.x").write_text("old")
    monkeypatch.setattr("os.fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        getattr(model, method)(tmp_path / "file.x")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file.x": "old"}


@pytest.mark.parametrize(
    ("call", "number"), [("os.chmod", errno.EPERM), ("os.fsync", errno.EINVAL), ("os.replace", errno.EBUSY)]
)
def test_mount_that_refuses_a_call_is_still_written(tmp_path, monkeypatch, call, number):
    put(tmp_path / "a.zip", b"the old contents")
    monkeypatch.setattr(call, failing(number))
    put(tmp_path / "a.zip", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.zip": b"new"}


@needs_posix
@pytest.mark.parametrize("stem", ["x" * 251, "\N{ROBOT FACE}" * 62, "[a] *"])
def test_longest_and_oddest_names_are_written(tmp_path, model, stem):
    for _ in range(2):
        model.save(tmp_path / stem)
    assert names(tmp_path) == [f"{stem}.zip"]
    assert same_weights(TD3X.load(tmp_path / stem), model)


@pytest.mark.parametrize("name", ["run", "run.v2"])
def test_file_is_found_beside_a_folder_of_the_same_name(tmp_path, model, name):
    (path := tmp_path / name).mkdir()
    model.save_checkpoint(path)
    model.save_replay_buffer(path)
    for twin in (TD3X.load(path), TD3X.load_checkpoint(path)):
        twin.load_replay_buffer(path)
        assert same_weights(twin, model)


def test_names_get_sb3s_suffixes_and_a_checkpoint_keeps_its_own(tmp_path, model):
    for method in METHODS:
        getattr(model, method)(tmp_path / "new/folder" / method)
    assert names(tmp_path / "new/folder") == ["save.zip", "save_checkpoint", "save_replay_buffer.pkl"]


def test_dead_drafts_are_removed_and_live_ones_are_left(tmp_path):
    (tmp_path / f".a.zip.{os.getpid()}.draft").write_text("of an earlier process with our id")
    with replacing(tmp_path / "a.zip", ".zip") as slow:
        slow.write(b"slow")
        slow.flush()
        put(tmp_path / "a.zip", b"quick")
        assert len(names(tmp_path)) == 2
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.zip": b"slow"}


def test_file_that_is_open_elsewhere_is_written(tmp_path):
    put(tmp_path / "a.zip", b"the old contents")
    with (tmp_path / "a.zip").open("rb"):
        put(tmp_path / "a.zip", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.zip": b"new"}


@needs_posix
def test_file_and_then_its_folder_are_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr("os.fsync", lambda file: synced.append((os.fstat(file).st_ino, (tmp_path / "a.zip").exists())))
    put(tmp_path / "a.zip", b"new")
    assert synced == [((tmp_path / "a.zip").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@needs_posix
def test_link_and_mode_outlast_a_save(tmp_path):
    put(target := tmp_path / "a.zip", b"old")
    target.chmod(0o640)
    (link := tmp_path / "latest.zip").symlink_to(target)
    put(link, b"new")
    assert (link.is_symlink(), target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (True, b"new", 0o640)


def test_write_protected_file_is_not_replaced(tmp_path, monkeypatch):
    put(tmp_path / "a.zip", b"old")
    monkeypatch.setattr("os.access", lambda *_: False)  # Root may write anything, so a mode would not do here.
    with pytest.raises(PermissionError, match=r"a\.zip"):
        put(tmp_path / "a.zip", b"new")
    assert (tmp_path / "a.zip").read_bytes() == b"old"


@needs_posix
def test_model_goes_through_a_pipe(tmp_path, model):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=model.save, args=[pipe])
    writer.start()
    with pipe.open("rb") as file:
        assert same_weights(TD3X.load(file), model)
    writer.join()
    assert pipe.is_fifo()


def test_open_file_is_written_and_left_open(model):
    model.save_replay_buffer(file := io.BytesIO())
    twin = small()
    twin.load_replay_buffer(file)
    assert (twin.replay_buffer.size(), file.closed) == (12, False)
