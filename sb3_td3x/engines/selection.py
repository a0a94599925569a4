"""Chooses the engine for a model's networks, and chooses again whenever they have been edited."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.preprocessing import get_action_dim
from torch import nn

from sb3_td3x.engines import Engine
from sb3_td3x.engines.autograd import AutogradEngine
from sb3_td3x.engines.compiled.support import (
    Mlps,
    Trainable,
    UnsupportedError,
    read_mlps,
    read_trainable,
    require,
    require_untouched,
)
from sb3_td3x.engines.watch import Watch
from sb3_td3x.observations.parts import from_parts, parts
from sb3_td3x.policies import Actor, CnnPolicy, Critics, MlpPolicy, MultiInputPolicy

ENGINES = ("auto", "compiled", "autograd")
# What the networks and their layers keep outside torch's registries.
ATTRIBUTES = ("optimizer", "q_networks", "observation_space", "alpha", "eps", "normalized_shape")

Pair = tuple[Any, Any]  # A network and its target.


def _read(network: Any) -> Mlps:
    require(type(network) in (Actor, Critics), f"a network is a {type(network).__qualname__} of its own kind")
    n_actions = get_action_dim(network.action_space)
    if isinstance(network, Actor):
        mlps = read_mlps(network, [network.mu], 0, n_actions)
        require(mlps.networks[0][-1].activation is nn.Tanh, "the actor does not end in Tanh")
        return mlps
    return read_mlps(network, network.q_networks, n_actions, 1 + network.n_forecasts)


def _require_stock(policy: Any, engine: str) -> None:
    require(engine != "autograd", "engine='autograd' was asked for")
    name = f"{type(policy).__module__}.{type(policy).__qualname__}"
    require(type(policy) in (MlpPolicy, CnnPolicy, MultiInputPolicy), f"the policy class is {name}")


class TrainingBinding:
    """The engine that trains some networks. ``name`` and ``reason`` say which and why."""

    def __init__(self, choice: str, policy: Any, pairs: Sequence[Pair]) -> None:
        """:param pairs: the actors, and last the critics"""
        self._key = (choice, policy, pairs)
        self._pairs, self.optimizers = pairs, [network.optimizer for network, _ in pairs]
        self._engine: Engine | None = None
        self._trainables: list[Trainable] = []
        try:
            _require_stock(policy, choice)
            self._trainables = [read_trainable(_read(net), _read(target), net.optimizer) for net, target in pairs]
            self.name, self.reason = "compiled", "the networks are float32 MLPs on the CPU, trained by Adam"
        except UnsupportedError as error:
            if choice == "compiled":
                raise ValueError(f"engine='compiled' cannot serve this model: {error}. Use engine='auto'.") from None
            self.name, self.reason = "autograd", str(error)
        self._watch = self._start_watch()

    def _start_watch(self) -> Watch:
        modules = [module for pair in self._pairs for module in pair]
        return Watch(modules, self.optimizers, ATTRIBUTES)

    def fits(self, choice: str, policy: Any, pairs: Sequence[Pair]) -> bool:
        return (choice, policy, pairs) == self._key and self._watch.unchanged()

    def engine(self) -> Engine:
        """The engine, ready for a run of updates. The kernels are loaded when it is first asked for."""
        if self._engine is None and self._trainables:
            from sb3_td3x.engines.compiled.networks import CompiledEngine

            engine = CompiledEngine(self._trainables[:-1], self._trainables[-1])
            self._watch = self._start_watch()  # The optimisers may have been given their first state.
            self._engine = engine
        elif self._engine is None:
            self._engine = AutogradEngine(self._pairs[:-1], self._pairs[-1])
        self._engine.prepare()
        return self._engine


class PredictionBinding:
    """Runs ``predict`` on the kernels wherever the actor allows it, even if training needs the autograd engine."""

    def __init__(self, choice: str, policy: Any) -> None:
        self._key = (choice, policy, policy.actor, len(vars(policy)))
        self._policy = policy
        self._watch = Watch([policy.actor], [], ATTRIBUTES)
        self._predictor = None
        try:
            _require_stock(policy, choice)
            require_untouched(policy)
            mlps = _read(policy.actor)
        except UnsupportedError:
            return
        from sb3_td3x.engines.compiled.networks import CompiledPredictor

        self._predictor, self._shapes = CompiledPredictor(mlps), mlps.shapes

    def fits(self, choice: str, policy: Any) -> bool:
        key = (choice, policy, policy._modules.get("actor") or policy.actor, len(vars(policy)))
        return key == self._key and self._watch.unchanged()

    def predict(self, observation: Any) -> np.ndarray | None:
        """The action in [-1, 1], or None to leave it to the policy, which also words the errors."""
        if (
            self._predictor is None
            or isinstance(observation, tuple)
            or parts(observation).keys() != self._shapes.keys()
        ):
            return None
        rows, batch = {}, None  # ``batch`` is () for one observation, and (rows,) for several.
        for key, part in parts(observation).items():
            array, shape = np.asarray(part), self._shapes[key]
            if batch is None:
                batch = array.shape[:1] if array.shape != shape else ()
            if array.shape != batch + shape or array.dtype.kind not in "biuf":
                return None
            rows[key] = array if batch else array[None]
        return self._predictor(from_parts(rows)).reshape(batch + self._policy.action_space.shape)
