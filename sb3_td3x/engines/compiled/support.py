"""Reads torch modules as plain MLPs, or says why the kernels could not do exactly what torch would."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from sb3_td3x.engines.watch import GLOBAL_HOOKS, MODULE_HOOKS, OPTIMIZER_HOOKS, TENSOR_HOOKS
from sb3_td3x.observations.normalizer import NormalizedExtractor, Normalizer, is_vector

Shapes = dict[str | None, tuple[int, ...]]  # An observation's parts in feature order. A lone array has the key None.


class UnsupportedError(Exception):
    """The compiled engine cannot serve this. The message is the reason."""


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    activation: type[nn.Module] | None
    epsilon: float | None = None  # That of the LayerNorm before the activation, if there is one.


class Mlps(NamedTuple):
    """Equally shaped MLPs that read the same input: a flattened observation, then perhaps an action."""

    shapes: Shapes
    networks: list[list[Layer]]
    normalizer: Normalizer | None = None  # Of the flattened observation.

    def parameters(self) -> list[Tensor]:
        return [tensor for network in self.networks for layer in network for tensor in (layer.weight, layer.bias)]

    def outlines(self) -> list[list[Any]]:
        return [[(weight.shape, *rest) for weight, _, *rest in network] for network in self.networks]


class Trainable(NamedTuple):
    mlps: Mlps
    targets: Mlps
    optimizer: torch.optim.Optimizer


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def require_untouched(item: Any, hooks: Iterable[str] = MODULE_HOOKS) -> None:
    """Require that ``item`` runs its class's code and nothing else."""
    name = type(item).__name__
    require(not any(GLOBAL_HOOKS), "a global torch hook is registered")
    require(not any(getattr(item, hook) for hook in hooks), f"a hook is registered on a {name}")
    replaced = [key for key in vars(item) if callable(getattr(type(item), key, None))]
    require(not replaced, f"{name}.{', '.join(replaced)} has been replaced")


def _require_plain_memory(tensor: Tensor, shape: Sequence[int]) -> None:
    require(type(tensor) in (Tensor, nn.Parameter), f"a tensor is a {type(tensor).__name__}")
    require(tensor.device.type == "cpu", f"the networks are on {tensor.device}, not the CPU")
    require(tensor.dtype == torch.float32, f"a tensor is {tensor.dtype}, not float32")
    require(tensor.layout == torch.strided and tensor.is_contiguous(), "a tensor is not contiguous")
    require(tensor.shape == tuple(shape) and tensor.numel(), f"a tensor's shape {tuple(tensor.shape)} does not fit")


def _read_shapes(extractor: Any, space: Any) -> Shapes:
    require(type(extractor) in (FlattenExtractor, CombinedExtractor), f"the extractor is a {type(extractor).__name__}")
    parts: dict[str | None, tuple[Any, nn.Module]]
    if isinstance(extractor, CombinedExtractor):
        parts = {key: (space[key], part) for key, part in extractor.extractors.items()}
    else:
        parts = {None: (space, extractor.flatten)}
    for subspace, part in parts.values():
        require(type(part) is nn.Flatten, f"the extractor contains a {type(part).__name__}")
        require(is_vector(subspace), f"an observation is discrete or an image: {subspace}")
    return {key: subspace.shape for key, (subspace, _) in parts.items()}


def _count_features(shapes: Shapes) -> int:
    return sum(torch.Size(shape).numel() for shape in shapes.values())


def _read_features(extractor: Any, space: Any) -> tuple[Shapes, Normalizer | None]:
    if type(extractor) is not NormalizedExtractor:
        return _read_shapes(extractor, space), None
    shapes, normalizer = _read_shapes(extractor.extractor, space), extractor.normalizer
    require(type(normalizer) is Normalizer, f"the normaliser is a {type(normalizer).__name__}")
    require([*normalizer.shapes.items()] == [*shapes.items()], "the normaliser does not fit the observations")
    for statistic in (normalizer.mean, normalizer.scale):
        _require_plain_memory(statistic, (_count_features(shapes),))
    return shapes, normalizer


def _read_layers(network: Any, n_in: int, n_out: int) -> list[Layer]:
    require(type(network) is nn.Sequential, f"a network is a {type(network).__name__}, not a Sequential")
    layers: list[Layer] = []
    for module in network:
        require_untouched(module)
        if type(module) is nn.Linear:
            require(module.bias is not None, "a Linear layer has no bias")
            _require_plain_memory(module.weight, (len(module.weight), n_in))
            n_in = len(module.weight)
            _require_plain_memory(module.bias, (n_in,))
            layers.append(Layer(module.weight, module.bias, None))
        elif type(module) is nn.LayerNorm:
            require(layers and layers[-1][2:] == (None, None), "a LayerNorm does not follow a Linear layer")
            require(not [*module.parameters()], "a LayerNorm has parameters")
            require(module.normalized_shape == (n_in,), "a LayerNorm does not span its layer")
            layers[-1] = layers[-1]._replace(epsilon=module.eps)
        else:
            require(type(module) in (nn.ReLU, nn.Tanh, nn.ELU), f"a network contains a {type(module).__name__}")
            require(getattr(module, "alpha", 1) == 1, "an ELU's alpha is not 1")
            require(layers and layers[-1].activation is None, "an activation does not follow a Linear layer")
            layers[-1] = layers[-1]._replace(activation=type(module))
    require(layers and n_in == n_out, f"a network has {n_in} outputs, not {n_out}")
    return layers


def read_mlps(model: Any, networks: Sequence[nn.Module], n_actions: int, n_out: int) -> Mlps:
    """Read the ``networks`` that ``model`` applies to its features and to ``n_actions`` further inputs."""
    for module in (*model.modules(), *networks):
        require_untouched(module)
    shapes, normalizer = _read_features(model.features_extractor, model.observation_space)
    n_in = _count_features(shapes) + n_actions
    mlps = Mlps(shapes, [_read_layers(network, n_in, n_out) for network in networks], normalizer)
    # Targets are paired with their networks in the order of parameters().
    require(list(map(id, mlps.parameters())) == list(map(id, model.parameters())), "parameters are shared or reordered")
    return mlps


def read_trainable(mlps: Mlps, targets: Mlps, optimizer: torch.optim.Optimizer) -> Trainable:
    """Require that the MLPs match each other and their targets, and that plain Adam trains all their parameters."""
    first, *others = mlps.outlines()
    require(all(outline == first for outline in others), "the networks differ in shape from each other")
    ours, theirs = ((one.outlines(), one.shapes, one.normalizer) for one in (mlps, targets))
    require(ours == theirs, "a target differs from its network")
    parameters = mlps.parameters()
    tensors = parameters + targets.parameters()
    require(len({tensor.data_ptr() for tensor in tensors}) == len(tensors), "layers share their weights")

    require(type(optimizer) in (torch.optim.Adam, torch.optim.AdamW), f"the optimiser is {type(optimizer).__name__}")
    require_untouched(optimizer, OPTIMIZER_HOOKS)
    require(len(optimizer.param_groups) == 1, "the optimiser has several parameter groups")
    group = optimizer.param_groups[0]
    for option in ("amsgrad", "maximize", "differentiable"):
        require(not group[option], f"the optimiser uses {option}")
    same = sorted(map(id, group["params"])) == sorted(map(id, parameters))
    require(same, "the optimiser's parameters are not those of its network")
    for parameter in parameters:
        require(parameter.requires_grad, "a parameter is frozen")
        require(not any(getattr(parameter, hook) for hook in TENSOR_HOOKS), "a hook is registered on a parameter")
        if state := optimizer.state.get(parameter):
            _require_plain_memory(state["step"], ())
            _require_plain_memory(state["exp_avg"], parameter.shape)
            _require_plain_memory(state["exp_avg_sq"], parameter.shape)
    return Trainable(mlps, targets, optimizer)
