"""Times a library that has SB3's interface. Unless it says otherwise, each method gives the seconds for one call."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch

from . import setups
from .timing import WARM_UP, seconds


class Worker:
    def __init__(self, library: str) -> None:
        self.library = library
        torch.set_num_threads(
            1 if library == "SBX" else int(os.environ["OMP_NUM_THREADS"])
        )  # SBX only samples with it.

    def build(self, task: str, layers: list[int], batch: int, variant: str) -> None:
        """Make a model, and take it through its random steps."""
        arguments = setups.arguments(self.library, task, layers, batch, variant)
        self.model = setups.algorithm(self.library, variant)(**arguments, device="cpu")
        self.model.learn(WARM_UP)

    def engine(self) -> str:
        return f"{self.model.engine_name}: {self.model.engine_reason}"

    def memory(self) -> int:
        """In bytes."""
        return psutil.Process().memory_info().rss

    # Updates

    def _per_update(self, updates: int, run: Callable[[], object]) -> float:
        before = self.model._n_updates
        elapsed = seconds(run)
        if (made := self.model._n_updates - before) != updates:
            raise RuntimeError(f"{self.library} made {made} updates in place of {updates}.")
        return elapsed / updates

    def learn(self, steps: int) -> float:
        return self._per_update(steps, lambda: self.model.learn(steps, reset_num_timesteps=False))

    def train(self, updates: int) -> float:
        return self._per_update(updates, lambda: self.model.train(updates, self.model.batch_size))

    def learn_offline(self, updates: int) -> float:
        """SB3 has only ``train``, with no cloning term."""
        if self.library != "TD3X":
            return self.train(updates)
        return self._per_update(updates, lambda: self.model.learn_offline(updates))

    # Actions

    def _observations(self, rows: int) -> np.ndarray:
        return np.asarray(self.model.replay_buffer.observations[:rows, 0], self.model.observation_space.dtype)

    def predict(self, rows: int) -> float:
        observations = self._observations(rows).squeeze()
        return seconds(lambda: self.model.predict(observations, deterministic=True), 1000 if rows == 1 else 10)

    def export(self, path: str) -> None:
        """Get ready for ``run_exported``."""
        if self.library == "TD3X":
            self.model.export(path)
            self.session = importlib.import_module("onnxruntime").InferenceSession(path)

    def run_exported(self) -> float:
        """SB3 has only ``predict``."""
        if self.library != "TD3X":
            return self.predict(1)
        inputs = {"observation": self._observations(1).astype(np.float32)}
        return seconds(lambda: self.session.run(None, inputs), 1000)

    # Files

    def save(self, folder: str) -> float:
        return seconds(lambda: self.model.save(Path(folder, self.library)))

    def load(self, folder: str) -> float:
        return seconds(lambda: type(self.model).load(Path(folder, self.library), device="cpu"))

    def save_replay_buffer(self, folder: str) -> float:
        return seconds(lambda: self.model.save_replay_buffer(Path(folder, f"{self.library}.pkl")))

    def load_replay_buffer(self, folder: str) -> float:
        return seconds(lambda: self.model.load_replay_buffer(Path(folder, f"{self.library}.pkl")))

    def give_networks(self, path: str) -> None:
        torch.save(self.model.get_parameters(), path)

    def take_networks(self, path: str) -> None:
        """With their optimisers' moments. Each library keeps its own kind of Adam."""
        given, own = torch.load(path), self.model.get_parameters()
        moments = {name: own[name] | {"state": given[name]["state"]} for name in given.keys() - {"policy"}}
        self.model.set_parameters(given | moments)

    # The replay buffer

    def _empty_buffer(self) -> None:
        self.model.replay_buffer = None
        self.model._setup_model()

    def fill(self, rows: int) -> int:
        """Put the random steps into a new buffer, again and again. Gives the bytes that this took."""
        old, observations = self.model.replay_buffer, self.model.replay_buffer.observations[:WARM_UP].astype(float)
        following = [*observations[1:], observations[0]]
        self.steps = list(zip(observations, following, old.actions, old.rewards, old.dones == 1, strict=False))
        self._empty_buffer()
        before = self.memory()
        for _ in range(rows // WARM_UP):
            self.add()
        return self.memory() - before

    def add(self) -> float:
        buffer = self.model.replay_buffer
        return seconds(lambda: [buffer.add(*step, [{}]) for step in self.steps]) / len(self.steps)

    def sample(self) -> float:
        return seconds(lambda: self.model.replay_buffer.sample(256), 500)

    def add_log(self, rows: int) -> float:
        """Store that many logged steps in a new buffer. For SB3 it is a loop, with no checks."""
        rng, model = np.random.default_rng(0), self.model
        self._empty_buffer()
        states, rewards = rng.normal(size=(rows + 1, *model.observation_space.shape)), rng.normal(size=rows)
        actions, ends = rng.uniform(-1, 1, (rows, *model.action_space.shape)), np.arange(1, rows + 1) % 1000 == 0
        log = (states[:-1], actions, rewards, states[1:], np.zeros(rows, bool), ends)
        if self.library == "TD3X":
            return seconds(lambda: model.add_transitions(*log))
        steps = zip(states[:-1], states[1:], model.policy.scale_action(actions), rewards, ends, strict=True)
        return seconds(lambda: [model.replay_buffer.add(*step, [{"TimeLimit.truncated": step[-1]}]) for step in steps])
