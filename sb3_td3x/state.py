"""All that a model knows apart from its networks, as parts that each own their share of it."""

import random
import warnings
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_td3x.acting import Acting
from sb3_td3x.algorithm.learner import Learner
from sb3_td3x.arguments import check_together
from sb3_td3x.background import Background
from sb3_td3x.collect.collector import Collector
from sb3_td3x.collect.exploration import Explorer
from sb3_td3x.engines.selection import TrainingBinding
from sb3_td3x.engines.switches import plain_torch
from sb3_td3x.observations.statistics import Statistics
from sb3_td3x.persistence import reading, writing
from sb3_td3x.persistence.files import PathOrFile
from sb3_td3x.persistence.schedules import TabulatedSchedule
from sb3_td3x.policies import Networks, normalizer_of
from sb3_td3x.progress import Log, Progress
from sb3_td3x.records import from_plain
from sb3_td3x.replay.store import Store
from sb3_td3x.settings import KINDS, SCHEDULED, Settings, own_copy
from sb3_td3x.task import Task


def _global_generators() -> dict[str, Any]:
    """Their states. SB3's noise classes and buffers draw from these, and so does dropout."""
    return {"random": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state().numpy()}


class State:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.task, self.progress = settings, Task(), Progress()
        self.rng = np.random.default_rng()  # For replay, smoothing, exploration and the warm-up.
        self.log, self.statistics = Log(settings), Statistics()
        self.store = Store(settings, self.task, self.statistics)
        self.learner = Learner(settings, self.progress, self.log, self.store, self.rng)
        self.explorer = Explorer(settings, self.progress, self.learner, self.rng)
        self.collector = Collector(settings, self.task, self.progress, self.store, self.rng)
        self.acting = Acting(settings)
        self.cleanups: ExitStack | None = None  # Those of the call of learn() that is running.
        self.background: Background | None = None  # That call's updates, if they have a thread.

        self.is_loaded = False
        self.loaded_from: Path | None = None  # The model's file, until a buffer is loaded too.
        self._is_resuming = False  # From a checkpoint, until the run is back in an env.
        self._saved_generators: dict[str, Any] | None = None  # The global ones, from the same, until it carries on.

    @property
    def env(self) -> VecEnv | None:
        return self.task.env

    @env.setter
    def env(self, env: VecEnv | None) -> None:
        self.statistics.attach(env, overwrite=self._is_resuming)
        self.task.env = env
        self.store.follow_env()

    def seed(self, seed: int | None) -> None:
        # A child of the seed, because the env's generator is the seed's own. Unseeded, it follows np.random.seed().
        entropy = np.random.randint(2**32, size=4, dtype=np.uint32).tolist() if seed is None else seed
        self.rng.bit_generator.state = np.random.PCG64(np.random.SeedSequence(entropy, spawn_key=(0,))).state

    def build_policy(self, policy_class: type[BasePolicy], lr_schedule: Schedule) -> Any:
        """Check the settings and build the policy, in float32 whatever torch's default, and with gradients."""
        task, settings = self.task, self.settings
        if task.env is None and not self.is_loaded:
            raise ValueError("env must be an env or a Gymnasium id, got None. Only load() can do without one.")
        check_together(settings, task, policy_class)
        if not self.is_loaded:
            self.store.buffer  # noqa: B018  It is made now, so that one too large is refused at once.
        options = own_copy(settings.policy_kwargs)
        options |= {"two_actors": True} if settings.target_rule == "double_q" else {}
        options |= {"history": settings.history} if settings.history > 1 else {}
        with plain_torch(task.device, gradients=True):
            policy = policy_class(task.observation_space, task.action_space, lr_schedule, **options)
            task.window = vars(policy).get("window") if settings.history > 1 else None
            self.store.follow_settings()
            return (policy if torch.get_default_dtype() == torch.float32 else policy.float()).to(task.device)

    def still(self) -> AbstractContextManager[None]:
        """A context in which no other thread of ours changes the networks or the buffer."""
        return nullcontext() if self.background is None else self.background.paused()

    def prepare_updates(self, networks: Networks) -> TrainingBinding:
        self.store.require_samples()
        self.statistics.begin_training()
        self.store.prime(normalizer_of(networks.policy))
        return self.learner.bind(networks)

    # A call of learn() or learn_offline()

    def start(self, steps: int, reset: bool, log_name: str) -> None:
        self.statistics.begin_training()
        self.progress.start(steps, reset, self.settings.stats_window_size)
        self.log.open(log_name, reset, self.progress.num_timesteps)

    def enter(self, env: VecEnv, policy: BasePolicy, carry_on: bool) -> None:
        self.statistics.begin_training()
        self.store.prepare(normalizer_of(policy))
        if not self.store.count():  # The critics have yet to see this plant.
            self.learner.trust_region.updates = 0
        self.collector.enter(env, carry_on, self._is_resuming)
        self._is_resuming = False
        self.restore_generators(carry_on)

    def restore_generators(self, carry_on: bool) -> None:
        saved, self._saved_generators = self._saved_generators, None
        if saved is None or not carry_on:
            return
        random.setstate(saved["random"])
        np.random.set_state(saved["numpy"])
        torch.set_rng_state(torch.from_numpy(saved["torch"]))
        schedules = [(name, getattr(self.settings, name)) for name in SCHEDULED]
        schedules += [("rule_kwargs", value) for value in (self.settings.rule_kwargs or {}).values()]
        for name, schedule in schedules:
            if isinstance(schedule, TabulatedSchedule) and not schedule.is_exact:
                warnings.warn(
                    f"The resumed run is not exact: {name} goes on from a table of its schedule, which is close to it. "
                    f"Pass {name} to load_checkpoint() again, or trust=True.",
                    stacklevel=2,
                )

    # Files and copies

    def save_buffer(self, path: PathOrFile) -> None:
        writing.write(path, "buffer", {"replay_buffer": self.store.required()}, {}, None, self.loaded_from)

    def load_buffer(self, path: PathOrFile, mark_break: bool, trust: bool) -> None:
        with reading.opened(path, ".pkl", trust, self.settings.replay_buffer_class) as file:
            saved = file.field("replay_buffer")
        with reading.blaming(file.name, "cannot be loaded"):
            self.store.adopt(saved)
            if mark_break:
                self.store.mark_break()
        self.loaded_from = None

    def state_dict(self, whole_run: bool) -> dict[str, Any]:
        task = self.task
        state = {"observation_space": task.observation_space, "action_space": task.action_space, "n_envs": task.n_envs}
        state |= vars(self.progress) | {"generator": self.rng}
        for part in (self.settings, self.learner, self.explorer, self.collector, self.statistics):
            state |= part.state_dict()
        if whole_run:
            state["global_generators"] = self._saved_generators or _global_generators()
            state["replay_buffer"] = self.store.buffer
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What is missing keeps its present value. With an env, the number of envs is that env's."""
        self.is_loaded, self._is_resuming = True, "global_generators" in state
        self._saved_generators = state.get("global_generators")
        self.task.observation_space = from_plain(spaces.Space, state["observation_space"])  # type: ignore[assignment]
        self.task.action_space = from_plain(spaces.Box, state["action_space"])  # type: ignore[assignment]
        self.task.n_envs = self.env.num_envs if self.env is not None else int(state.get("n_envs", 1))
        for name in state.keys() & KINDS:
            setattr(self.settings, name, state[name])
        counters = {name: state.get(name, value) for name, value in vars(self.progress).items()}
        vars(self.progress).update(vars(from_plain(Progress, counters)))
        if state.get("generator") is None:
            self.seed(self.settings.seed)
        else:
            self.rng.bit_generator.state = state["generator"].bit_generator.state
        for part in (self.learner, self.explorer, self.collector):
            part.load_state_dict(state)
        self.statistics.load_state_dict(state, overwrite=self._is_resuming)
        if self.env is not None and self.settings.seed is not None and not self._is_resuming:
            self.collector.seed_afresh(self.env) if self.progress.num_timesteps else self.env.seed(self.settings.seed)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cleanups": None, "background": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.store.follow_env()
        self.store.follow_settings()
