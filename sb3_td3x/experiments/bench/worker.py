"""One library in a process of its own. It answers each line of JSON on stdin with one on stdout.

It runs as a script and imports late: cores must be set before any thread pool starts, and RLtools must not meet torch.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

WARM_UP = 1000
ALGORITHMS = {"TD3X": ("sb3_td3x", "TD3X"), "SB3": ("stable_baselines3", "TD3"), "SBX": ("sbx", "TD3")}


def seconds(action: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start) / repeats


class RLtoolsWorker:
    def build(self, task: str, layers: list[int], batch: int, variant: str) -> None:
        import gymnasium as gym
        import rltools

        options = {"HIDDEN_DIM": layers[0], "NUM_LAYERS": len(layers) + 1, "BATCH_SIZE": batch}
        self.state = rltools.TD3(
            lambda: gym.wrappers.RescaleAction(gym.make(task), -1.0, 1.0),  # type: ignore[arg-type]
            enable_evaluation=False,
            N_WARMUP_STEPS=WARM_UP,
            STEP_LIMIT=100_000,
            **{f"{network}_{name}": value for network in ("ACTOR", "CRITIC") for name, value in options.items()},
        ).State(0)
        self.learn(WARM_UP)

    def learn(self, steps: int) -> float:
        return seconds(self.state.step, steps)


class Worker:
    def __init__(self, library: str, cores: int) -> None:
        import torch

        torch.set_num_threads(1 if library == "SBX" else cores)  # SBX only samples with torch.
        self.library = library
        self.algorithm = getattr(importlib.import_module(ALGORITHMS[library][0]), ALGORITHMS[library][1])

    def build(self, task: str, layers: list[int], batch: int, variant: str) -> None:
        """Make a model, and take it through its random steps."""
        from sb3_td3x.experiments.bench.setups import arguments

        self.model = self.algorithm(**arguments(self.library, task, layers, batch, variant), learning_starts=WARM_UP)
        self.model.learn(WARM_UP)

    def learn(self, steps: int) -> float:
        """Seconds for each step."""
        return seconds(lambda: self.model.learn(steps, reset_num_timesteps=False)) / steps

    def save(self, path: str) -> None:
        self.model.save_checkpoint(path)

    def load(self, path: str) -> None:
        """Take over TD3X's run: all of it, or for SB3 the networks and optimisers."""
        if self.library == "TD3X":
            self.model = self.algorithm.load_checkpoint(path, env=self.model.env)
        else:
            self.model.set_parameters(path)

    def predict(self, rows: int) -> float:
        observations = self.model.replay_buffer.observations[:rows, 0].squeeze().astype(float)
        return seconds(lambda: self.model.predict(observations, deterministic=True), 3000 if rows == 1 else 100)

    def fill(self, rows: int) -> float:
        """Fill a new buffer of that many rows with the present one's steps. Gives the memory that this took."""
        import numpy as np

        self.steps, self.model.buffer_size, self.model.replay_buffer = self.model.replay_buffer, rows, None
        self.model._setup_model()
        self.observations = self.steps.observations[:WARM_UP].astype(np.float64)
        before = psutil.Process().memory_info().rss
        for _ in range(rows // WARM_UP):
            self.add()
        return psutil.Process().memory_info().rss - before

    def add(self) -> float:
        old, buffer, observations = self.steps, self.model.replay_buffer, self.observations
        fields = (observations, [*observations[1:], observations[0]], old.actions, old.rewards, old.dones == 1)
        steps = list(zip(*fields, strict=False))
        return seconds(lambda: [buffer.add(*step, [{}]) for step in steps]) / len(steps)

    def sample(self) -> float:
        return seconds(lambda: self.model.replay_buffer.sample(256), 500)

    def save_buffer(self, folder: str) -> float:
        return seconds(lambda: self.model.save_replay_buffer(Path(folder, self.library)))

    def load_buffer(self, folder: str) -> float:
        return seconds(lambda: self.model.load_replay_buffer(Path(folder, self.library)))

    def add_log(self, rows: int) -> float:
        """Store that many logged steps in a new buffer. For SB3 it is a loop, with no checks."""
        import numpy as np

        rng, model = np.random.default_rng(0), self.model
        model.replay_buffer = None
        model._setup_model()
        states, rewards = rng.normal(size=(rows + 1, *model.observation_space.shape)), rng.normal(size=rows)
        actions, ends = rng.uniform(-1, 1, (rows, *model.action_space.shape)), np.arange(1, rows + 1) % 1000 == 0
        log = (states[:-1], actions, rewards, states[1:], np.zeros(rows, bool), ends)
        if self.library == "TD3X":
            return seconds(lambda: model.add_transitions(*log))
        steps = zip(states[:-1], states[1:], model.policy.scale_action(actions), rewards, ends, strict=True)
        return seconds(lambda: [model.replay_buffer.add(*step, [{"TimeLimit.truncated": step[-1]}]) for step in steps])

    def learn_offline(self, updates: int) -> float:
        """Seconds for each update. SB3's have no cloning term."""
        if self.library == "TD3X":
            return seconds(lambda: self.model.learn_offline(updates)) / updates
        return seconds(lambda: self.model.train(updates, self.model.batch_size)) / updates

    def export(self, path: str) -> None:
        """Make ``self.act`` the exported file, or for SB3 ``predict``."""
        import onnxruntime
        import torch

        self.act: Any = self.model.predict
        if self.library != "TD3X":
            return
        self.model.export(path)
        if path.endswith(".onnx"):
            session = onnxruntime.InferenceSession(path)
            self.act = lambda observations: session.run(None, {"observation": observations})
        else:
            module = torch.export.load(path).module()
            self.act = lambda observations: module(torch.from_numpy(observations)).numpy()

    def run_exported(self, rows: int) -> float:
        observations = self.model.replay_buffer.observations[:rows, 0].astype("float32")
        return seconds(lambda: self.act(observations), 1000 if rows == 1 else 100)

    def profile(self, name: str, steps: int) -> Any:
        return getattr(importlib.import_module("sb3_td3x.experiments.bench.profile"), name)(self.model, steps)


def serve(library: str, cores: int) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print must not mix with the replies.
    process = psutil.Process()
    process.cpu_affinity(process.cpu_affinity()[:cores])
    worker = RLtoolsWorker() if library == "RLtools" else Worker(library, cores)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
