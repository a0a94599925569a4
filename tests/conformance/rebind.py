"""A pytest plugin for SB3's own test suite: it keeps the TD3 cases, and runs them on TD3X."""

import inspect

import pytest
import stable_baselines3

from sb3_td3x import TD3X

stable_baselines3.TD3 = TD3X

LEFT_OUT = "test_save_load_large_model"  # It needs many gigabytes.
DIFFERENT = {  # docs/migrating.md explains these.
    "test_warn_buffer[True-TD3X]": "no trajectory is truncated, so there is no warning that one is",
}


def is_td3_case(item):
    parameters = (getattr(item, "callspec", None) and item.callspec.params) or {}
    if parameters.keys() & {"model_class", "algo", "model_name"}:
        return any(value is TD3X or (isinstance(value, str) and value == "td3") for value in parameters.values())
    return "TD3" in inspect.getsource(item.function)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.name != LEFT_OUT and is_td3_case(item)]
    for item in items:
        if item.name in DIFFERENT:
            item.add_marker(pytest.mark.xfail(reason=DIFFERENT[item.name], strict=True))
