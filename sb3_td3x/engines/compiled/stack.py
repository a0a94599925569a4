"""Calls of some MLPs as autograd functions over the kernels, each with its own activations, and Adam's step."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, override
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.autograd.graph import increment_version
from torch.nn import functional

from sb3_td3x.engines.compiled import extraction
from sb3_td3x.engines.compiled.program import Instruction, Program
from sb3_td3x.engines.compiled.recorder import Recorder
from sb3_td3x.engines.compiled.support import Layer, Trainable, require
from sb3_td3x.engines.compiled.tables import Passage, TrainingTables
from sb3_td3x.engines.compiled.workspace import Loan, Workspace
from sb3_td3x.engines.ownership import no_sharing
from sb3_td3x.engines.switches import is_transformed

MOST_PROGRAMS = 64  # Workspaces are reused, so the same few programs come up in every update.


class Stack:
    """Equally shaped MLPs that read the same inputs, with their targets and their optimiser."""

    def __init__(self, trainable: Trainable) -> None:
        self.tables = TrainingTables(trainable)
        self.recorder: Recorder | None = None
        self.beside_torch = trainable.mlps.shapes is None  # Whether torch runs an extractor.
        self._program = lru_cache(MOST_PROGRAMS)(Program)
        # During ``descend``: the backward passes that have reached each MLP. The calls keep their memory on loan.
        self.arrivals: dict[int, list[tuple[Passage, Call]]] | None = None
        # Calls whose gradients have a graph that may lead back to them: a cycle that the garbage collector cannot see.
        self.tangled: WeakSet[Call] = WeakSet()
        # Threads share one MLP by rows, but several by MLPs. With a pool for each, memory stays in one core's cache.
        self._pools: dict[tuple[int, int | None], list[Workspace]] = {}

    def borrow(self, count: int, rows: int, wanted: int | None = None) -> Loan:
        pool = self._pools.setdefault((count, wanted), [])
        loan = Loan(pool, rows, lambda: Workspace(self.tables.layers, count, rows, wanted))
        if self.recorder is not None:
            self.recorder.adopt([*loan.space.input_tensors, *loan.space.output_tensors], loan.space)
        return loan

    def run(self, instructions: list[Instruction]) -> None:
        if self.recorder is not None:
            instructions = self.recorder.note(instructions)
        if instructions:
            program = self._program(tuple(instructions))
            with no_sharing:
                self.tables.follow()
                program.run(beside_torch=True)  # Even a tanh of 1,500 values wakes torch's threads.

    def descend(self, loss: Tensor) -> None:
        tables, recorder = self.tables, self.recorder
        indices = [index for index, parameter in enumerate(tables.parameters) if parameter.requires_grad]
        if not (indices and loss.requires_grad):
            return
        arrivals: dict[int, list[tuple[Passage, Call]]] = {}
        self.arrivals = arrivals
        reached: list[extraction.Extraction] = []
        if recorder is not None:
            recorder.reached = reached
        try:
            found = torch.autograd.grad(loss, [tables.parameters[index] for index in indices], allow_unused=True)
        finally:
            self.arrivals = None
            if recorder is not None:
                recorder.reached = None
            while self.tangled:
                self.tangled.pop().output_gradients = {}
        self._step(arrivals, direct := _present(indices, found))
        if recorder is not None and reached:
            others = [index for index in indices if index >= tables.n_own]
            require(direct.keys().isdisjoint(others), "a loss reads an extractor's parameters")
            recorder.call(partial(self._step_extractor, reached, others), [one.gradient for one in reached])

    def _step_extractor(self, reached: Sequence[extraction.Extraction], indices: Sequence[int]) -> None:
        found = extraction.gradients(reached, [self.tables.parameters[index] for index in indices])
        self._step({}, _present(indices, found))

    def _step(self, arrivals: dict[int, list[tuple[Passage, Call]]], direct: dict[int, Tensor]) -> None:
        """:param direct: gradients from torch's operations: an extractor's, or those of a loss that reads weights"""
        tables = self.tables
        passed = [index for member in arrivals for index in tables.indices(member)]
        adds = not direct.keys().isdisjoint(passed)
        loose = [index for index in direct if index not in passed]
        for index in loose:
            if index not in tables.gradients:
                tables.enrol(range(index, index + 1))
        if self.recorder is not None:
            self.recorder.adopt(list(tables.gradients.values()), tables)
            self.recorder.written += tables.written
        else:
            tables.prepare()
        for index in loose + (passed if adds else []):
            tables.gradients[index].copy_(direct.get(index, 0.0))  # type: ignore[arg-type]

        instructions = [tables.count_steps(tables.indices(member)) for member in arrivals]
        for index in loose:
            instructions += [tables.count_steps(range(index, index + 1)), tables.adam(index)]
        for turn in range(max(map(len, arrivals.values()), default=0)):
            instructions += [
                tables.step(member, passes[turn][0], adds or turn > 0, turn == len(passes) - 1, turn + 1)
                for member, passes in sorted(arrivals.items())
                if turn < len(passes)
            ]
        self.run(instructions)
        if self.recorder is None:
            increment_version(tables.written)


def _present(indices: Sequence[int], gradients: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {index: gradient for index, gradient in zip(indices, gradients, strict=True) if gradient is not None}


class Call:
    """One evaluation of some of a stack's MLPs, or of their targets.

    :param blocks: matrices that make up the inputs, side by side
    :param normalizes: whether the features among them have yet to be normalised
    """

    def __init__(self, stack: Stack, members: range, of_target: bool, blocks: list[Tensor], normalizes: bool) -> None:
        self.stack, self.members, self.of_target, self.rows = stack, members, of_target, blocks[0].shape[0]
        self.loan = stack.borrow(len(members), self.rows)
        self.slopes: Loan | None = None
        self.output_gradients: dict[int, Tensor] = {}  # By the MLP's place among ``members``.
        space, column = self.loan.space, 0
        self.inputs = space.input_tensors[0][: self.rows]
        for block in blocks:
            self.inputs.narrow(1, column, block.shape[1]).copy_(block.detach() if block.requires_grad else block)
            column += block.shape[1]
        instructions = stack.tables.normalize(space, self.rows) if normalizes else []
        stack.run(instructions + stack.tables.forward(members, space, self.rows, of_target))

    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(outputs[: self.rows].clone() for outputs in self.loan.space.output_tensors)

    def track(self, parameters: Sequence[Tensor], tail: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs, as functions of the MLPs' ``parameters`` and of the last blocks of the inputs."""
        self.parameters, self.tail = parameters, tail
        return _Outputs.apply(self, _Weights.apply(self, *parameters) if parameters[0].requires_grad else None, *tail)

    def passage(self, place: int) -> Passage:
        assert self.slopes is not None
        return Passage(self.loan.space, self.slopes.space, place, self.rows)

    def carry_back(self, wanted: int) -> Tensor | None:
        """Run the backward pass, and give the gradient of the last ``wanted`` inputs."""
        self.slopes = self.stack.borrow(len(self.members), self.rows, wanted)
        space, tables = self.slopes.space, self.stack.tables
        for place, gradient in self.output_gradients.items():
            space.output_tensors[place][: self.rows].copy_(gradient)
        places = list(self.output_gradients)
        self.stack.run([tables.backward(self.members[at], self.passage(at), wanted, self.of_target) for at in places])
        if not wanted:
            return None
        first, *others = (space.input_tensors[place][: self.rows] for place in places)
        return sum(others, first.clone())

    def _differentiate_in_torch(self, tail: Sequence[Tensor], weights: Sequence[Tensor], of: Sequence[Tensor]) -> Any:
        again = torch.is_grad_enabled()  # As it is with create_graph.
        with torch.enable_grad():
            head = self.inputs[:, : self.inputs.shape[1] - sum(block.shape[1] for block in tail)]
            inputs, count = torch.cat([head, *tail], dim=1), len(weights) // len(self.members)
            chosen = (weights[place * count : (place + 1) * count] for place in self.output_gradients)
            outputs = [apply_in_torch(self.stack.tables.layers, one, inputs) for one in chosen]
        return torch.autograd.grad(
            outputs, of, [*self.output_gradients.values()], create_graph=again, allow_unused=True
        )

    def input_gradients_in_torch(self) -> list[Tensor | None]:
        """By torch's own operations, which can be differentiated again."""
        tail = _aliases(self.tail)
        variables = [block for block in tail if block.requires_grad]
        found = iter(self._differentiate_in_torch(tail, self.parameters, variables) if variables else ())
        return [next(found) if block.requires_grad else None for block in tail]

    def weight_gradients_in_torch(self) -> Sequence[Tensor | None]:
        weights = _aliases(self.parameters)
        return self._differentiate_in_torch(self.tail, weights, weights)


def _aliases(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A gradient with respect to an alias counts one use of the tensor alone. Autograd adds those of the others."""
    with torch.enable_grad():
        return [tensor.view_as(tensor) for tensor in tensors]


def apply_in_torch(layers: Sequence[Layer], parameters: Sequence[Tensor], values: Tensor) -> Tensor:
    """What a forward pass computes, given each layer's weight and bias in turn."""
    for layer, weight, bias in zip(layers, parameters[::2], parameters[1::2], strict=True):
        values = functional.linear(values, weight, bias)
        if layer.epsilon is not None:
            values = functional.layer_norm(values, (layer.n_out,), eps=layer.epsilon)
        if layer.activation is not None:
            values = layer.activation()(values)
    return values


class _Weights(Function):
    """Stands between the parameters and a call, so autograd comes here only if it wants the parameters' gradients."""

    @staticmethod
    @override
    def forward(ctx: Any, call: Call, *parameters: Tensor) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parameters)
        return torch.empty(0)

    @staticmethod
    @override
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        call, parameters = ctx.call, ctx.saved_tensors  # Reading them checks that they have not changed since.
        if call.output_gradients and (call.stack.arrivals is None or call.slopes is None):  # The user's own code asks.
            return None, *call.weight_gradients_in_torch()
        for place in call.output_gradients:
            call.stack.arrivals.setdefault(call.members[place], []).append((call.passage(place), call))
        return (None,) * (1 + len(parameters))


class _Outputs(Function):
    @staticmethod
    @override
    def forward(ctx: Any, call: Call, _weights: Tensor | None, *tail: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return call.outputs()

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tail = ctx.call, ctx.call.tail
        call.output_gradients = {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}
        if not call.output_gradients:
            return (None,) * (2 + len(tail))
        if torch.is_grad_enabled() or is_transformed(*call.output_gradients.values()):
            call.slopes = None
            call.stack.tangled.add(call)
            return None, None, *call.input_gradients_in_torch()
        widths = [block.shape[1] for block in tail]
        gradient = call.carry_back(sum(widths))
        return None, None, *(() if gradient is None else gradient.split(widths, dim=1))
