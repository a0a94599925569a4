"""TD3X: the model that users hold. It follows SB3's life cycle, and leaves the arithmetic to ``update``."""

import copy
import inspect
import io
import os
import pathlib
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import configure_logger, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_td3x import checkpoint, loading, preprocessing
from sb3_td3x.algorithm import metrics
from sb3_td3x.algorithm.update import Report, Settings, Update
from sb3_td3x.engines.selection import PredictionBinding, TrainingBinding
from sb3_td3x.export import writer
from sb3_td3x.normalization import RewardScale
from sb3_td3x.offline import datasets, loop, transitions
from sb3_td3x.persistence.files import replacing, to_read
from sb3_td3x.policies import Actor, CnnPolicy, Critics, MlpPolicy, MultiInputPolicy, TD3XPolicy
from sb3_td3x.replay import access
from sb3_td3x.rollout.algorithm import RolloutAlgorithm
from sb3_td3x.rollout.wrappers import copy_env, replay_normalizer
from sb3_td3x.settings import check_settings, own_copy, scheduled

PathOrFile = str | pathlib.Path | io.BufferedIOBase
FIXED_RULE = "target_rule cannot be changed to or from 'double_q', which has a second actor."
NETWORKS = ("actor", "actor_target", "critic", "critic_target")
# What no save or copy takes along.
REBUILT = ["_training", "_prediction", "_latest", "_logger", "_custom_logger"]
REBUILT += ["_stream", "_tripwire", "_journal", "_bc_alpha"]  # These last for one run of learning.


class TD3X(RolloutAlgorithm):
    """Twin Delayed DDPG (Fujimoto et al., 2018), with the arguments and defaults of SB3's TD3.

    A schedule is a function of the progress remaining, which falls from 1 to 0 during ``learn()``.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or a policy class
    :param env: an env, a vector env or a Gymnasium id. Its actions must be a finite floating-point Box.
    :param learning_rate: the optimisers' rate, or a schedule
    :param buffer_size: the number of transitions to keep, over all envs
    :param learning_starts: the number of transitions to collect before updating, at random if the model is untrained
    :param batch_size: the number of transitions in an update
    :param tau: how far each target moves towards its network, from 0 to 1
    :param gamma: the discount
    :param train_freq: train after this many steps, or after ``(count, "step")`` or ``(count, "episode")``
    :param gradient_steps: the number of updates each time, or -1 for one per transition collected
    :param action_noise: one of SB3's noise objects, used in place of ``exploration_noise``
    :param replay_buffer_class: a class to use in place of the default buffer, such as ``HerReplayBuffer``
    :param replay_buffer_kwargs: further arguments for the buffer
    :param optimize_memory_usage: store each observation once, which halves the buffer and slows it a little
    :param n_steps: the number of rewards to sum before the target's value takes over
    :param policy_delay: the number of critic updates for each update of the actor and the targets
    :param target_policy_noise: the standard deviation of the noise on the target's action
    :param target_noise_clip: the limit of that noise
    :param stats_window_size: the number of episodes in the logged means
    :param tensorboard_log: a folder for TensorBoard's logs
    :param policy_kwargs: the arguments of ``TD3XPolicy``, such as ``net_arch``
    :param verbose: 0 for silence, and 1 for logs and the choice of engine
    :param seed: seeds the model, the env and the global generators
    :param device: a torch device, or "auto" for CUDA where there is one
    :param exploration_noise: the standard deviation of Gaussian noise on the action scaled to [-1, 1], or a schedule
    :param critic_learning_rate: a separate rate or schedule for the critics
    :param engine: "compiled", "autograd", or "auto" for the compiled engine wherever it can serve
    :param target_rule: "clipped_double_q", or one of the paper's baselines: "double_dqn" or "double_q"
    :param prioritized_replay: "lap" to replay large errors more often, or "pal" to weight them more instead
    :param normalize_rewards: whether the critics learn from rewards divided by their running size
    :param saturation_penalty: the weight, in the actor's loss, of the mean square of its outputs before tanh
    :param exploration_correlation: how much of ``exploration_noise`` carries over to the next step, from 0 to 1
    :param recency_bias: how strongly replay favours new transitions. At 0 it is uniform.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    policy: TD3XPolicy
    actor: Actor
    actor_target: Actor
    critic: Critics
    critic_target: Critics
    _training: TrainingBinding | None = None
    _prediction: PredictionBinding | None = None
    _saved_generators: dict[str, Any] | None = None  # From a checkpoint, until the run carries on.
    _saved_normalizers: list[Any] | None = None  # From a checkpoint, until there is an env.
    _preprocessing: preprocessing.Preprocessing | None = None  # From the last save or env, until training goes on.
    _two_actors = False
    _latest: Report | None = None  # From the last update of the actor.
    _bc_alpha: float | None = None  # Set during learn_offline().
    _custom_logger = False

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        exploration_noise: float | Schedule = 0.1,
        critic_learning_rate: float | Schedule | None = None,
        engine: str = "auto",
        target_rule: str = "clipped_double_q",
        prioritized_replay: str | None = None,
        normalize_rewards: bool = False,
        saturation_penalty: float = 0.0,
        exploration_correlation: float = 0.0,
        recency_bias: float = 0.0,
    ) -> None:
        super().__init__(
            policy=policy,
            env=env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=own_copy(replay_buffer_kwargs),
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            policy_kwargs=own_copy(policy_kwargs),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            support_multi_env=True,
            sde_support=False,
            supported_action_spaces=(spaces.Box,),
        )
        self.policy_delay = policy_delay
        self.target_policy_noise = target_policy_noise
        self.target_noise_clip = target_noise_clip
        self.exploration_noise = exploration_noise
        self.critic_learning_rate = critic_learning_rate
        self.engine = engine
        self.target_rule = target_rule
        self.prioritized_replay = prioritized_replay
        self.normalize_rewards = normalize_rewards
        self.saturation_penalty = saturation_penalty
        self.exploration_correlation = exploration_correlation
        self.recency_bias = recency_bias
        self._reward_scale = RewardScale()
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        overrides = vars(self).pop("_load_overrides", None)
        if overrides is not None:
            loading.upgrade(self, overrides)
        elif self.env is None:
            raise ValueError("env must be an env or a Gymnasium id, got None. Only load() can do without one.")
        self._format = loading.FORMAT
        check_settings(self)
        self._setup_lr_schedule()
        if overrides is None or overrides.get("seed") is not None:
            self.set_random_seed(self.seed)
        elif self.env is not None and self.seed is not None:
            self.env.seed(self.seed)
        if "_rng" not in vars(self):
            self._seed_own_generator(self.seed)
        self._vec_normalize_env = None if self.env is None else replay_normalizer(self.env)
        if overrides is None and vars(self)["replay_buffer"] is None:
            self.replay_buffer = access.make_buffer(self)

        options = own_copy(self.policy_kwargs) | ({"two_actors": True} if self.target_rule == "double_q" else {})
        if overrides is not None and self._two_actors != ("two_actors" in options):
            raise ValueError(FIXED_RULE)
        self._two_actors = "two_actors" in options
        policy: Any = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **options)
        self.policy = policy.to(self.device)
        self._create_aliases()
        self._bind_training()

    def _create_aliases(self) -> None:
        for name in NETWORKS:
            setattr(self, name, getattr(self.policy, name))

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators and the env, as SB3 does, and the model's own generator."""
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_own_generator(seed)

    def _seed_own_generator(self, seed: int | None) -> None:
        # A child of the seed, because the env's generator is the seed's own. Unseeded, it follows np.random.seed().
        entropy = np.random.randint(2**32, size=4, dtype=np.uint32).tolist() if seed is None else seed
        self._rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(0,)))

    # Training and prediction

    def _bind_training(self) -> TrainingBinding:
        pairs = [(self.actor, self.actor_target), (self.critic, self.critic_target)]
        if self._two_actors:
            pairs.insert(1, (self.policy.second_actor, self.policy.second_actor_target))
        earlier = self._training
        if earlier is not None and earlier.fits(self.engine, self.policy, pairs):
            return earlier
        self._training = binding = TrainingBinding(self.engine, self.policy, pairs)
        if self.verbose >= 1 and (earlier is None or earlier.reason != binding.reason):
            print(f"Using the {binding.name} engine: {binding.reason}")
        return binding

    @property
    def engine_name(self) -> str:
        """The engine that the next update will run on: "compiled" or "autograd"."""
        return self._bind_training().name

    @property
    def engine_reason(self) -> str:
        """Why it is that engine."""
        return self._bind_training().reason

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make ``gradient_steps`` updates from the replay buffer."""
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        access.require_samples(self.replay_buffer)
        if self._two_actors != (self.target_rule == "double_q"):
            raise ValueError(FIXED_RULE)
        binding = self._bind_training()
        engine = binding.engine()
        if binding.name == "autograd":  # The compiled engine's modules behave the same in either mode.
            self.policy.set_training_mode(True)
        self._update_learning_rate(binding.optimizers)
        self._prime_normalizer()
        if self.env is not None:
            self._preprocessing = None  # From here on, the policy is trained on what this env gives.
        settings = Settings(
            tau=self.tau,
            policy_delay=self.policy_delay,
            target_policy_noise=self.target_policy_noise,
            target_noise_clip=self.target_noise_clip,
            target_rule=self.target_rule,
            prioritized_replay=self.prioritized_replay,
            saturation_penalty=self.saturation_penalty,
            bc_alpha=self._bc_alpha,
            forecast_keys=vars(self.policy).get("forecast_keys", ()),  # A policy of the user's own may have none.
        )
        update = Update(engine, settings, self._rng)
        critic_losses, actor_losses = [], []
        with np.errstate(all="ignore"):  # Divergence gets one clear error below, and no warnings on the way.
            for _ in range(gradient_steps):
                report = self._update_once(update, batch_size)
                critic_losses.append(report.critic_loss)
                if report.actor_loss is not None:
                    actor_losses.append(report.actor_loss)
                    self._latest = report
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            metrics.record_loss(self.logger, "critic", critic_losses, self._n_updates)
            metrics.record_loss(self.logger, "actor", actor_losses, self._n_updates)

    def _update_once(self, update: Update, batch_size: int) -> Report:
        batch = access.next_batch(self, update.engine, batch_size, self._rng)
        if self.normalize_rewards:
            batch = batch._replace(rewards=self._reward_scale.count_and_apply(batch.rewards, self.n_steps))
        report = update.step(batch, self._n_updates + 1)
        self._n_updates += 1
        if self.prioritized_replay == "lap":
            access.reprioritize(self.replay_buffer, batch, report.errors)
        return report

    def dump_logs(self) -> None:
        if self._latest is not None:
            metrics.record_diagnostics(self.logger, self._latest)
        super().dump_logs()

    @property
    def learning_rate(self) -> float | Schedule:
        """Assigning a rate or a schedule takes effect at the next update."""
        return vars(self)["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, rate: float | Schedule) -> None:
        vars(self)["learning_rate"] = rate
        if "policy" in vars(self):
            self._setup_lr_schedule()

    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        progress = self._current_progress_remaining
        rate = critic_rate = scheduled("learning_rate", self.lr_schedule, progress)
        self.logger.record("train/learning_rate", rate)
        if self.critic_learning_rate is not None:
            critic_rate = scheduled("critic_learning_rate", self.critic_learning_rate, progress)
            self.logger.record("train/critic_learning_rate", critic_rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, critic_rate if optimizer is self.critic.optimizer else rate)

    @property
    def logger(self) -> Logger:
        if "_logger" not in vars(self):  # SB3 makes it in learn(), but train() may come first.
            self._logger = configure_logger(self.verbose)
        return self._logger

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The action for one observation or a batch, in the env's units, and ``state``. It never has noise."""
        scaled = self._compiled_prediction(observation)
        if scaled is None:
            return self.policy.predict(observation, state, episode_start, deterministic)
        return self.policy.unscale_action(scaled), state

    def _compiled_prediction(self, observation: Any) -> np.ndarray | None:
        binding = self._prediction
        if binding is None or not binding.fits(self.engine, self.policy):
            self._prediction = binding = PredictionBinding(self.engine, self.policy)
        return binding.predict(observation)

    def _scaled_prediction(self, observations: Any) -> np.ndarray:
        is_stock = getattr(self.predict, "__func__", None) is TD3X.predict  # SB3 acts through a user's predict().
        scaled = self._compiled_prediction(observations) if is_stock else None
        return super()._scaled_prediction(observations) if scaled is None else scaled

    # Logged data in, and a policy out

    def add_transitions(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminations: Any,
        truncations: Any,
    ) -> None:
        """Store logged steps, given in the env's own units. A fault is a ``ValueError``, and then nothing is stored.

        Each array has a row for each step, or the leading shape (steps, envs). Dict observations are a dict of arrays.

        :param terminations: True where the episode truly ended
        :param truncations: True where it was cut short, as by a time limit
        """
        log = transitions.Log(observations, actions, rewards, next_observations, terminations, truncations)
        transitions.add(self, log)

    def add_minari_dataset(self, dataset: Any) -> None:
        """Store a ``MinariDataset``, or the local one with that id, as ``add_transitions`` would."""
        self.add_transitions(*datasets.read_minari(self, dataset))

    def learn_offline(
        self,
        gradient_steps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str = "TD3",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        bc_alpha: float = 2.5,
    ) -> Self:
        """Train on the buffer alone, with TD3+BC (Fujimoto and Gu, 2021). The env is not stepped.

        Callbacks, schedules and logs count each update as a timestep. The other arguments are those of ``learn``.

        :param gradient_steps: the number of updates
        :param log_interval: the number of updates between logs
        :param bc_alpha: the weight of the critic's value beside cloning the logged actions. At 0 the actor only clones.
        """
        with loop.cloning(self, bc_alpha):
            loop.start(self, gradient_steps, reset_num_timesteps, tb_log_name)
            loop.run(self, self._init_callback(callback), log_interval, progress_bar)
        return self

    def _is_learning(self) -> bool:
        return self._stream is not None or self._bc_alpha is not None

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that maps raw float32 observations to actions in the env's units, for any batch size.

        It includes the normalisation, and is checked against ``predict`` before it is written.

        :param path: a name that ends in ``.onnx``, which needs the ``onnx`` extra, or in ``.pt2``
        """
        writer.write(self, path, preprocessing.present(self))

    # Saving, loading and copying

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the settings, networks and optimisers in SB3's zip format. A failed save leaves the old file whole."""
        self._bookmark, self._preprocessing = self._present_bookmark(), preprocessing.present(self)
        with replacing(path, ".zip") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | str | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Open a zip saved by TD3X, or by SB3's TD3 or DDPG. It runs pickled code, so open only files that you trust.

        :param env: the env to train on, with any number of copies. Prediction needs none.
        :param custom_objects: values to use for saved attributes, in place of unpickling them
        :param force_reset: False to carry on with the episodes in progress, if the env is where they were left
        :param kwargs: settings to change
        """
        changes, custom_objects = own_copy(kwargs), own_copy(custom_objects)
        if "stats_window_size" in changes:
            changes["_stats_window_size"] = changes.pop("stats_window_size")
        # SB3 copies these into the model and calls _setup_model, which thus learns that this is a load.
        changes["_load_overrides"] = (custom_objects or {}) | changes
        path, env = to_read(path, ".zip"), None if env is None else maybe_make_env(env, verbose=0)
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **changes)
        settings = {*inspect.signature(cls).parameters, *inspect.signature(TD3X).parameters, "num_timesteps", "n_envs"}
        if unknown := sorted(name for name in kwargs.keys() - settings if not name.startswith("_")):
            warnings.warn(f"{unknown} are no settings of {cls.__name__}. They were set as attributes.", stacklevel=2)
        return model

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Pickle the buffer. A failed save leaves the old file whole."""
        with replacing(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Open a buffer pickled by TD3X or SB3, and fit it to this model's settings and number of envs.

        :param truncate_last_traj: False if the next steps will carry on with the episodes that the buffer ends in
        """
        buffer = access.adopt(self, load_from_pkl(to_read(path, ".pkl"), self.verbose))
        if truncate_last_traj:
            access.mark_break(buffer)
        self.replay_buffer = buffer

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the whole run to one file, from which ``load_checkpoint`` resumes it."""
        checkpoint.write(self, path)

    @classmethod
    def load_checkpoint(
        cls,
        path: str | os.PathLike[str],
        env: GymEnv | str | None = None,
        device: torch.device | str = "auto",
        **kwargs: Any,
    ) -> Self:
        """Restore a run, to carry on with ``learn(steps_left, reset_num_timesteps=False)``. Open only trusted files.

        :param env: wrapped as before. A ``VecNormalize`` is given the saved statistics, here or in ``set_env``.
        :param kwargs: as for ``load``
        """
        contents = checkpoint.read(path)
        model = cls.load(contents.path, env, device, force_reset=False, **kwargs)
        model._saved_normalizers, model._saved_generators = contents.normalizers, contents.generators
        model._may_replay = True
        if model.env is not None:
            model._restore_statistics(model.env)
        else:
            model._vec_normalize_env = contents.sample_normalizer
        if contents.buffer is not None:
            model.replay_buffer = access.adopt(model, contents.buffer)
        return model

    def _restore_statistics(self, env: VecEnv) -> None:
        if self._saved_normalizers is not None:
            checkpoint.restore_statistics(self._saved_normalizers, env)
        self._saved_normalizers = None

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Train on another env, which has the same spaces and the same number of envs."""
        self._preprocessing = preprocessing.present(self)
        super().set_env(env, force_reset)
        assert self.env is not None
        self._restore_statistics(self.env)

    def _enter_env(self, env: VecEnv, carry_on: bool) -> None:
        super()._enter_env(env, carry_on)
        self._restore_generators(carry_on)

    def _restore_generators(self, carry_on: bool) -> None:
        if carry_on and self._saved_generators is not None:
            checkpoint.restore_global_generators(self._saved_generators)
        self._saved_generators = None

    def _excluded_save_params(self) -> list[str]:
        from_checkpoint = ("_saved_generators", "_saved_normalizers", "_may_replay")
        return [*super()._excluded_save_params(), *NETWORKS, *REBUILT, *from_checkpoint]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        second = ["policy.second_actor.optimizer"] if self._two_actors else []
        return ["policy", "actor.optimizer", "critic.optimizer", *second], []

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in REBUILT}
        return state | {"_bookmark": self._present_bookmark(), "_vec_normalize_env": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._vec_normalize_env = None if self.env is None else replay_normalizer(self.env)
        access.attach_env(state["replay_buffer"], self.env)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        if self.env is not None:
            memo[id(self.env)] = copy_env(self.env, memo)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin
