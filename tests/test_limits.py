"""Machines with less than they seem to have: a container's memory, and a device without float64."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_td3x import memory
from tests.support import Ledger, small


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "100000000\n"}),
        ("0::/jobs/7/step", {"jobs/7/step/memory.max": "max\n", "jobs/7/memory.max": "100000000\n"}),
        ("5:cpu:/other\n4:memory:/jobs/7", {"memory/jobs/7/memory.limit_in_bytes": "100000000\n"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "100000000\n"}),
    ],
    ids=["container", "job", "job in version 1", "container in version 1"],
)
def test_buffer_beyond_a_groups_memory_is_refused(own, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    small(buffer_size=10**6)
    with pytest.raises(ValueError, match=r"needs 0\.4 GB, and this machine or container has 0\.1 GB"):
        small(buffer_size=10**7)


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        dtypes = {leaf.dtype for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)}
        assert torch.float64 not in dtypes, operation
        return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("as_dict", [False, True])
def test_normalisers_ask_torch_for_no_float64(as_dict, dtype):
    options = {"engine": "autograd", "normalize_rewards": True, "policy_kwargs": {"normalize_observations": True}}
    with NoFloat64():
        model = small(Ledger(as_dict=as_dict, dtype=dtype), **options).learn(14, log_interval=1)
        model.policy.load_state_dict(model.policy.state_dict())
    assert model._n_updates == 4
