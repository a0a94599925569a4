"""Every damaged file is called truncated or corrupt, rightly."""

import json
import sys
from zipfile import ZIP_DEFLATED

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sb3_td3x import TD3X
from tests.persistence.archives import members_of, write_zip
from tests.support import ROOT, python, same_weights, small, stored

OLD = ROOT / "tests/data/format1/plain"
PLACES = st.floats(0, 1, exclude_max=True)


def with_buffer(path):
    model = small()
    model.load_replay_buffer(path)
    return model


OPENERS = {"model.zip": TD3X.load, "checkpoint.zip": TD3X.load_checkpoint, "buffer.pkl": with_buffer}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    model, folder = small().learn(14), tmp_path_factory.mktemp("whole")
    for save, name in zip((model.save, model.save_checkpoint, model.save_replay_buffer), OPENERS, strict=True):
        save(folder / name)
    return {1: OLD, 2: folder}


@pytest.mark.parametrize("name", OPENERS)
@pytest.mark.parametrize("version", [1, 2])
@given(place=PLACES)
def test_cut_file_is_called_truncated(tmp_path, folders, version, name, place):
    content = (folders[version] / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(place * len(content))])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        OPENERS[name](tmp_path / name)


@pytest.mark.parametrize(("version", "name"), [(1, "model.zip"), (1, "checkpoint.zip"), *((2, one) for one in OPENERS)])
@given(place=PLACES, bit=st.integers(0, 7))
def test_flipped_bit_is_called_corrupt_or_changes_nothing(tmp_path, folders, version, name, place, bit):
    """A buffer of format 1 is a bare pickle, which has no checksum."""
    content = bytearray((folders[version] / name).read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    (tmp_path / name).write_bytes(content)
    try:
        model = OPENERS[name](tmp_path / name)
    except ValueError as error:
        assert f"{name} is corrupt" in str(error)
    else:
        original = OPENERS[name](folders[version] / name)
        assert same_weights(model, original)
        np.testing.assert_array_equal(stored(model), stored(original))


def test_compressed_file_opens_unless_it_would_unpack_too_far(tmp_path, folders):
    members = members_of(folders[2] / "model.zip")
    write_zip(path := tmp_path / "model.zip", members, ZIP_DEFLATED)
    assert same_weights(TD3X.load(path), TD3X.load(folders[2] / "model.zip"))
    write_zip(path, members | {"data": members["data"] + b" " * 2**26}, ZIP_DEFLATED)
    with pytest.raises(ValueError, match="compressed too far"):
        TD3X.load(path)


def test_optimiser_state_that_does_not_fit_is_refused(tmp_path):
    model = small().learn(12)
    next(iter(model.critic.optimizer.state.values()))["exp_avg"] = torch.zeros(1)
    model.save(tmp_path / "model")
    for open_file in (TD3X.load, small().set_parameters):
        with pytest.raises(ValueError, match="exp_avg does not have the shape of its parameter"):
            open_file(tmp_path / "model")


@pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's")
def test_fuzzed_files_open_or_give_clear_errors():
    counts = json.loads(python("-m", "tests.persistence.fuzz", 300).stdout.splitlines()[-1])
    assert counts["opened"] > 30
    assert counts["refused"] > 100
