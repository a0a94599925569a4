"""Chooses the engine for a model's networks, and chooses again whenever they have been edited."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.preprocessing import get_action_dim
from torch import nn

from sb3_td3x.engines import Engine, switches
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
from sb3_td3x.engines.ownership import Lease
from sb3_td3x.engines.watch import Watch
from sb3_td3x.observations.parts import from_parts, parts
from sb3_td3x.policies import Actor, CnnPolicy, Critics, MlpPolicy, MultiInputPolicy

ENGINES = ("auto", "compiled", "autograd")
# What the networks and their layers keep outside torch's registries.
ATTRIBUTES = ("optimizer", "q_networks", "observation_space", "alpha", "eps", "normalized_shape")

type Pair = tuple[Any, Any]  # A network and its target.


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
    objection = switches.objection()
    require(objection is None, str(objection))
    name = f"{type(policy).__module__}.{type(policy).__qualname__}"
    require(type(policy) in (MlpPolicy, CnnPolicy, MultiInputPolicy), f"the policy class is {name}")


def _lease(watch: Watch) -> Lease:
    """Torch's own operations release the GIL too, so the autograd engine also holds the memory that it uses."""
    plain = [tensor for tensor in watch.tensors if type(tensor) in (torch.Tensor, nn.Parameter)]
    return Lease([tensor for tensor in plain if tensor.layout == torch.strided])


class TrainingBinding:
    """The engine that trains some networks. ``name`` and ``reason`` say which and why."""

    def __init__(self, choice: str, policy: Any, pairs: Sequence[Pair]) -> None:
        """:param pairs: the actors, and last the critics"""
        self._pairs, self.optimizers = pairs, [network.optimizer for network, _ in pairs]
        self._engine: Engine | None = None
        self._choose(choice, policy)

    def _choose(self, choice: str, policy: Any) -> None:
        pairs = self._pairs
        self._key = (choice, policy, pairs, switches.objection())
        self._watch = self._start_watch()  # First, so that it notices edits that other threads make meanwhile.
        self._trainables: list[Trainable] = []
        try:
            _require_stock(policy, choice)
            self._trainables = [read_trainable(_read(net), _read(target), net.optimizer) for net, target in pairs]
            self.name, self.reason = "compiled", "the networks are float32 MLPs on the CPU, trained by Adam"
        except UnsupportedError as error:
            if choice == "compiled":
                raise ValueError(f"engine='compiled' cannot serve this model: {error}. Use engine='auto'.") from None
            self.name, self.reason = "autograd", str(error)

    def _start_watch(self) -> Watch:
        modules = [module for pair in self._pairs for module in pair]
        return Watch(modules, self.optimizers, ATTRIBUTES)

    def fits(self, choice: str, policy: Any, pairs: Sequence[Pair]) -> bool:
        return (choice, policy, pairs, switches.objection()) == self._key and self._watch.unchanged()

    @contextmanager
    def updating(self) -> Iterator[Engine]:
        """The engine, for a run of updates. The kernels are loaded when it is first asked for."""
        with switches.plain_torch(self._watch.tensors[0].device, gradients=True):
            if self._engine is None:
                self._engine = self._start_engine()
            self._engine.prepare()
            yield self._engine

    def _start_engine(self) -> Engine:
        self._lease = _lease(self._watch)
        if self._trainables:
            import_module("numba")  # Its own file of settings may turn the JIT off.
            self._choose(*self._key[:2])
        if not self._trainables:
            return AutogradEngine(self._pairs[:-1], self._pairs[-1])
        from sb3_td3x.engines.compiled.networks import CompiledEngine

        had_state = all(optimizer.state for optimizer in self.optimizers)
        engine = CompiledEngine(self._trainables[:-1], self._trainables[-1])
        if not had_state:
            self._watch = self._start_watch()
        return engine


class PredictionBinding:
    """Runs ``predict`` on the kernels wherever the actor allows it, even if training needs the autograd engine."""

    def __init__(self, choice: str, policy: Any) -> None:
        self._key = (choice, policy, policy.actor, len(vars(policy)), switches.objection())
        self._policy = policy
        self._watch = Watch([policy.actor], [], ATTRIBUTES)
        self._lease, self._predictor = _lease(self._watch), None
        try:
            _require_stock(policy, choice)
            require_untouched(policy)
            mlps = _read(policy.actor)
            import_module("numba")  # Its own file of settings may turn the JIT off.
            _require_stock(policy, choice)
        except UnsupportedError:
            return
        from sb3_td3x.engines.compiled.networks import CompiledPredictor

        self._predictor, self._shapes = CompiledPredictor(mlps), mlps.shapes

    def fits(self, choice: str, policy: Any) -> bool:
        key = (choice, policy, policy._modules.get("actor") or policy.actor, len(vars(policy)), switches.objection())
        return key == self._key and self._watch.unchanged()

    def plain_torch(self) -> AbstractContextManager[object]:
        """The context in which to call the policy, when ``predict`` leaves it to that."""
        return switches.plain_torch(self._policy.device, gradients=False)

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
