"""What a replay must not cost: Ctrl-C, other threads, a busy machine and exact resuming."""

import _thread
import copy
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sb3_td3x import TD3X, Rule
from sb3_td3x.engines.compiled.kernels.team import team
from sb3_td3x.engines.ownership import no_sharing
from tests.support import same_weights, small

WIDE = {"policy_kwargs": {"net_arch": [200, 150]}, "batch_size": 128}  # Enough work for two threads.


class Noisy(Rule):
    replayable = True
    weight: float = 0.1

    def actor_loss(self, batch):
        shaken = batch.observations + self.randn_like(batch.observations)
        return super().actor_loss(batch) + self.weight * self.actor(shaken).square().mean()


def steps(network):
    return next(iter(network.optimizer.state.values()))["step"].numpy()


def test_ctrl_c_ends_a_long_call_between_updates_and_leaves_nothing_locked(memory):
    torch.set_num_threads(2)
    model = small().learn(14)

    def interrupt():
        while model._n_updates < 20:
            pass
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.train(10**6, 8)
    assert 20 <= steps(model.critic) < 10**5
    assert not team._lock.locked()
    model.policy.share_memory()
    assert model.learn(4).engine_reason.endswith("is replayed")


def test_other_threads_run_in_the_middle_of_a_replay():
    model = small(**WIDE, policy_delay=1).learn(14)
    model.train(1, 4096)
    critics, actors, seen = steps(model.critic), steps(model.actor), threading.Event()

    def watch():
        while not seen.is_set():
            if critics > actors:  # The critics step first, in the same program.
                seen.set()

    threading.Thread(target=watch, daemon=True).start()
    for _ in range(300):
        if found := seen.is_set():
            break
        model.train(1, 4096)
    seen.set()
    assert found


def test_prediction_does_not_wait_for_an_update(memory):
    model = small().learn(12)
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(2,)) as pool, no_sharing, team._lock:
        found = pool.submit(copy.deepcopy(model).predict, np.ones((64, 3))).result(60)
    np.testing.assert_equal(found, model.predict(np.ones((64, 3))))


def test_helper_that_never_gets_a_core_is_not_waited_for(monkeypatch):
    alone, asked = small(**WIDE).learn(20), []
    monkeypatch.setattr(team, "_helpers", {})
    monkeypatch.setattr(team._pool, "submit", lambda *_: asked.append(True) or Future())
    monkeypatch.setattr("sb3_td3x.engines.compiled.program.CORES", 2)
    torch.set_num_threads(2)
    assert same_weights(small(**WIDE).learn(20), alone)
    assert asked


def test_resumed_run_records_again_and_is_exact(tmp_path):
    unbroken = small(rule=Noisy).learn(30)
    small(rule=Noisy).learn(17).save_checkpoint(tmp_path / "run")
    resumed = TD3X.load_checkpoint(tmp_path / "run", "Pendulum-v1").learn(13, reset_num_timesteps=False)
    assert resumed.engine_reason.endswith("Noisy is replayed")
    assert same_weights(resumed, unbroken)
