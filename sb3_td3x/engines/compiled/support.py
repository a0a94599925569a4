"""Reads torch modules as plain MLPs, or says why the kernels could not do exactly what torch would."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from sb3_td3x.engines import UnsupportedError
from sb3_td3x.engines.watch import GLOBAL_HOOKS, MODULE_HOOKS, OPTIMIZER_HOOKS, TENSOR_HOOKS
from sb3_td3x.observations.normalizer import NormalizedExtractor, Normalizer, is_vector
from sb3_td3x.observations.parts import space_parts

# What the networks and their layers keep outside torch's registries.
ATTRIBUTES: tuple[str, ...] = (
    "optimizer",
    "q_networks",
    "observation_space",
    "n_forecasts",
    "gain",
    "share_features_extractor",
)
ATTRIBUTES += ("alpha", "eps", "normalized_shape")

type Shapes = dict[
    str | None, tuple[int, ...]
]  # An observation's parts in feature order. A lone array has the key None.


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    n_in: int
    n_out: int
    activation: type[nn.Module] | None = None
    epsilon: float | None = None  # That of the LayerNorm before the activation, if there is one.


class Mlps(NamedTuple):
    """Equally shaped MLPs that read the same input: features, then perhaps an action."""

    networks: list[list[Layer]]
    n_features: int
    shapes: Shapes | None  # The features are these parts of an observation, flattened. None if torch extracts them.
    normalizer: Normalizer | None = None  # Of the flattened observation.
    why_torch: str | None = None  # Why it is torch that extracts them.

    def parameters(self) -> list[Tensor]:
        return [tensor for network in self.networks for layer in network for tensor in (layer.weight, layer.bias)]

    def outlines(self) -> list[list[tuple[object, ...]]]:
        return [[layer[2:] for layer in network] for network in self.networks]


class Trainable(NamedTuple):
    mlps: Mlps
    targets: Mlps
    optimizer: torch.optim.Optimizer
    others: Sequence[tuple[Tensor, Tensor]] = ()  # The extractor's parameters, each with its twin in the target.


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


def why_not_floats(space: Any) -> str | None:
    """Why observations cannot be held as float32, as a recording and a predictor hold them."""
    return None if all(map(is_vector, space_parts(space).values())) else "an observation is an image, or is discrete"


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
    for module in extractor.modules():
        require_untouched(module)
    if type(extractor) is not NormalizedExtractor:
        return _read_shapes(extractor, space), None
    shapes, normalizer = _read_shapes(extractor.extractor, space), extractor.normalizer
    require(type(normalizer) is Normalizer, f"the normaliser is a {type(normalizer).__name__}")
    require([*normalizer.shapes.items()] == [*shapes.items()], "the normaliser does not fit the observations")
    for statistic in (normalizer.mean, normalizer.scale):
        _require_plain_memory(statistic, (_count_features(shapes),))
    return shapes, normalizer


def _read_layers(network: Any, n_in: int | None) -> list[Layer]:
    require(type(network) is nn.Sequential, f"a network is a {type(network).__name__}, not a Sequential")
    layers: list[Layer] = []
    for module in network:
        require_untouched(module)
        if type(module) is nn.Linear:
            require(module.bias is not None, "a Linear layer has no bias")
            n_out, n_in = len(module.weight), n_in or module.weight.shape[-1]
            _require_plain_memory(module.weight, (n_out, n_in))
            _require_plain_memory(module.bias, (n_out,))
            layers.append(Layer(module.weight, module.bias, n_in, n_out))
            n_in = n_out
        elif type(module) is nn.LayerNorm:
            require(layers and layers[-1][4:] == (None, None), "a LayerNorm does not follow a Linear layer")
            require(not [*module.parameters()], "a LayerNorm has parameters")
            require(module.normalized_shape == (n_in,), "a LayerNorm does not span its layer")
            layers[-1] = layers[-1]._replace(epsilon=module.eps)
        else:
            require(type(module) in (nn.ReLU, nn.Tanh, nn.ELU), f"a network contains a {type(module).__name__}")
            require(getattr(module, "alpha", 1) == 1, "an ELU's alpha is not 1")
            require(layers and layers[-1].activation is None, "an activation does not follow a Linear layer")
            layers[-1] = layers[-1]._replace(activation=type(module))
    require(layers, "a network has no layers")
    return layers


def _extractors_parameters(model: Any) -> list[Tensor]:
    return list(model.features_extractor.parameters())


def read_mlps(model: Any, networks: Sequence[nn.Module], n_actions: int) -> Mlps:
    """Read the ``networks`` that ``model`` applies to its features and to ``n_actions`` further inputs."""
    for module in (model, *networks):
        require_untouched(module)
    shapes, normalizer, why_torch = None, None, None
    try:
        shapes, normalizer = _read_features(model.features_extractor, model.observation_space)
    except UnsupportedError as error:
        why_torch = str(error)
    n_in = None if shapes is None else _count_features(shapes) + n_actions
    layers = [_read_layers(network, n_in) for network in networks]
    require(layers and layers[0][0].n_in > n_actions, "a network reads no features")
    mlps = Mlps(layers, layers[0][0].n_in - n_actions, shapes, normalizer, why_torch)
    # Targets are paired with their networks in the order of parameters().
    expected = _extractors_parameters(model) + mlps.parameters()
    require([*map(id, expected)] == [*map(id, model.parameters())], "parameters are shared or reordered")
    return mlps


def read_trainable(model: Any, target: Any, mlps: Mlps, targets: Mlps) -> Trainable:
    """Require that the MLPs match each other and their targets, and that plain Adam trains all the parameters."""
    first, *rest = mlps.outlines()
    require(all(outline == first for outline in rest), "the networks differ in shape from each other")
    others, twins = _extractors_parameters(model), _extractors_parameters(target)
    ours, theirs = ((one.outlines(), one.shapes, one.normalizer) for one in (mlps, targets))
    require(ours == theirs and len(others) == len(twins), "a target differs from its network")
    for parameter, twin in zip(others, twins, strict=True):
        _require_plain_memory(parameter, parameter.shape)
        _require_plain_memory(twin, parameter.shape)
    parameters, optimizer = mlps.parameters() + others, model.optimizer
    tensors = parameters + targets.parameters() + twins
    require(len({tensor.data_ptr() for tensor in tensors}) == len(tensors), "layers share their weights")
    require(all(parameter.requires_grad for parameter in mlps.parameters()), "a parameter is frozen")

    require(type(optimizer) in (torch.optim.Adam, torch.optim.AdamW), f"the optimiser is {type(optimizer).__name__}")
    require_untouched(optimizer, OPTIMIZER_HOOKS)
    require(len(optimizer.param_groups) == 1, "the optimiser has several parameter groups")
    group = optimizer.param_groups[0]
    for option in ("amsgrad", "maximize", "differentiable"):
        require(not group[option], f"the optimiser uses {option}")
    same = sorted(map(id, group["params"])) == sorted(map(id, parameters))
    require(same, "the optimiser's parameters are not those of its network")
    for parameter in parameters:
        require(not any(getattr(parameter, hook) for hook in TENSOR_HOOKS), "a hook is registered on a parameter")
        if state := optimizer.state.get(parameter):
            _require_plain_memory(state["step"], ())
            _require_plain_memory(state["exp_avg"], parameter.shape)
            _require_plain_memory(state["exp_avg_sq"], parameter.shape)
    return Trainable(mlps, targets, optimizer, list(zip(others, twins, strict=True)))
