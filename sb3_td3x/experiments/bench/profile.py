"""Where TD3X's time goes, and how far its update is from the processor's arithmetic limit."""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numba import njit
from torch import nn

from sb3_td3x.engines.compiled.kernels.memory import FLOAT
from sb3_td3x.engines.compiled.kernels.team import team
from sb3_td3x.engines.compiled.kernels.vectors import LANES, add_outer, load_block, store_block
from sb3_td3x.experiments.bench.worker import seconds


def shares(model: Any, steps: int) -> dict[str, float]:
    """The shares of ``learn()`` spent in the env and in arithmetic: our kernels, or torch's operators."""
    spent = {"env": 0.0, "arithmetic": 0.0}

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent[name] += time.perf_counter() - start
            return result

        return wrapper

    def learn() -> float:
        return seconds(lambda: model.learn(steps, reset_num_timesteps=False))

    with patch.object(model.env, "step", timed("env", model.env.step)):
        if model.engine_name == "compiled":
            with patch.object(team, "run", timed("arithmetic", team.run)):
                total = learn()
        else:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
                total = learn()
            operators = [event for event in profiler.key_averages() if event.key.startswith("aten::")]
            spent["arithmetic"] = sum(event.self_cpu_time_total for event in operators) / 1e6
    return {name: part / total for name, part in spent.items()}


@njit
def _multiply_add(address: int, repeats: int) -> None:
    """Twelve independent vector multiply-adds in each turn, with nothing to wait for."""
    block = load_block(12, 1, address, LANES * FLOAT, 12)
    for _ in range(repeats):
        block = add_outer(block, address, address, 0, 12)  # One factor for all rows, so that no register spills.
    store_block(block, np.float32(0), address, LANES * FLOAT, 12)


def peak_flops() -> float:
    """The most float32 operations that one core does in a second."""
    memory, repeats = np.zeros(12 * LANES, np.float32), 5_000_000
    best = min(seconds(lambda: _multiply_add(memory.ctypes.data, repeats)) for _ in range(20))
    return 2 * memory.size * repeats / best


def _products(network: nn.Sequential, inputs: torch.Tensor, skip_zeros: bool) -> tuple[float, float, float]:
    """The multiply-adds for each row: forward, back to the first layer's output, and to the weights."""
    forward = backward = weights = 0.0
    for index in range(0, len(network), 2):
        size, outputs = network[index].weight.numel(), network[index : index + 2](inputs)  # type: ignore[operator]
        used_in, used_out = (float((values != 0).float().mean()) if skip_zeros else 1 for values in (inputs, outputs))
        forward += size * used_in
        backward += size * used_out * (index > 0)
        weights += size * used_out
        inputs = outputs
    return forward, backward, weights


@torch.no_grad()
def arithmetic(model: Any, steps: int) -> dict[str, float]:
    """The mean update's time, and its operations with and without the zeros."""
    batch = model.replay_buffer.sample(model.batch_size)
    pairs = torch.cat([batch.observations, batch.actions], dim=1)

    def flops(skip_zeros: bool) -> float:
        actor = _products(model.actor.mu, batch.observations, skip_zeros)
        critics = [_products(network, pairs, skip_zeros) for network in model.critic.q_networks]
        every_update = actor[0] + sum(critic[0] + sum(critic) for critic in critics)  # Targets count as their networks.
        delayed = sum(actor) + critics[0][0] + critics[0][1]
        return 2 * model.batch_size * (every_update + delayed / model.policy_delay)

    update = np.median([seconds(lambda: model.train(steps, model.batch_size)) / steps for _ in range(5)])
    return {"seconds": float(update), "dense": flops(False), "sparse": flops(True)}
