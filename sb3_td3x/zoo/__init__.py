"""Makes TD3X an algorithm of rl-zoo3, named ``td3x``. ``startup`` does this by itself in an installed package."""

import copy
import functools
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_td3x.settings import KINDS, SCHEDULED, written_schedules

NAME = "td3x"
OWN_SCHEDULES = [name for name in SCHEDULED if name != "learning_rate"]  # The zoo reads that one itself.


def hyperparams_folder() -> Path:
    """The folder of ``td3x.yml``: inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).parent.parent
    return package / "hyperparams" if (package / "hyperparams").is_dir() else package.parent / "hyperparams"


def register() -> None:
    """Add ``td3x`` to rl-zoo3's algorithms, default settings and search spaces. Calling it again does no harm."""
    register_algorithm()
    register_training()


def register_algorithm() -> None:
    from rl_zoo3.utils import ALGOS

    from sb3_td3x.td3x import TD3X

    ALGOS[NAME] = TD3X


def register_training() -> None:
    from rl_zoo3 import utils
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
    from stable_baselines3 import HerReplayBuffer

    from sb3_td3x.zoo import search

    if NAME in HYPERPARAMS_SAMPLER:
        return
    manager: Any = ExperimentManager
    construct, preprocess, objective = manager.__init__, manager._preprocess_hyperparams, manager.objective

    @functools.wraps(construct)
    def construct_ours(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if self.algo != NAME:
            return
        # Given no file, the zoo looks for settings inside its own package, where there are none for us.
        if not inspect.signature(construct).bind(self, *args, **kwargs).arguments.get("config"):
            self.config = str(hyperparams_folder() / f"{NAME}.yml")
        if self.trial_id == 0 and self.storage and self.study_name:  # The zoo takes 0 for no trial at all.
            settings = self.load_trial(self.storage, self.study_name, 0)
            self.custom_hyperparams = settings | (self.custom_hyperparams or {})

    @functools.wraps(preprocess)
    def preprocess_ours(self: Any, hyperparams: dict[str, Any]) -> Any:
        if self.algo != NAME:
            return preprocess(self, hyperparams)
        for key in hyperparams.keys() & {*KINDS, "n_timesteps", "noise_std"}:  # The zoo's YAML leaves "1e-3" as text.
            if isinstance(hyperparams[key], str):
                with suppress(ValueError):
                    hyperparams[key] = float(hyperparams[key])
        for key in OWN_SCHEDULES:  # The zoo reads "lin_0.1" as a schedule for four fixed keys only.
            if isinstance(text := hyperparams.get(key), str) and text.startswith("lin_"):
                try:
                    hyperparams[key] = utils.linear_schedule(text.removeprefix("lin_"))
                except ValueError:
                    raise ValueError(f"{key} must be a number or lin_<number>, got {text!r}") from None
        schedules = written_schedules(hyperparams)  # The zoo would refuse them, so they go around it.
        ready, *rest = preprocess(self, {key: value for key, value in hyperparams.items() if key not in schedules})
        return search.as_arguments(ready | schedules), *rest

    @functools.wraps(objective)
    def objective_ours(self: Any, trial: Any) -> Any:
        if self.algo != NAME or HYPERPARAMS_SAMPLER[NAME] is not search.sample:
            return objective(self, trial)
        settings = search.suggest(trial, her=self._hyperparams.get("replay_buffer_class") is HerReplayBuffer)
        trial.set_user_attr("options", " ".join(["-params", *(f"{name}:{value}" for name, value in settings.items())]))
        # The zoo would replace whole dicts, and leave VecNormalize with the entry's gamma. Trials may share `self`.
        own = copy.copy(self)
        own._hyperparams = search.as_arguments(self._hyperparams | settings)
        own.normalize_kwargs = self.normalize_kwargs | {"gamma": settings["gamma"]}
        return objective(own, trial)

    manager.__init__, manager._preprocess_hyperparams = construct_ours, preprocess_ours
    manager.objective = objective_ours
    for strategy in search.STRATEGIES:  # -params evaluates its values in this module, and these are printed bare.
        vars(utils).setdefault(strategy, strategy)
    HYPERPARAMS_SAMPLER[NAME], HYPERPARAMS_CONVERTER[NAME] = search.sample, search.convert
