"""Chooses the engine for a model's networks, and chooses again whenever they have been edited."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from stable_baselines3.common.preprocessing import get_action_dim
from torch import nn

from sb3_td3x.engines import Engine, Pair, UnsupportedError, switches
from sb3_td3x.engines.autograd import AutogradEngine
from sb3_td3x.engines.compiled.support import (
    ATTRIBUTES,
    Mlps,
    Trainable,
    read_mlps,
    read_trainable,
    require,
    require_untouched,
    why_not_floats,
)
from sb3_td3x.engines.ownership import Lease
from sb3_td3x.engines.watch import Watch
from sb3_td3x.networks import Actor, Critics
from sb3_td3x.observations.normalizer import vector_shapes
from sb3_td3x.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

if TYPE_CHECKING:
    from sb3_td3x.engines.compiled.engine import CompiledEngine

ENGINES = ("auto", "compiled", "autograd")


def _read_actor(actor: Any) -> Mlps:
    require(type(actor) is Actor, f"a network is a {type(actor).__module__}.{type(actor).__qualname__}")
    mlps = read_mlps(actor, [actor.mu], 0)
    last, n_actions = mlps.networks[0][-1], get_action_dim(actor.action_space)
    require(last.activation is nn.Tanh and last.epsilon is None, "the actor does not end in Linear and Tanh")
    require(last.n_out == n_actions, f"the actor has {last.n_out} outputs, not {n_actions}")
    return mlps


def _read_actor_to_train(actor: Any) -> Mlps:
    """In training, the last tanh is not the kernels' to apply: a loss may want the sums before it."""
    mlps = _read_actor(actor)
    *hidden, last = mlps.networks[0]
    return mlps._replace(networks=[[*hidden, last._replace(activation=None)]])


def _read_critics(critics: Any) -> Mlps:
    require(type(critics) is Critics, f"a network is a {type(critics).__module__}.{type(critics).__qualname__}")
    return read_mlps(critics, critics.q_networks, get_action_dim(critics.action_space))


def _require_allowed(choice: str) -> None:
    require(choice != "autograd", "engine='autograd' was asked for")
    objection = switches.objection()
    require(objection is None, str(objection))


def _lease(watch: Watch) -> Lease:
    """Torch's own operations release the GIL too, so even the autograd engine holds the memory that it uses."""
    plain = [tensor for tensor in watch.tensors if type(tensor) in (torch.Tensor, nn.Parameter)]
    return Lease([tensor for tensor in plain if tensor.layout == torch.strided])


class _Run:
    """The context of one run of updates. A generator would cost a twentieth of a small update."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __enter__(self) -> Engine:
        self.engine.prepare()
        self.switches = switches.plain_torch(self.engine.device, gradients=True)
        return self.engine

    def __exit__(self, *_: object) -> None:
        with self.switches:
            self.engine.finish()


class TrainingBinding:
    """The engine that trains some networks. ``name`` and ``reason`` say which and why."""

    def __init__(self, choice: str, policy: Any, pairs: Sequence[Pair]) -> None:
        """:param pairs: the actors, and last the critics"""
        self._pairs, self.optimizers = pairs, [network.optimizer for network, _ in pairs]
        self._engine: Engine | None = None
        self._compiled: CompiledEngine | None = None
        self._choose(choice, policy)

    def _choose(self, choice: str, policy: Any) -> None:
        self._key = (choice, policy, self._pairs, switches.objection())
        self._watch = self._start_watch()  # First, so that it notices edits that other threads make meanwhile.
        self._trainables: list[Trainable] = []
        try:
            _require_allowed(choice)
            readers = [_read_actor_to_train] * (len(self._pairs) - 1) + [_read_critics]
            self._trainables = [
                read_trainable(network, target, read(network), read(target))
                for read, (network, target) in zip(readers, self._pairs, strict=True)
            ]
            self.name, self.reason = "compiled", "the networks are float32 MLPs on the CPU, trained by Adam"
        except UnsupportedError as error:
            if choice == "compiled":
                raise ValueError(f"engine='compiled' cannot serve this model: {error}. Use engine='auto'.") from None
            self.name, self.reason = "autograd", str(error)
        if why_torch := next(filter(None, (one.mlps.why_torch for one in self._trainables)), None):
            self.reason += f", and torch extracts their features, since {why_torch}"
        self.runs_modules = self.name == "autograd" or why_torch is not None

    def _start_watch(self) -> Watch:
        modules = [module for pair in self._pairs for module in pair]
        return Watch(modules, self.optimizers, ATTRIBUTES)

    def fits(self, choice: str, policy: Any, pairs: Sequence[Pair]) -> bool:
        return (choice, policy, pairs, switches.objection()) == self._key and self._watch.unchanged()

    def obstacle(self) -> str | None:
        """Why a procedure could not be recorded, once that has been tried."""
        if self._trainables and (reason := why_not_floats(self._pairs[-1][0].observation_space)):
            return reason
        return None if self._compiled is None else self._compiled.obstacle()

    def updating(self) -> AbstractContextManager[Engine]:
        """The engine, for a run of updates. The kernels are loaded when it is first asked for."""
        if self._engine is None:
            with switches.plain_torch(torch.device("cpu"), gradients=True):
                self._engine = self._start_engine()
        return _Run(self._engine)

    def _start_engine(self) -> Engine:
        self._lease = _lease(self._watch)
        if self._trainables:
            import_module("numba")  # Its own file of settings may turn the JIT off.
            self._choose(*self._key[:2])
        if not self._trainables:
            return AutogradEngine(self._pairs)
        from sb3_td3x.engines.compiled.engine import CompiledEngine

        had_state = all(optimizer.state for optimizer in self.optimizers)
        self._compiled = CompiledEngine(self._pairs, self._trainables)
        if not had_state:
            self._watch = self._start_watch()
        return self._compiled


class PredictionBinding:
    """Runs ``predict`` on the kernels wherever the actor allows it, even if training needs the autograd engine."""

    def __init__(self, choice: str, policy: Any) -> None:
        self._key = (choice, policy, policy.actor, len(vars(policy)), switches.objection())
        self._policy = policy
        self._watch = Watch([policy.actor], [], ATTRIBUTES)
        self._lease, self._predictor = _lease(self._watch), None
        try:
            _require_allowed(choice)
            require(type(policy) in (MlpPolicy, CnnPolicy, MultiInputPolicy), "the policy may predict in its own way")
            require_untouched(policy)
            mlps = _read_actor(policy.actor)
            space = policy.actor.observation_space
            shapes = mlps.shapes or vector_shapes(space)
            require(not (reason := why_not_floats(space)), str(reason))
            import_module("numba")  # Its own file of settings may turn the JIT off.
            _require_allowed(choice)
        except UnsupportedError:
            return
        from sb3_td3x.engines.compiled.predictor import ExtractingPredictor, Predictor

        self._predictor, self._shapes = (
            Predictor(mlps) if mlps.shapes else ExtractingPredictor(mlps, policy, shapes),
            shapes,
        )
        self._action_shape = policy.action_space.shape

    def fits(self, choice: str, policy: Any) -> bool:
        key = (choice, policy, policy._modules.get("actor") or policy.actor, len(vars(policy)), switches.objection())
        return key == self._key and self._watch.unchanged()

    @property
    def can_predict(self) -> bool:
        return self._predictor is not None

    def plain_torch(self) -> AbstractContextManager[object]:
        """The context in which to call the policy, when ``predict`` leaves it to that."""
        return switches.plain_torch(self._policy.device, gradients=False)

    def predict(self, observation: Any) -> np.ndarray | None:
        """The action in [-1, 1], or None to leave it to the policy, which also words the errors."""
        if self._predictor is None or isinstance(observation, tuple):
            return None
        given = observation if isinstance(observation, dict) else {None: observation}
        if not given.keys() >= self._shapes.keys():  # An actor ignores the keys that only the critics read.
            return None
        arrays, batch = [], None  # ``batch`` is () for one observation, and (rows,) for several.
        for key, shape in self._shapes.items():
            arrays.append(array := np.asarray(given[key]))
            if batch is None:
                batch = array.shape[:1] if array.shape != shape else ()
            if array.shape != batch + shape or array.dtype.kind not in "biuf":
                return None
        return self._predictor(arrays, batch[0] if batch else 1).reshape((batch or ()) + self._action_shape)
