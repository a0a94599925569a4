"""Describes the memory of torch's modules and optimisers to the kernels, and words the instructions that use it."""

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sb3_td3x.engines.compiled.kernels.records import (
    ADAM_SETTINGS,
    ELU,
    LAYER,
    LINEAR,
    PARAMETER,
    RELU,
    TANH,
    Op,
)
from sb3_td3x.engines.compiled.kernels.vectors import LANES
from sb3_td3x.engines.compiled.program import VALUE_WORK, Instruction
from sb3_td3x.engines.compiled.support import Mlps, Trainable
from sb3_td3x.engines.compiled.workspace import Workspace, padded, zeros
from sb3_td3x.engines.ownership import Lease
from sb3_td3x.observations.normalizer import LIMIT

ACTIVATIONS: dict[type[nn.Module] | None, int] = {None: LINEAR, nn.ReLU: RELU, nn.Tanh: TANH, nn.ELU: ELU}
WIDE_OBSERVATION = 64  # From here, looking for zeros in observations, such as absent contacts, costs next to nothing.
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
_gradient = attrgetter("grad")


class Passage(NamedTuple):
    """One network's forward and backward pass over some rows."""

    activations: Workspace
    gradients: Workspace
    place: int  # Which of the workspaces' networks it is.
    rows: int


class Tables:
    """Some MLPs, as far as evaluating them goes.

    :param n_others: the number of further PARAMETER records to make room for, after those of the MLPs
    """

    def __init__(self, mlps: Mlps, n_others: int = 0) -> None:
        self.mlps, self.layers = mlps, mlps.networks[0]
        sizes = [(layer.n_out, layer.n_in) for network in mlps.networks for layer in network]
        self.shapes: list[tuple[int, ...]] = [shape for size in sizes for shape in (size, size[:1])]
        self.records = np.zeros(len(self.shapes) + n_others, PARAMETER)
        self.record_addresses = [self.records.ctypes.data + i * PARAMETER.itemsize for i in range(len(self.records))]
        self._leases: list[tuple[Lease, np.ndarray]] = []
        self._held: list[Tensor] = []  # Those of all the leases, and their addresses, for one quick look.
        self._addresses: list[int] = []
        self.point(self.records["value"][: len(self.shapes)], mlps.parameters(), self.shapes)
        self._statistics = np.zeros(2, np.int64)
        if mlps.normalizer is not None:
            self.point(self._statistics, [mlps.normalizer.mean, mlps.normalizer.scale], [(mlps.n_features,)] * 2)

        self._table = table = np.zeros((len(mlps.networks), len(self.layers)), LAYER)
        for entries, layer in zip(table.T, self.layers, strict=True):
            entries["n_in"], entries["n_out"] = layer.n_in, layer.n_out
            entries["activation"], entries["epsilon"] = ACTIVATIONS[layer.activation], layer.epsilon or 0
            entries["sparse_gradient"] = layer.activation is nn.ReLU and layer.epsilon is None
        table["sparse_inputs"][:, 0] = mlps.n_features >= WIDE_OBSERVATION
        table["sparse_inputs"][:, 1:] = table["activation"][:, :-1] == RELU
        pairs = np.reshape(self.record_addresses[: len(self.shapes)], (*table.shape, 2))
        table["weight"], table["bias"] = pairs[..., 0], pairs[..., 1]
        self._heads = [(entries.ctypes.data, len(entries)) for entries in table]
        self._products = sum(layer.n_in * layer.n_out for layer in self.layers)

    def point(self, places: np.ndarray, tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> None:
        """Hold some tensors, and keep their addresses in ``places``."""
        lease = Lease(tensors)
        lease.require_floats(shapes)
        places[:] = lease.addresses
        self._leases.append((lease, places))
        self._held, self._addresses = self._held + lease.tensors, self._addresses + lease.addresses

    def follow(self) -> None:
        """Inside ``no_sharing``: enter the new addresses of tensors that have moved."""
        if [*map(Tensor.data_ptr, self._held)] != self._addresses:
            for lease, places in self._leases:
                lease.follow()
                places[:] = lease.addresses
            self._addresses = [address for lease, _ in self._leases for address in lease.addresses]

    def forward(self, members: Sequence[int], space: Workspace, rows: int, of_target: bool) -> list[Instruction]:
        """Evaluate some of the networks, each in its own part of the workspace."""
        work, reads, group = rows * self._products, (space.input_addresses[0],), space.tables[0]
        return [
            Instruction(Op.FORWARD, (*self._heads[member], rows, table, of_target), work, reads, (out,), True, group)
            for member, table, out in zip(members, space.tables, space.output_addresses, strict=True)
        ]

    def normalize(self, space: Workspace, rows: int) -> list[Instruction]:
        """Normalise the features in place, if there is a normaliser."""
        if self.mlps.normalizer is None:
            return []
        inputs, columns = space.input_addresses[0], self.mlps.n_features
        arguments = (inputs, rows, columns, space.inputs[0].strides[0], self._statistics.ctypes.data, int(LIMIT))
        return [Instruction(Op.NORMALIZE, arguments, rows * columns * VALUE_WORK, (inputs,), (inputs,))]


class TrainingTables(Tables):
    """Some MLPs with their targets, gradients and Adam's state, and the same for their extractor's parameters."""

    def __init__(self, trainable: Trainable) -> None:
        super().__init__(trainable.mlps, len(trainable.others))
        self.trainable, self.optimizer = trainable, trainable.optimizer
        own, others = trainable.mlps.parameters(), [source for source, _ in trainable.others]
        self.parameters, self.n_own = own + others, len(own)
        self.targets = trainable.targets.parameters() + [target for _, target in trainable.others]
        self.shapes += [tuple(parameter.shape) for parameter in others]
        self.point(self.records["value"][len(own) :], others, self.shapes[len(own) :])
        self.point(self.records["target"], self.targets, self.shapes)
        self._settings = np.zeros(1, ADAM_SETTINGS)
        self.records["settings"] = self._settings.ctypes.data
        self.records["size"] = [np.prod(shape) for shape in self.shapes]
        self.written = list(self.parameters)  # What a step changes.
        self._gradients: list[np.ndarray] = []
        self._enrolled: list[Tensor] = []
        self._shown: list[Tensor] = []
        self.gradients: dict[int, Tensor] = {}  # By the parameter's index.
        self.enrol(range(len(own)))
        self._detours = []
        for entries in self._table:
            for entry, layer in zip(entries, self.layers, strict=True):
                if layer.n_in % LANES:
                    self._detours.append(padded(layer.n_out, layer.n_in))
                    entry["detour"] = self._detours[-1].ctypes.data

    def enrol(self, indices: range) -> None:
        """Give some parameters a gradient, and the state that torch's Adam would make at their first step."""
        parameters, shapes = [self.parameters[i] for i in indices], [self.shapes[i] for i in indices]
        for index, parameter, shape in zip(indices, parameters, shapes, strict=True):
            if not self.optimizer.state.get(parameter):
                arrays = np.zeros((), np.float32), zeros(shape), zeros(shape)
                self.optimizer.state[parameter] = dict(zip(ADAM_STATE, map(torch.from_numpy, arrays), strict=True))
            self._gradients.append(gradient := zeros(shape))
            self.gradients[index], self.records["gradient"][index] = torch.from_numpy(gradient), gradient.ctypes.data
        for name in ADAM_STATE:
            tensors = [self.optimizer.state[parameter][name] for parameter in parameters]
            places = self.records[name][indices.start : indices.stop]
            self.point(places, tensors, [()] * len(shapes) if name == "step" else shapes)
            self.written += tensors
        self._enrolled += parameters
        self._shown = []

    def prepare(self) -> None:
        """Read Adam's settings, and let ``parameter.grad`` be the gradient of the last step, as it is after torch's."""
        group = self.optimizer.param_groups[0]
        decays = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
        self._settings[0] = (group["lr"], *group["betas"], group["eps"], *decays)
        if not (self._shown and all(map(is_, map(_gradient, self._enrolled), self._shown, strict=False))):
            self._shown = [*map(torch.from_numpy, self._gradients)]
            for parameter, gradient in zip(self._enrolled, self._shown, strict=True):
                parameter.grad = gradient

    def indices(self, member: int) -> range:
        """Those of one network's parameters."""
        return range(2 * len(self.layers) * member, 2 * len(self.layers) * (member + 1))

    def backward(self, member: int, passage: Passage, wanted: int, of_target: bool) -> Instruction:
        """Carry a gradient from one network's outputs to all its layers, and to its last ``wanted`` inputs."""
        values, slopes, place, rows = passage
        arguments = (*self._heads[member], rows, values.tables[place], slopes.tables[place], wanted, of_target)
        reads = (values.output_addresses[place], slopes.output_addresses[place])
        writes = (slopes.output_addresses[place], slopes.input_addresses[place])
        return Instruction(Op.BACKWARD, arguments, rows * self._products, reads, writes, False, slopes.tables[0])

    def step(self, member: int, passage: Passage, adds: bool, is_last: bool, group: int) -> Instruction:
        """Turn a backward pass into the parameters' gradients. The last pass also takes Adam's step."""
        values, slopes, place, rows = passage
        arguments = (*self._heads[member], rows, values.tables[place], slopes.tables[place], adds, is_last)
        sums = [self.gradients[index].data_ptr() for index in self.indices(member) if adds]
        reads = (values.input_addresses[0], values.output_addresses[place], slopes.output_addresses[place], *sums)
        return Instruction(Op.STEP, arguments, (rows + VALUE_WORK) * self._products, reads, group=group)

    def count_steps(self, indices: range) -> Instruction:
        return Instruction(Op.COUNT_STEPS, (self.record_addresses[indices.start], len(indices)))

    def adam(self, index: int) -> Instruction:
        """Adam's step for one parameter, whose gradient is complete."""
        gradient = self.gradients[index]
        return Instruction(
            Op.ADAM, (self.record_addresses[index],), gradient.numel() * VALUE_WORK, (gradient.data_ptr(),)
        )

    def move_layers(self, tau: int) -> list[Instruction]:
        """Polyak averaging of the MLPs, given the address of tau."""
        work, group = self._products * VALUE_WORK, self._heads[0][0]
        return [Instruction(Op.MOVE_LAYERS, (*head, tau), work, group=group) for head in self._heads]

    def move_tensor(self, index: int, tau: int) -> Instruction:
        return Instruction(
            Op.MOVE_TENSOR, (self.record_addresses[index], tau), self.targets[index].numel() * VALUE_WORK
        )
