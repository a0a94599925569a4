"""Makes TD3X an algorithm of rl-zoo3, named ``td3x``. ``startup`` does this by itself in an installed package."""

import functools
import inspect
from pathlib import Path
from typing import Any

from sb3_td3x.settings import SCHEDULED, written_schedules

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
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
    from rl_zoo3.utils import linear_schedule

    from sb3_td3x.zoo import search

    if NAME in HYPERPARAMS_SAMPLER:
        return
    manager: Any = ExperimentManager
    construct, preprocess = manager.__init__, manager._preprocess_hyperparams

    @functools.wraps(construct)
    def construct_ours(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        # Given no file, the zoo looks for settings inside its own package, where there are none for us.
        if self.algo == NAME and not inspect.signature(construct).bind(self, *args, **kwargs).arguments.get("config"):
            self.config = str(hyperparams_folder() / f"{NAME}.yml")

    @functools.wraps(preprocess)
    def preprocess_ours(self: Any, hyperparams: dict[str, Any]) -> Any:
        if self.algo != NAME:
            return preprocess(self, hyperparams)
        # The zoo reads "lin_0.1" as a schedule for four fixed keys only. YAML also leaves "1e-3" as text.
        for key in OWN_SCHEDULES:
            if isinstance(text := hyperparams.get(key), str):
                try:
                    hyperparams[key] = linear_schedule(text[4:]) if text.startswith("lin_") else float(text)
                except ValueError:
                    raise ValueError(f"{key} must be a number or lin_<number>, got {text!r}") from None
        schedules = written_schedules(hyperparams)  # The zoo would refuse them, so they go around it.
        ready, *rest = preprocess(self, {key: value for key, value in hyperparams.items() if key not in schedules})
        return ready | schedules, *rest

    manager.__init__, manager._preprocess_hyperparams = construct_ours, preprocess_ours
    HYPERPARAMS_SAMPLER[NAME], HYPERPARAMS_CONVERTER[NAME] = search.sample, search.convert
