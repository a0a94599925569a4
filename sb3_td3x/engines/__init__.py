"""How networks are evaluated and trained. An engine offers the verbs below and knows nothing of TD3.

A *procedure* is plain torch code that calls an engine's networks and its verbs. It can run in three ways: on autograd,
on the kernels call by call, or on the kernels as the replay of a recording.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

type Network = Any  # A torch module, or something that is called as it is.
type Pair = tuple[Network, Network]  # A network and its target.
type Values = np.ndarray | Tensor | float
type Procedure = Callable[[Sequence[Tensor]], dict[str, Tensor]]
type Distribution = Literal["standard_normal", "random"]  # Methods of NumPy's Generator.


class UnsupportedError(Exception):
    """The kernels cannot serve this. The message is the reason."""


class Engine(Protocol):
    """Networks bound for training."""

    @property
    def pairs(self) -> Sequence[Pair]:
        """What a procedure calls in place of the modules, in the order in which they were given."""

    @property
    def device(self) -> torch.device: ...

    def prepare(self) -> None:
        """Get ready for a run of updates."""

    def descend(self, index: int, loss: Tensor) -> None:
        """Take one step of a network's optimiser, down the gradient of ``loss``."""

    def move_targets(self, taus: Sequence[Tensor]) -> None:
        """``target = tau * network + (1 - tau) * target``, with a tau for each pair.

        An extractor that several pairs share moves once, with the first of them.
        """

    def draw(self, rng: np.random.Generator, distribution: Distribution, shape: Sequence[int]) -> Tensor:
        """Random float32 values. A replay draws the same ones, in the same order."""

    def replay(self, procedure: Procedure, inputs: Sequence[Values]) -> dict[str, Any] | None:
        """Do what ``procedure`` would, by replaying a recording of it. None if it has to be called instead.

        Its inputs are read as float32, and must have the same shapes each time. The results are floats, or arrays that
        last until the next replay.
        """

    def finish(self) -> None:
        """End a run of updates."""
