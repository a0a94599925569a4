"""How networks are evaluated and trained. An engine offers the verbs below and knows nothing of TD3.

Arrays are NumPy's on the compiled engine and torch's on the autograd engine. A gradient is the derivative of a loss
with respect to the output of the evaluation just before it, and has that output's shape.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol

Array = Any
Observations = Any  # An array, or a dict of them.


class ActorNetwork(Protocol):
    """An actor with its target and its optimiser. Actions have shape (batch, action dimensions)."""

    def evaluate(self, observations: Observations) -> Array: ...

    def evaluate_with_sums(self, observations: Observations) -> tuple[Array, Array]:
        """The actions, and the last linear layer's sums, from which tanh made them."""

    def evaluate_target(self, observations: Observations) -> Array: ...

    def descend(self, gradient: Array, sum_gradient: Array | None = None) -> None:
        """After evaluating: push the gradients back to the weights and take an optimiser step."""

    def move_target(self, tau: float) -> None: ...


class CriticNetworks(Protocol):
    """The critics with their targets and their optimiser. Values have shape (critics, batch)."""

    def evaluate(self, observations: Observations, actions: Array) -> Array: ...

    def evaluate_with_forecasts(self, observations: Observations, actions: Array) -> tuple[Array, Array]:
        """The values, and the networks' further outputs, of shape (critics, batch, forecasts)."""

    def evaluate_target(self, observations: Observations, actions: Array) -> Array: ...

    def descend(self, gradient: Array, forecast_gradient: Array | None = None) -> None:
        """After evaluating: push the gradients back to the weights and take an optimiser step."""

    def evaluate_one(self, index: int, observations: Observations, actions: Array) -> Array:
        """One critic's values, of shape (batch,)."""

    def action_gradient(self, gradient: Array) -> Array:
        """After ``evaluate_one``: push the gradient back to the actions alone."""

    def move_target(self, tau: float) -> None: ...


class Engine(Protocol):
    """Networks bound for training."""

    @property
    def xp(self) -> ModuleType:
        """The array namespace: NumPy or torch."""

    @property
    def actors(self) -> Sequence[ActorNetwork]: ...

    @property
    def critics(self) -> CriticNetworks: ...

    def asarray(self, values: Any) -> Array:
        """A NumPy array, a tensor or a dict of either, as this engine's kind of array."""

    def prepare(self) -> None:
        """Get ready for a run of updates."""
