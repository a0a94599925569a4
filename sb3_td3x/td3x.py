"""TD3X: the model that users hold. Each method hands over to the parts in ``state``."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, override

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_td3x.arguments import AnyEnv, Arguments, describe_arguments, spelt_out
from sb3_td3x.contract.files import FileContract, on_class_only
from sb3_td3x.contract.hooks import between_updates
from sb3_td3x.export import writer
from sb3_td3x.offline import datasets, logs, transitions
from sb3_td3x.persistence.files import PathOrFile
from sb3_td3x.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, uncompiled


class TD3X(FileContract):
    """Twin Delayed DDPG (Fujimoto et al., 2018), with the arguments and defaults of SB3's TD3.

    A schedule is a function of the progress remaining, which falls from 1 to 0 during ``learn()``, or as
    ``schedule_half_life`` says. Each setting is also an attribute, which is checked when it is assigned.

    """

    __doc__ = (__doc__ or "") + describe_arguments()
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    @spelt_out(Arguments)
    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)

    @property
    @between_updates
    def engine_name(self) -> str:
        """The engine that the next update will run on: "compiled" or "autograd"."""
        return self._state.learner.bind(self._networks()).name

    @property
    @between_updates
    def engine_reason(self) -> str:
        """Why it is that engine, and on the compiled one, whether the rule is replayed or why not."""
        return self._state.learner.reason(self._state.learner.bind(self._networks()))

    @property
    def reward_scale(self) -> float:
        """What the critics' rewards are divided by: 1, unless ``normalize_rewards`` is set."""
        return self._state.learner.reward_scale.value if self.normalize_rewards else 1.0

    @property
    def discount(self) -> float:
        """The discount that the critics are learning: ``gamma``, unless ``horizon_growth`` has raised it."""
        return self._state.learner.discount()

    @override
    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "TD3",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Collect experience and train on it.

        :param total_timesteps: how many env steps to take, over all envs
        :param callback: called at every step
        :param log_interval: the number of episodes between logs. For this, a thousand steps also count as an episode.
        :param tb_log_name: the run's name in TensorBoard
        :param reset_num_timesteps: False to carry on with the count, the schedules and the episodes of the last call
        :param progress_bar: whether to show one
        """
        self._learn_online(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    @override
    @between_updates
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make some updates from the replay buffer. ``learn`` calls this after each rollout.

        :param gradient_steps: the number of updates
        :param batch_size: the number of transitions in each
        """
        networks = self._networks()
        binding = self._state.prepare_updates(networks)
        self._update_learning_rate(binding.optimizers)
        self._state.learner.train(binding, networks, gradient_steps, batch_size)

    @override
    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The action for one observation or a batch, in the env's units, and the next state. It never has noise.

        :param observation: as the env's outermost wrapper gives it
        :param state: with a ``history``, what the last call returned. None begins an episode.
        :param episode_start: for each env, whether this observation begins an episode
        """
        return self._state.acting.predict(self.policy, observation, state, episode_start, deterministic)

    @override
    def _has_stock_predict(self) -> bool:
        return getattr(self.predict, "__func__", None) is TD3X.predict

    # Logged data in, and a policy out

    @between_updates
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
        The rows on which a Gymnasium vector env only resets are left out.

        :param terminations: True where the episode truly ended
        :param truncations: True where it was cut short, as by a time limit
        """
        log = transitions.Log(observations, actions, rewards, next_observations, terminations, truncations)
        transitions.add(log, self._state.task, self._state.store, self._state.statistics, self.policy)

    @between_updates
    def add_log(
        self,
        source: logs.Source,
        observations: logs.Names | Mapping[str, logs.Names],
        actions: logs.Names,
        reward: logs.Derived,
        episode: logs.Derived | None = None,
    ) -> logs.LogSummary:
        """Store a log that has a row for each sample, in the env's own units. A step leads from a row to the next.

        A missing sample breaks the sequence. A fault is a ``ValueError``, and then nothing is stored.

        :param source: a CSV file in any usual dialect and encoding, by name or open, or a data frame
        :param observations: the columns, in the space's order. For a ``Dict`` space, a dict of such lists.
        :param actions: the columns of the action that was taken on seeing that row's observation
        :param reward: a column, or a function of the data frame. It belongs to the step that starts at its row.
        :param episode: a column, or such a function, whose change starts a new episode
        :return: the numbers of ``rows`` read, ``steps`` stored, ``episodes`` and ``missing`` samples
        """
        log, summary = logs.read(source, logs.Layout(observations, actions, reward, episode), self._state.task)
        transitions.add_steps(log, self._state.task, self._state.store, self._state.statistics, self.policy)
        return summary

    def add_minari_dataset(self, dataset: Any) -> None:
        """Store a dataset, as ``add_transitions`` would.

        :param dataset: a ``MinariDataset``, or the id of one on this machine
        """
        self.add_transitions(*datasets.read_minari(dataset, self._state.task, self._state.store))

    def learn_offline(
        self,
        gradient_steps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str = "TD3",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        bc_alpha: float | None = None,
    ) -> Self:
        """Train on the buffer alone. The env is not stepped.

        The actor copies the logged actions, and departs from them only as far as the log has explored.
        Callbacks, schedules and logs count each update as a timestep. The other arguments are those of ``learn``.

        :param gradient_steps: the number of updates
        :param log_interval: the number of updates between logs
        :param bc_alpha: a number for TD3+BC (Fujimoto and Gu, 2021) instead: the weight of the critic's value beside
            cloning. That paper uses 2.5.
        """
        with self._state.learner.offline(bc_alpha):
            self._learn_offline(gradient_steps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    @between_updates
    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that maps raw float32 observations to actions in the env's units.

        It includes the normalisation and the history, and is checked against ``predict`` before it is written.

        :param path: a name that ends in ``.h`` for C, in ``.pt2``, or in ``.onnx``, which needs the ``onnx`` extra
        """
        writer.write(path, uncompiled(self.policy), self.preprocessing, self.predict)

    # Files

    @override
    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the settings, networks and optimisers. A failed save leaves the old file whole.

        A diverged model replaces no file. If the path holds a checkpoint, a checkpoint is written.

        :param path: a name, which gets ``.zip`` if it has no suffix, or an open file
        :param exclude: the names of attributes to leave out
        :param include: the names of attributes to save that would be left out
        """
        self._save_model(path, exclude, include)

    @on_class_only
    @override
    def load(
        cls,
        path: PathOrFile,
        env: AnyEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Make a model from a file saved by TD3X, or by SB3's TD3 or DDPG. None of the file's code is run.

        Your own classes must have been imported. A value that can only be a pickle is a ``ValueError`` that names it.

        :param env: the env to train on, with any number of copies. Prediction needs none.
        :param custom_objects: values to use in place of saved ones
        :param print_system_info: whether to print the versions of this machine, and of the one that saved the file
        :param force_reset: False to carry on with the episodes in progress, if the env is where they were left
        :param trust: True to unpickle what has no other form, which runs its code
        :param kwargs: settings to change
        """
        return cls._from_file(path, env, device, custom_objects, kwargs, print_system_info, force_reset, trust, False)

    @override
    @between_updates
    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Write the buffer. A failed save leaves the old file whole.

        :param path: a name, which gets ``.pkl`` as in SB3 if it has no suffix, or an open file
        """
        self._state.save_buffer(path)

    @override
    @between_updates
    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True, *, trust: bool = False) -> None:
        """Open a buffer saved by TD3X or SB3, or a checkpoint's, and fit it to this model's settings and envs.

        :param truncate_last_traj: False if the next steps will carry on with the episodes that the buffer ends in
        :param trust: as for ``load``
        """
        self._state.load_buffer(path, truncate_last_traj, trust)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the whole run to one file, from which ``load_checkpoint`` resumes it.

        :param path: the file's exact name, so that a script can ask whether it exists
        """
        self._write(path, "checkpoint")

    @on_class_only
    def load_checkpoint(
        cls,
        path: str | os.PathLike[str],
        env: AnyEnv | None = None,
        device: torch.device | str = "auto",
        *,
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = False,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Restore a run, to carry on with ``learn(steps_left, reset_num_timesteps=False)``.

        That call warns if the run cannot be that of an unbroken one. The other arguments are those of ``load``.

        :param env: wrapped as before. Normalising wrappers are given the saved statistics, here or in ``set_env``.
        :param force_reset: True to begin new episodes
        """
        return cls._from_file(path, env, device, custom_objects, kwargs, print_system_info, force_reset, trust, True)
