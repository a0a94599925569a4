"""The compiled engine's verbs: at once when a procedure is called, and onto the tape while it is being recorded."""

from collections.abc import Sequence
from functools import partial
from operator import is_not
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from sb3_td3x.engines import Distribution, Pair, Procedure, UnsupportedError, Values, autograd
from sb3_td3x.engines.compiled import workspace
from sb3_td3x.engines.compiled.networks import CompiledActor, CompiledCritics
from sb3_td3x.engines.compiled.program import Program
from sb3_td3x.engines.compiled.recorder import Recorder, Recording
from sb3_td3x.engines.compiled.stack import Stack
from sb3_td3x.engines.compiled.support import Trainable
from sb3_td3x.engines.ownership import no_sharing


class CompiledEngine:
    """Trains in the memory of the modules and optimisers. It is valid only while their structure stays the same.

    :param pairs: the actors, and last the critics
    :param trainables: what ``support`` read of each
    """

    device = torch.device("cpu")

    def __init__(self, pairs: Sequence[Pair], trainables: Sequence[Trainable]) -> None:
        self._stacks = [Stack(trainable) for trainable in trainables]
        kinds = [CompiledActor] * (len(pairs) - 1) + [CompiledCritics]
        self.pairs = [
            (kind(module, stack, False), kind(target, stack, True))
            for kind, (module, target), stack in zip(kinds, pairs, self._stacks, strict=True)
        ]
        self._beside_torch = any(stack.beside_torch for stack in self._stacks)
        self._with_buffers = [
            pair for pair in pairs if any(map(is_not, *(one.buffers() for one in pair), strict=False))
        ]
        self._taus = [torch.from_numpy(workspace.zeros(())) for _ in pairs]
        self._moves, moved = [], set()
        for stack, tau in zip(self._stacks, self._taus, strict=True):
            tables = stack.tables
            moves = tables.move_layers(tau.data_ptr())
            for index in range(tables.n_own, len(tables.targets)):
                if tables.targets[index] not in moved:  # A shared extractor moves once.
                    moves.append(tables.move_tensor(index, tau.data_ptr()))
            moved.update(tables.targets)
            self._moves.append([move._replace(reads=(tau.data_ptr(),)) for move in moves])
        self._targets = list(moved)
        self._recorder: Recorder | None = None
        self._recordings: WeakKeyDictionary[Procedure, Recording | str] = WeakKeyDictionary()
        self._replayed: dict[int, Recording] = {}  # In this run of updates, by identity.

    def prepare(self) -> None:
        for stack in self._stacks:
            stack.tables.prepare()

    def descend(self, index: int, loss: Tensor) -> None:
        self._stacks[index].descend(loss)

    def move_targets(self, taus: Sequence[Tensor]) -> None:
        if self._recorder is not None:
            self._recorder.adopt(self._taus, self._taus)
        for place, tau in zip(self._taus, taus, strict=True):
            place.copy_(tau)
        for stack, moves in zip(self._stacks, self._moves, strict=True):
            stack.run(moves)
        if self._recorder is None:
            increment_version(self._targets)
            autograd.copy_buffers(self._with_buffers)
        else:
            self._recorder.written += self._targets
            if self._with_buffers:
                self._recorder.call(partial(autograd.copy_buffers, self._with_buffers))

    def draw(self, rng: np.random.Generator, distribution: Distribution, shape: Sequence[int]) -> Tensor:
        return (self._recorder or autograd).draw(rng, distribution, shape)

    def obstacle(self) -> str | None:
        """Why some procedure that is still in use could not be recorded."""
        return next((found for found in self._recordings.values() if isinstance(found, str)), None)

    def _set_recorder(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        for stack in self._stacks:
            stack.recorder = recorder

    def _record(self, procedure: Procedure, inputs: Sequence[Values]) -> Recording | str:
        try:
            self._set_recorder(recorder := Recorder())
            return recorder.record(procedure, inputs)
        except UnsupportedError as error:
            return str(error)
        except Exception as error:  # If the fault is the procedure's own, calling it will raise it again.
            return f"recording it raised {error!r}"
        finally:
            self._set_recorder(None)

    def replay(self, procedure: Procedure, inputs: Sequence[Values]) -> dict[str, Any] | None:
        recording = self._recordings.get(procedure)
        while not isinstance(recording, str):
            if recording is not None and not recording.outside.has_moved():
                return self._replay(recording, inputs)
            recording = self._recordings[procedure] = self._record(procedure, inputs)
        return None

    def _replay(self, recording: Recording, inputs: Sequence[Values]) -> dict[str, Any]:
        for place, values in zip(recording.inputs, inputs, strict=True):
            place[...] = values
        for rng, distribution, place in recording.draws:
            getattr(rng, distribution)(None, np.float32, place)
        self._replayed[id(recording)] = recording
        for stage in recording.stages:
            if not isinstance(stage, Program):
                stage()
                continue
            with no_sharing:
                for stack in self._stacks:
                    stack.tables.follow()
                stage.run(self._beside_torch)
        return {name: array if array.ndim else array.item() for name, array in recording.outputs.items()}

    def finish(self) -> None:
        while self._replayed:
            increment_version(self._replayed.popitem()[1].written)
