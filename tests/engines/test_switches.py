"""Both engines give the usual results under torch's global switches, or autograd takes over and says why."""

import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.support import python, same_weights, small

PROBE = np.float32([[1, 0, 0], [0, 1, 3]])


@contextmanager
def switched(setter, on, off):
    setter(on)
    try:
        yield
    finally:
        setter(off)


HARMLESS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_switch_changes_nothing(engine, name):
    plain, model = small(engine=engine).learn(10), small(engine=engine).learn(10)
    with HARMLESS[name]():
        model.train(4, 8)
        actions = model.predict(PROBE)[0]
    plain.train(4, 8)
    np.testing.assert_equal(actions, plain.predict(PROBE)[0])
    for one in (plain, model):
        one.train(2, 8)
    assert same_weights(model, plain)


def test_parameters_can_be_swapped_between_updates(engine):
    plain, model = small(engine=engine).learn(14), small(engine=engine).learn(14)
    with switched(torch.__future__.set_swap_module_params_on_conversion, True, False):
        model.policy.double().float()
        model.policy.load_state_dict(plain.policy.state_dict())
    for one in (plain, model):
        one.train(2, 8)
    assert same_weights(model, plain)


@pytest.mark.parametrize(
    ("switch", "reason"),
    [
        (lambda: torch.autograd.set_detect_anomaly(True), "anomaly"),
        (lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"), "precision"),
    ],
)
def test_switch_sends_the_model_to_autograd_while_it_lasts(switch, reason):
    model = small().learn(12)
    with switch():
        assert model.learn(4).engine_name == "autograd"
        assert reason in model.engine_reason
    assert model.engine_name == "compiled"


def test_autograd_takes_over_without_the_jit():
    code = "from tests.support import small; m = small().learn(14); m.predict([1, 0, 0]); print(m.engine_reason)"
    assert "JIT" in python("-c", code, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}).stdout
