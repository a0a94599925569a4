"""Nothing that another thread does to a tensor crashes the process or loses an update."""

import ctypes
import gc
import os
import threading

import pytest
import torch

from sb3_td3x.engines.ownership import Lease, no_sharing
from tests.support import python, same_weights, small


@pytest.mark.parametrize(
    "release", [torch.Tensor.share_memory_, torch.Tensor.set_, lambda tensor: setattr(tensor, "data", torch.zeros(1))]
)
def test_lease_outlives_the_tensors_hold_on_its_memory(release):
    tensor = torch.full((10_000_000,), 7.0)  # So large that freeing it unmaps it.
    lease = Lease([tensor])
    release(tensor)
    gc.collect()
    assert list((ctypes.c_float * 3).from_address(lease.addresses[0])) == [7, 7, 7]


def test_lease_keeps_aliases_and_follows_a_move():
    tensor = torch.zeros(4)
    alias, lease = tensor[2:], Lease([tensor])
    alias += 1
    assert tensor.tolist() == [0, 0, 1, 1]
    assert not lease.follow()
    tensor.share_memory_()
    assert lease.follow()
    assert lease.addresses == [tensor.data_ptr()]
    tensor.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="shape"):
        lease.follow()


@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, lambda t: t.untyped_storage()._share_filename_cpu_()])
def test_sharing_waits_for_writers(share):
    tensor = torch.zeros(4)
    thread = threading.Thread(target=share, args=(tensor,))
    with no_sharing:
        thread.start()
        thread.join(0.2)
        assert not tensor.is_shared()
    thread.join()
    assert tensor.is_shared()


def test_sharing_from_another_thread_loses_no_update(engine):
    settings = {"engine": engine, "policy_kwargs": {"net_arch": [200, 200]}}
    calm, disturbed = small(**settings).learn(14), small(**settings).learn(14)
    states = [state for net in (disturbed.actor, disturbed.critic) for state in net.optimizer.state.values()]
    tensors = [*disturbed.policy.parameters(), *(tensor for state in states for tensor in state.values())]
    thread = threading.Thread(target=lambda: [tensor.share_memory_() for tensor in tensors])
    thread.start()
    while thread.is_alive():
        disturbed.train(20, 32)
    disturbed.train(2, 32)
    calm.train(disturbed._n_updates - calm._n_updates, 32)
    assert same_weights(disturbed, calm)


def test_hook_on_an_optimiser_may_share_weights():
    model = small()
    model.critic.optimizer.register_step_post_hook(lambda *_: model.policy.share_memory())
    assert model.learn(12).actor.mu[0].weight.is_shared()


def test_replacing_memory_from_another_thread_does_not_crash():
    code = """
import sys, threading, torch
from tests.support import small
model = small(policy_kwargs={"net_arch": [300, 300]}).learn(14)
sys.setswitchinterval(1e-4)
def meddle():
    for _ in range(150):
        for parameter in model.policy.parameters():
            parameter.data = parameter.data.clone()
thread = threading.Thread(target=meddle)
thread.start()
while thread.is_alive():
    model.train(3, 32)
    model.predict([1, 0, 0])
"""
    python("-c", code, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "4096"})  # Freed memory is unmapped.


@pytest.mark.parametrize("use", [lambda model: model.learn(12), lambda model: model.predict([1, 0, 0])])
def test_freed_storage_is_an_error(engine, use):
    model = small(engine=engine)
    model.actor.mu[2].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of only 0 bytes"):
        use(model)


def test_adams_state_of_the_wrong_shape_is_an_error():
    model = small().learn(12)
    model.critic.optimizer.state[model.critic.qf0[2].weight]["exp_avg"] = torch.zeros(1)
    with pytest.raises(RuntimeError, match="shape"):
        model.train(1)


@pytest.mark.parametrize("name", ["critic", "critic_target"])
def test_torch_knows_that_weights_were_written(name):
    model = small().learn(12)
    values = getattr(model, name).q1_forward(torch.ones(1, 3), torch.ones(1, 1))
    model.train(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        values.backward()
