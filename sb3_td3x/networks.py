"""The actor and the critics: ordinary torch modules, with the state-dict keys of SB3's TD3."""

from typing import Any, Literal, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_td3x.observations.parts import each


def action_extent(space: spaces.Box) -> tuple[np.ndarray, ...]:
    """The low bound, high bound, centre and radius, in at least float64. Halving first keeps wide bounds finite."""
    low, high = (bound.astype(np.promote_types(space.dtype, np.float64)) for bound in (space.low, space.high))
    return low, high, low / 2 + high / 2, high / 2 - low / 2


def _switch(module: nn.Module, mode: bool) -> None:
    """``module.train(mode)``, without the cost of torch's ``__setattr__``, which would be paid twice in every step."""
    if "training" not in vars(module) or "train" in vars(module) or type(module).train is not nn.Module.train:
        module.train(mode)
        return
    vars(module)["training"] = mode
    for child in module._modules.values():
        if child is not None:
            _switch(child, mode)


class SquashedPolicy(BasePolicy):
    """A deterministic policy whose network acts in [-1, 1], with a scaling that suits every finite Box.

    SB3's own scaling overflows on wide bounds, divides by zero on equal ones, and can round to just outside them.
    """

    action_space: spaces.Box

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Box, **kwargs: Any) -> None:
        super().__init__(observation_space, action_space, squash_output=True, **kwargs)
        # NumPy is several times quicker with one value than with a row that it must broadcast.
        self._low, self._high, self._centre, self._radius = (
            np.array(row.flat[0]) if row.size and np.all(row == row.flat[0]) else row
            for row in action_extent(action_space)
        )
        self._divisor = np.where(self._radius > 0, self._radius, 1)

    @override
    def obs_to_tensor(self, observation: np.ndarray | dict[str, np.ndarray]) -> tuple[PyTorchObs, bool]:
        """The networks read float32, and some devices, such as Apple's, refuse float64."""

        def narrowed(part: Any) -> Any:
            return part.astype(np.float32) if isinstance(part, np.ndarray) and part.dtype == np.float64 else part

        return super().obs_to_tensor(each(narrowed, observation))

    @override
    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """From the env's units to [-1, 1]."""
        return ((action - self._centre) / self._divisor).astype(np.float32)

    @override
    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """From [-1, 1] to an action that the action space contains."""
        action = self._centre + self._radius * np.asarray(scaled_action, self._radius.dtype)
        return np.asarray(np.minimum(np.maximum(action, self._low), self._high), self.action_space.dtype)


class Actor(SquashedPolicy):
    """The policy network: features, an MLP and tanh.

    :param net_arch: the widths of the hidden layers
    :param features_extractor: turns observations into ``features_dim`` features
    :param activation_fn: the hidden layers' activation
    :param normalize_images: whether images are divided by 255
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: nn.Module,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.net_arch, self.features_dim, self.activation_fn = net_arch, features_dim, activation_fn
        layers = create_mlp(features_dim, get_action_dim(action_space), net_arch, activation_fn)
        self.mu = nn.Sequential(*layers, nn.Tanh())

    set_training_mode = _switch

    @override
    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        """Keys outside the actor's own space, which only the critics read, are ignored."""
        if isinstance(obs, dict):
            obs = {key: part for key, part in obs.items() if key in self.observation_space.spaces}  # type: ignore[attr-defined]
        return super().extract_features(obs, features_extractor)

    @override
    def forward(self, obs: PyTorchObs) -> Tensor:
        return self.mu(self.extract_features(obs, self.features_extractor))

    @override
    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self(observation)

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = ("net_arch", "features_extractor", "features_dim", "activation_fn")
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in own}


def ends_in_tanh(actor: nn.Module) -> bool:
    """Whether this is our actor, with its last two layers as they were built."""
    layers = actor.mu if type(actor) is Actor else None
    return isinstance(layers, nn.Sequential) and [*map(type, layers)][-2:] == [nn.Linear, nn.Tanh]


class Critics(BaseModel):
    """``n_critics`` Q-networks on one features extractor. The other arguments are the actor's.

    :param share_features_extractor: whether the extractor is the actor's, and so trained by the actor's loss alone
    :param layer_norm: whether a LayerNorm precedes each activation, or "first" for the first alone
    :param n_forecasts: the number of further outputs that each network has after its value
    :param gain: the factor from a network's output to its value
    """

    features_extractor: BaseFeaturesExtractor
    gain = 1.0  # For a module that was pickled without one.

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        layer_norm: bool | Literal["first"] = False,
        n_forecasts: int = 0,
        gain: float = 1.0,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        self.n_forecasts, self.gain = n_forecasts, gain
        n_in = features_dim + get_action_dim(action_space)
        normalized = net_arch[: 1 if layer_norm == "first" else None] if layer_norm else []
        self.q_networks = [
            nn.Sequential(*create_mlp(n_in, 1 + n_forecasts, net_arch, activation_fn)) for _ in range(n_critics)
        ]
        for index, network in enumerate(self.q_networks):
            for depth, width in enumerate(normalized):  # Each goes between a Linear and its activation.
                network.insert(3 * depth + 1, nn.LayerNorm(width, elementwise_affine=False))
            self.add_module(f"qf{index}", network)

    set_training_mode = _switch

    def _inputs(self, obs: PyTorchObs, actions: Tensor, train_extractor: bool) -> Tensor:
        with torch.set_grad_enabled(train_extractor and torch.is_grad_enabled()):
            features = self.extract_features(obs, self.features_extractor)
        return torch.cat([features, actions], dim=1)

    def values_of(self, outputs: Tensor) -> Tensor:
        """A Q-network's outputs, less its forecasts, times the gain."""
        values = outputs[:, : -self.n_forecasts] if self.n_forecasts else outputs
        return values if self.gain == 1 else self.gain * values

    @override
    def forward(self, obs: PyTorchObs, actions: Tensor) -> tuple[Tensor, ...]:
        """Every critic's values, each of shape (batch, 1)."""
        inputs = self._inputs(obs, actions, train_extractor=not self.share_features_extractor)
        return tuple(self.values_of(network(inputs)) for network in self.q_networks)

    def q1_forward(self, obs: PyTorchObs, actions: Tensor) -> Tensor:
        """The first critic's values: all that the actor's step needs."""
        return self.values_of(self.q_networks[0](self._inputs(obs, actions, train_extractor=False)))
