"""One update: the order in which Algorithm 1 descends a rule's losses, and the way in which that is run."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import batched
from numbers import Real
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from torch import Tensor

from sb3_td3x.algorithm import losses
from sb3_td3x.algorithm.context import Context, Numbers, Observations, Options, own_settings
from sb3_td3x.algorithm.rule import Rule
from sb3_td3x.engines import Engine, Procedure, Values
from sb3_td3x.observations.parts import from_parts, parts
from sb3_td3x.replay.batch import Batch

type Results = dict[str, Any]  # Scalars whose names start with ``train/``, and the arrays that a rule reports.

MOST_PROCEDURES = 8  # Each batch size has two. Their recordings take memory.


def apply_rule(rule: Rule, context: Context, batch: Any, with_actor: bool) -> None:
    """The body of Algorithm 1's loop."""
    engine, results, critics = context.engine, context.results, len(context.engine.pairs) - 1
    context.actor_index, is_held = 0, context.options.holds_actor
    with torch.no_grad():
        targets = _checked_targets(rule.td_target(batch), len(batch.rewards))
    engine.descend(critics, _noted(results, "critic_loss", rule.critic_loss(batch, targets)))
    if with_actor:  # Delayed policy updates (section 5.2).
        for context.actor_index in range(0 if is_held else critics):
            engine.descend(context.actor_index, _noted(results, "actor_loss", rule.actor_loss(batch)))
        engine.move_targets([context.numbers.actor_tau] * critics + [context.numbers.tau])


def _described(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _checked_targets(targets: Tensor, rows: int) -> Tensor:
    if not isinstance(targets, Tensor) or targets.ndim < 2 or len(targets) != rows:
        raise ValueError(f"td_target must return a tensor of shape ({rows}, 1), got {_described(targets)}")
    return targets


def _noted(results: dict[str, Tensor], name: str, loss: Tensor) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(f"{name} must return a scalar tensor, got {_described(loss)}. Take its mean.")
    results.setdefault(f"train/{name}", loss.detach().reshape(()))
    return loss


def claims_replay(rule: type[Rule]) -> bool:
    return vars(rule).get("replayable") is True


class Update:
    """Applies one rule. The rule's object outlasts changes of engine, and so keeps whatever state it has.

    :param vector_keys: the parts of an observation that the rule gets as float32, however they are stored
    :param state: from ``rule.state_dict()``
    """

    def __init__(
        self, kind: type[Rule], rng: np.random.Generator, vector_keys: Sequence[str | None], state: dict[str, Any]
    ) -> None:
        self.kind, self._rng, self._vector_keys, self._state = kind, rng, vector_keys, state
        self._rule: Rule | None = None
        self._structure: tuple[object, ...] = ()
        self._values: list[float] = []
        self._procedures: dict[tuple[object, ...], Procedure] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._state if self._rule is None else self._rule.state_dict()

    def prepare(
        self, engine: Engine, options: Options, numbers: Numbers[float], given: dict[str, Any], progress: float
    ) -> None:
        """Take the settings for a run of updates. ``given`` has the rule's own, with schedules of ``progress``."""
        own, fixed = {}, {}
        for name, value in own_settings(self.kind, given).items():
            if isinstance(getattr(self.kind, name), float):
                own[name] = _number(name, value(progress) if callable(value) else value)
            else:
                fixed[name] = value
        structure = (engine, options, [*own], {name: _frozen(value) for name, value in fixed.items()})
        values = [*numbers, *own.values()]
        if structure != self._structure:
            self._restructure(engine, options, values, [*own], fixed)
            self._structure, self._values = structure, values
        elif values != self._values:
            for tensor, old, new in zip(self._tensors, self._values, values, strict=True):
                if new != old:
                    tensor.fill_(new)
            self._values = values

    def _restructure(
        self, engine: Engine, options: Options, values: list[float], names: list[str], fixed: dict[str, Any]
    ) -> None:
        self._structure, self._procedures = (), {}
        self._tensors = [torch.tensor(value, dtype=torch.float32, device=engine.device) for value in values]
        numbers: Numbers[Tensor] = Numbers._make(self._tensors[: len(Numbers._fields)])
        if self._rule is None:
            self._context = Context(engine, self._rng, options, numbers)
        self._context.engine, self._context.options, self._context.numbers = engine, options, numbers
        rule = self._rule or self.kind(self._context)
        vars(rule).update(zip(names, self._tensors[len(numbers) :], strict=True), **fixed)
        if self._rule is None:
            rule.setup()
            if self._state:
                rule.load_state_dict(self._state)
            self._rule = rule

    def __call__(self, batch: Batch, with_actor: bool) -> Results:
        """Make the update."""
        before, after = parts(batch.observations), parts(batch.next_observations)
        inputs: list[Any] = [*before.values(), *map(after.get, before)]
        if batch.successors is not None:
            inputs += map(parts(batch.successors).get, before)
        inputs += [batch.actions, *batch[3:6]]
        key = (with_actor, len(inputs), len(batch.rewards), isinstance(batch.discounts, float), *before)
        if (procedure := self._procedures.get(key)) is None:
            if len(self._procedures) == MOST_PROCEDURES:
                self._procedures.clear()
            procedure = self._procedures[key] = partial(self._run, [*before], with_actor)
        engine = self._context.engine
        results = engine.replay(procedure, inputs) if claims_replay(self.kind) else None
        if results is None:
            results = procedure([_tensor(values, engine.device) for values in inputs])
        return results

    def _run(self, keys: list[str | None], with_actor: bool, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        assert self._rule is not None
        actions, rewards, dones, discounts = (one.float() for one in inputs[-4:])
        before, after, *successors = (
            self._observations(keys, group) for group in batched(inputs[:-4], len(keys), strict=True)
        )
        self._context.successors = successors[0] if successors else None
        columns = dones[:, None], rewards[:, None], discounts.expand(len(rewards))[:, None]
        batch = (ReplayBufferSamples if None in keys else DictReplayBufferSamples)(before, actions, after, *columns)
        results: dict[str, Tensor] = {}
        self._context.results = results
        apply_rule(self._rule, self._context, batch, with_actor)
        errors = results.pop("errors", None)
        if self._context.options.prioritized_replay == "lap":
            if errors is None:
                raise ValueError("prioritized_replay='lap' needs critic_loss to call self.report(errors=...).")
            results["priorities"] = losses.priorities(errors.reshape(len(rewards), -1))
        return results

    def _observations(self, keys: list[str | None], tensors: Sequence[Tensor]) -> Observations:
        pairs = zip(keys, tensors, strict=True)
        return from_parts({key: part.float() if key in self._vector_keys else part for key, part in pairs})


def _tensor(values: Values, device: torch.device) -> Tensor:
    is_float64 = getattr(values, "dtype", None) in (np.float64, torch.float64)
    return torch.as_tensor(values, dtype=torch.float32 if is_float64 else None, device=device)


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"rule_kwargs[{name!r}] must be a number or a schedule that gives one, got {value!r}")
    return float(value)


def _frozen(value: object) -> object:
    """Something that stays equal for as long as a recording made with ``value`` is right."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return [*map(_frozen, value)]
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return id(value) if isinstance(value, Tensor) else value
