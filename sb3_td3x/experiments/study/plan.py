"""Reads a study file into the runs that it asks for, and finds its mistakes before any of them starts."""

import hashlib
import json
import math
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn, override

import gymnasium as gym
import pydantic
from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveInt
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_td3x import TD3X, preset
from sb3_td3x.experiments.study import document, factors, imports
from sb3_td3x.experiments.study.envs import Recipe, Wrapper
from sb3_td3x.experiments.study.errors import StudyError
from sb3_td3x.settings import written_schedules

# Names go into spreadsheets, Markdown and plots, where these characters mean nothing special.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w .,:/=+-]*$")]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
EmptyIfBlank = BeforeValidator(lambda value: {} if value is None else value)
NO_SATURATION_LIMIT = ("saturation_limit", math.inf)
RESERVED = ("env", "seed")
MOST_RUNS = 100_000
MOST_FACTORS = 255
MOST_EVALUATIONS = 100_000  # In one run.


def _keys_stay_apart(written: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
    """Validation gives 1 and "1" the same type, and would keep only the last of them."""
    if isinstance(written, dict) and (words := [key for key in written if key is None or isinstance(key, bool)]):
        raise ValueError(f"YAML reads one of these keys as {words[0]}. Put it in quotes")
    validated = validate(written)
    if len(validated) < len(written):
        seen: dict[Any, Any] = {}
        for key, value in written.items():
            (name,) = validate({key: value})
            if seen.setdefault(name, key) is not key:
                raise ValueError(f"{seen[name]!r} and {key!r} are the same key. Rename or remove one")
    return validated


def _as_wrapper(written: Any) -> Any:
    if isinstance(written, str):
        return written, {}
    if isinstance(written, dict) and len(written) == 1:
        ((path, arguments),) = written.items()
        return path, {} if arguments is None else arguments
    raise ValueError("a wrapper is module:Name, or {module:Name: {its arguments}}")


KeysApart = pydantic.WrapValidator(_keys_stay_apart)


class Section(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    steps: PositiveInt | None = None
    seeds: list[Seed] = Field([], min_length=1)
    settings: Annotated[dict[str, Any], EmptyIfBlank] = {}
    env_kwargs: Annotated[dict[str, Any], EmptyIfBlank] = {}
    wrappers: list[Annotated[Wrapper, BeforeValidator(_as_wrapper)]] = []

    @pydantic.field_validator("seeds")
    @classmethod
    def _no_repeats(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is listed twice")
        return seeds


class Task(Section):
    env: str = ""
    reference: float | None = Field(None, gt=0)
    # By step: a mean and its deviation.
    published: Annotated[dict[NonNegativeInt, tuple[FiniteFloat, NonNegativeFloat]], KeysApart] = {}
    value_episodes: int = Field(0, ge=0)
    goal: FiniteFloat | None = None


class Variant(Section):
    preset: str = ""
    tasks: list[Name] | None = Field(None, min_length=1)

    @pydantic.field_validator("preset")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name:
            preset(name)
        return name


class Study(Section):
    seeds: list[Seed] = Field(min_length=1)
    eval_every: PositiveInt = 10_000
    eval_episodes: PositiveInt = 10
    minutes: FiniteFloat | None = Field(None, gt=0)  # It makes the study a race.
    tasks: Annotated[dict[Name, Annotated[Task, EmptyIfBlank]], KeysApart] = Field(min_length=1)
    variants: Annotated[dict[Name, Annotated[Variant, EmptyIfBlank]], KeysApart] = Field(min_length=1)
    factors: Annotated[dict[Name, Annotated[dict[str, Any], Field(min_length=1)]], KeysApart] = {}

    @pydantic.field_validator("tasks", mode="before")
    @classmethod
    def _names_will_do(cls, tasks: Any) -> Any:
        return dict.fromkeys(map(str, tasks)) if isinstance(tasks, list) else tasks

    @pydantic.field_validator("factors")
    @classmethod
    def _change_one_variant(cls, factors: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
        if factors and len(info.data.get("variants", ())) > 1:
            raise ValueError("factors are changes to one variant, and this study has several")
        if len(factors) > MOST_FACTORS:
            raise ValueError(f"a study may have at most {MOST_FACTORS} factors, got {len(factors)}")
        return factors


def _as_written(value: Any) -> Any:
    """A preset's value in the form that a study file would give it. ``Run.arguments`` turns it back."""
    if isinstance(value, dict):
        return {key: _as_written(inner) for key, inner in value.items()}
    if isinstance(value, LinearSchedule):
        return vars(value)
    return value.__name__ if isinstance(value, type) else value


def _refuse(value: Any) -> NoReturn:
    raise TypeError(f"no setting takes a {type(value).__name__}, got {value}")  # YAML can give dates and the like.


class Race(NamedTuple):
    """A run in a race ends at the first evaluation that reaches the goal, or that comes after the time is up."""

    goal: float
    seconds: float


class Run(NamedTuple):
    """All that decides one run's results."""

    variant: str
    task: str
    seed: int
    steps: int
    eval_every: int
    eval_episodes: int
    value_episodes: int
    settings: dict[str, Any]
    env: Recipe
    race: Race | None = None

    @override
    def __str__(self) -> str:
        return f"{self.variant} on {self.task}, seed {self.seed}"

    def digest(self) -> str:
        # Results from version 0.1 keep their digests. It had no saturation limit, and an env was just a task's name.
        run = self._replace(settings=dict(item for item in self.settings.items() if item != NO_SATURATION_LIMIT))
        fields = [field for field in run if field not in (None, Recipe(run.task, {}, []))]
        return hashlib.sha256(json.dumps(fields, sort_keys=True, default=_refuse).encode()).hexdigest()[:16]

    def arguments(self) -> dict[str, Any]:
        """The settings as the algorithm takes them. This imports the modules that they name."""
        arguments = {"device": "cpu"} | imports.resolved(self.settings)
        options = arguments.get("policy_kwargs")
        if isinstance(options, dict) and isinstance(options.get("activation_fn"), str):
            options["activation_fn"] = getattr(nn, options["activation_fn"])
        return arguments | written_schedules(arguments)

    def build(self) -> BaseAlgorithm:
        arguments, env = self.arguments(), self.env.make()
        policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
        arguments.setdefault("policy", policy)
        model = arguments.pop("algorithm", TD3X)(env=env, seed=self.seed, **arguments)
        if self.value_episodes and not isinstance(model, TD3X):
            raise ValueError("value_episodes measures TD3X's critics, and this is another algorithm")
        return model


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key, inside ``policy_kwargs`` too. A whole float becomes an int, so 1e2 equals 100."""
    merged: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        if isinstance(value, dict):
            value = _merged(merged[key] if isinstance(merged.get(key), dict) else {}, value)
        merged[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    return merged


def _combinations(study: Study, run: Run) -> list[Run]:
    """The run with each combination of the study's factors."""
    for factor, settings in study.factors.items():
        _check(run._replace(settings=_merged(run.settings, settings)), f"factors.{factor}")
    runs = []
    for signs in factors.combinations(len(study.factors), mirrored=list(study.tasks).index(run.task) % 2 == 1):
        chosen = [settings for settings, sign in zip(study.factors.values(), signs, strict=True) if sign == factors.ON]
        runs.append(run._replace(variant=f"{run.variant} {signs}", settings=_merged(run.settings, *chosen)))
        _check(runs[-1], f"factors, combined as {signs},")
    return runs


def _check(run: Run, key: str) -> None:
    """Build the run's model, and blame any mistake on ``key``."""
    try:
        if reserved := run.settings.keys() & RESERVED:
            raise ValueError(f"{reserved.pop()} is decided by the study, and cannot be one of the settings")
        run.digest()
        run.build().get_env().close()  # type: ignore[union-attr]
    except (gym.error.Error, ImportError) as error:
        raise StudyError(f"tasks.{run.task}: {error}") from error
    except Exception as error:  # The user's own classes may raise anything.
        text = error if isinstance(error, ValueError | TypeError) else f"{type(error).__name__}: {error}"
        raise StudyError(f"{key} on tasks.{run.task}: {text}") from error


class _Cell(NamedTuple):
    """One variant on one task."""

    variant: str
    task: str
    steps: int
    seeds: list[int]


def _cells(study: Study) -> list[_Cell]:
    """What the study asks for. It builds nothing, so a study that is too large is refused at once."""
    cells, runs = [], 0
    combinations = len(factors.combinations(len(study.factors), mirrored=False))
    for name, variant in study.variants.items():
        for task_name in dict.fromkeys(variant.tasks or study.tasks):
            if (task := study.tasks.get(task_name)) is None:
                raise StudyError(f"variants.{name}.tasks: {task_name} is not one of the study's tasks")
            if (steps := variant.steps or task.steps or study.steps) is None:
                raise StudyError(f"steps: not given for {name} on {task_name}")
            if steps > MOST_EVALUATIONS * study.eval_every:
                raise StudyError(f"eval_every: {name} on {task_name} has more than {MOST_EVALUATIONS:,} evaluations")
            cells.append(_Cell(name, task_name, steps, variant.seeds or task.seeds or study.seeds))
            runs += combinations * len(cells[-1].seeds)
            if runs > MOST_RUNS:
                raise StudyError(f"a study may have at most {MOST_RUNS:,} runs. Split it into several files")
    return cells


def _race(study: Study, task: str) -> Race | None:
    goal = study.tasks[task].goal
    if goal is None and study.minutes is None:
        return None
    if goal is None or study.minutes is None or study.factors:
        raise StudyError(f"tasks.{task}: a race has a goal for every task, minutes at the top, and no factors")
    return Race(goal, 60 * study.minutes)


def _runs(study: Study, cell: _Cell) -> list[Run]:
    name, task_name, steps, seeds = cell
    variant, task = study.variants[name], study.tasks[task_name]
    base = _as_written(preset(variant.preset)) if variant.preset else {}
    settings = _merged(base, study.settings, task.settings, variant.settings)
    env_kwargs = study.env_kwargs | task.env_kwargs | variant.env_kwargs
    env = Recipe(task.env or task_name, env_kwargs, study.wrappers + task.wrappers + variant.wrappers)
    evaluation = study.eval_every, study.eval_episodes, task.value_episodes
    run = Run(name, task_name, seeds[0], steps, *evaluation, settings, env, _race(study, task_name))
    _check(run, f"variants.{name}")
    kinds = _combinations(study, run) if study.factors else [run]
    return [kind._replace(seed=seed) for kind in kinds for seed in seeds]


def read(path: Path) -> tuple[Study, list[Run]]:
    """The study, and its runs in the order in which they are reported. From now on, its modules can be imported."""
    imports.look_in(imports.folders_of(path))
    try:
        study = Study.model_validate(document.load(path))
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])) or 'the file'}: {fault['msg']}" for fault in error.errors()]
        raise StudyError("\n".join(faults)) from error
    return study, [run for cell in _cells(study) for run in _runs(study, cell)]
