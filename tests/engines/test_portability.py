"""The kernels on other processors, installs, threads and processes."""

import multiprocessing
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_td3x.engines.compiled.kernels.vectors import NATIVE_LANES
from tests.support import ROOT, python, same_weights, small, weights

AVX2 = "+avx,+avx2,+bmi,+bmi2,+fma,+popcnt,+sse2,+sse3,+sse4.1,+sse4.2,+ssse3"
LAYOUTS = {
    "avx512": {"SB3_TD3X_LANES": "16"},  # Without AVX-512, LLVM makes each of these vectors from narrower ones.
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2},
    "generic": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}
FILES = [f"tests/engines/test_{name}.py" for name in ("kernels", "arithmetic", "convolution")]
LOAD = "from sb3_td3x.engines.compiled.kernels import team; print(team.__file__)"
WIDE = {"policy_kwargs": {"net_arch": [200, 150]}, "batch_size": 128}  # Enough work for two threads.


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_match_numpy_on_each_layout(layout):
    if layout == "avx2" and (platform.machine() != "x86_64" or NATIVE_LANES < 8):
        pytest.skip("this processor cannot run AVX2")
    if layout == "avx512" and NATIVE_LANES == 16:
        pytest.skip("the other tests run on this layout")
    result = python("-m", "pytest", "-q", *FILES, env=os.environ | LAYOUTS[layout])
    assert " passed" in result.stdout


def test_importing_and_building_import_neither_numba_nor_the_log_readers():
    build = "import sys, sb3_td3x; sb3_td3x.TD3X('MlpPolicy', 'Pendulum-v1')"
    python("-c", f"{build}; assert sys.modules.keys().isdisjoint(['numba', 'pandas', 'bs4'])")


def test_loading_cached_kernels_leaves_numbas_compiler_unloaded():
    python("-c", LOAD)
    python("-c", f"{LOAD}; import sys; assert 'numba.np.linalg' not in sys.modules")


def copy_package(folder):
    shutil.copytree(ROOT / "sb3_td3x", folder / "sb3_td3x", ignore=shutil.ignore_patterns("__pycache__"))
    return folder / "sb3_td3x/engines/compiled/kernels"


def test_two_processes_fill_a_cold_cache_which_an_edit_to_any_kernel_outdates(tmp_path):
    kernels, env = copy_package(tmp_path), os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    (tmp_path / "small.py").write_text("def double(x):\n    return 2 * x\n")  # It stands in for the kernels' entry.
    code = "import small, sb3_td3x.engines.compiled.kernels.cache as c; c.compile_entry(small.double, 'int64(int64)')"

    def load(_=None):
        return python("-c", code, env=env, cwd=tmp_path).stdout

    with ThreadPoolExecutor(2) as pool:
        assert any("data saved" in output for output in list(pool.map(load, range(2))))
    assert "data loaded" in load()
    with (kernels / "product.py").open("a") as file:
        file.write("# An edit.\n")
    assert "data loaded" not in load()


def test_trains_where_no_cache_can_be_written(tmp_path):
    # Files in the place of the cache folders stop even root, whom permissions do not.
    blocked = copy_package(tmp_path) / "__pycache__"
    blocked.touch()
    env = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    code = f"{LOAD}; import sb3_td3x; print(sb3_td3x.TD3X('MlpPolicy', 'Pendulum-v1').learn(104).engine_name)"
    output = python("-c", code, env=env | {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}, cwd=tmp_path).stdout
    assert output.split() == [str(blocked.parent / "team.py"), "compiled"]


def test_seeded_run_is_identical_on_one_thread_and_two():
    alone = small(**WIDE).learn(80)
    torch.set_num_threads(2)
    assert same_weights(small(**WIDE).learn(80), alone)
    assert torch.get_num_threads() == 2


def test_two_models_train_in_two_threads():
    torch.set_num_threads(2)
    expected = [small(**WIDE, seed=seed).learn(120) for seed in (1, 2)]
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        found = list(pool.map(lambda model: model.learn(120), [small(**WIDE, seed=seed) for seed in (1, 2)]))
    assert all(map(same_weights, found, expected, strict=False))


def test_one_model_predicts_for_many_threads():
    model = small(**WIDE)
    batches = [np.random.default_rng(size).normal(size=(size, 3)) for size in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: model.predict(batch)[0], batches))
    np.testing.assert_equal(found, [model.predict(batch)[0] for batch in batches])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_subprocess_envs_train_as_local_ones_do(method):
    torch.set_num_threads(2)
    expected = small(make_vec_env("Pendulum-v1", 2), **WIDE).learn(60)  # This also starts the helper thread.
    env = make_vec_env("Pendulum-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": method})
    found = small(env, **WIDE).learn(30).learn(30, reset_num_timesteps=False)
    env.close()
    assert same_weights(found, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is Linux's")
def test_forked_child_carries_on_training():
    torch.set_num_threads(2)
    model, context = small(**WIDE).learn(40), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()

    def carry_on():
        return model.learn(20, reset_num_timesteps=False).predict(np.ones(3))[0]

    child = context.Process(target=lambda: sender.send(carry_on()), daemon=True)
    child.start()
    assert receiver.poll(60)
    assert receiver.recv() == carry_on()
    assert weights(model.policy).isfinite().all()


def test_pools_worker_trains_while_the_interpreter_shuts_down():
    code = f"""
import threading, time, torch
from concurrent.futures import ThreadPoolExecutor
from tests.support import small
def work():
    while not threading._SHUTTING_DOWN:
        time.sleep(0.01)
    torch.set_num_threads(2)
    print(small(**{WIDE}).learn(30).engine_name)
ThreadPoolExecutor().submit(work).add_done_callback(lambda future: future.result())
"""
    assert python("-c", code).stdout.strip() == "compiled"
