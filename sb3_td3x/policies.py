"""The actor, the critics and the three policies: ordinary torch modules, with the state-dict keys of SB3's TD3."""

import math
from functools import partial
from typing import Any, ClassVar, NamedTuple, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
    get_actor_critic_arch,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_td3x.observations.normalizer import NormalizedExtractor, Normalizer, vector_shapes
from sb3_td3x.observations.parts import each


def action_extent(space: spaces.Box) -> tuple[np.ndarray, ...]:
    """The low bound, high bound, centre and radius, in at least float64. Halving first keeps wide bounds finite."""
    low, high = (bound.astype(np.promote_types(space.dtype, np.float64)) for bound in (space.low, space.high))
    return low, high, low / 2 + high / 2, high / 2 - low / 2


class _SquashedPolicy(BasePolicy):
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


class Actor(_SquashedPolicy):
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


class Critics(BaseModel):
    """``n_critics`` Q-networks on one features extractor. The other arguments are the actor's.

    :param share_features_extractor: whether the extractor is the actor's, and so trained by the actor's loss alone
    :param layer_norm: whether a LayerNorm precedes each activation
    :param n_forecasts: the number of further outputs that each network has after its value
    """

    features_extractor: BaseFeaturesExtractor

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
        layer_norm: bool = False,
        n_forecasts: int = 0,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        self.n_forecasts = n_forecasts
        n_in = features_dim + get_action_dim(action_space)
        norms: list[Any] = [partial(nn.LayerNorm, elementwise_affine=False)] if layer_norm else []
        self.q_networks = [
            nn.Sequential(*create_mlp(n_in, 1 + n_forecasts, net_arch, activation_fn, post_linear_modules=norms))
            for _ in range(n_critics)
        ]
        for index, network in enumerate(self.q_networks):
            self.add_module(f"qf{index}", network)

    def _inputs(self, obs: PyTorchObs, actions: Tensor, train_extractor: bool) -> Tensor:
        with torch.set_grad_enabled(train_extractor and torch.is_grad_enabled()):
            features = self.extract_features(obs, self.features_extractor)
        return torch.cat([features, actions], dim=1)

    def values_of(self, outputs: Tensor) -> Tensor:
        """A Q-network's outputs, less its forecasts."""
        return outputs[:, : -self.n_forecasts] if self.n_forecasts else outputs

    @override
    def forward(self, obs: PyTorchObs, actions: Tensor) -> tuple[Tensor, ...]:
        """Every critic's values, each of shape (batch, 1)."""
        inputs = self._inputs(obs, actions, train_extractor=not self.share_features_extractor)
        return tuple(self.values_of(network(inputs)) for network in self.q_networks)

    def q1_forward(self, obs: PyTorchObs, actions: Tensor) -> Tensor:
        """The first critic's values: all that the actor's step needs."""
        return self.values_of(self.q_networks[0](self._inputs(obs, actions, train_extractor=False)))


class TD3XPolicy(_SquashedPolicy):
    """An actor and critics, with their targets and optimisers. ``policy_kwargs`` holds the arguments below.

    :param net_arch: the widths of the hidden layers, or ``{"pi": [...], "qf": [...]}`` to set the actor's and the
        critics' apart. By default [400, 300], or [256, 256] after ``NatureCNN``.
    :param activation_fn: the hidden layers' activation
    :param features_extractor_class: by default, the one that suits the policy class
    :param features_extractor_kwargs: the extractor's arguments
    :param normalize_images: whether images are divided by 255
    :param optimizer_class: the class of both optimisers
    :param optimizer_kwargs: their arguments, apart from the learning rate
    :param n_critics: the number of Q-networks
    :param share_features_extractor: whether the critics use the actor's extractor
    :param two_actors: whether there is a ``second_actor``. The model sets this for ``target_rule="double_q"``.
    :param normalize_observations: whether the networks see observations less their running mean, over their running
        standard deviation. Images and discrete observations are left as they are.
    :param critic_layer_norm: whether a LayerNorm with no parameters precedes each of the critics' activations
    :param critic_forecasts: whether the critics also learn how the observation will change. Images and discrete
        observations are not forecast.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        two_actors: bool = False,
        normalize_observations: bool = False,
        critic_layer_norm: bool = False,
        critic_forecasts: bool = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class=features_extractor_class or self.default_extractor,
            features_extractor_kwargs=dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        if net_arch is None:
            net_arch = [256, 256] if self.features_extractor_class is NatureCNN else [400, 300]
        self.net_arch, self.activation_fn, self.two_actors = net_arch, activation_fn, two_actors
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        self.normalize_observations, self.critic_layer_norm = normalize_observations, critic_layer_norm
        self.critic_forecasts, shapes = critic_forecasts, vector_shapes(observation_space)
        self.forecast_keys = tuple(shapes) if critic_forecasts else ()
        self.normalizer = Normalizer(observation_space) if normalize_observations and shapes else None

        # Subclasses written for SB3 build their networks from these dicts.
        common = super()._get_constructor_parameters() | {"activation_fn": activation_fn}
        actor_arch, critic_arch = get_actor_critic_arch(net_arch)
        self.net_args = common | {"net_arch": actor_arch}
        self.actor_kwargs = dict(self.net_args)
        self.critic_kwargs = common | {"net_arch": critic_arch, "n_critics": n_critics}
        self.critic_kwargs["share_features_extractor"] = share_features_extractor
        if critic_layer_norm:  # SB3's own critic, which a subclass may build, takes neither of these.
            self.critic_kwargs["layer_norm"] = True
        if critic_forecasts:
            self.critic_kwargs["n_forecasts"] = sum(map(math.prod, shapes.values()))
        self._build(lr_schedule)

    def _build(self, lr_schedule: Schedule) -> None:
        self.actor, self.actor_target = self.make_actor(), self.make_actor()
        self.critic, self.critic_target = (
            self.make_critic(actor.features_extractor if self.share_features_extractor else None)
            for actor in (self.actor, self.actor_target)
        )
        pairs: list[tuple[BaseModel, BaseModel]] = [(self.actor, self.actor_target), (self.critic, self.critic_target)]
        if self.two_actors:
            self.second_actor, self.second_actor_target = self.make_actor(), self.make_actor()
            pairs.append((self.second_actor, self.second_actor_target))
        for network, target in pairs:
            target.load_state_dict(network.state_dict())
            target.set_training_mode(False)
            options = {"lr": lr_schedule(1), **self.optimizer_kwargs}
            network.optimizer = self.optimizer_class(network.parameters(), **options)

    @override
    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """A new extractor, behind the normaliser if there is one."""
        extractor = super().make_features_extractor()
        return extractor if self.normalizer is None else NormalizedExtractor(self.normalizer, extractor)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        """A new actor, on the given extractor or on a new one."""
        return Actor(**self._update_features_extractor(self.actor_kwargs, features_extractor))

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critics:
        """New critics, on the given extractor or on a new one."""
        return Critics(**self._update_features_extractor(self.critic_kwargs, features_extractor))

    @override
    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        """The actor's action, in [-1, 1]. It is always deterministic."""
        return self._predict(observation, deterministic)

    @override
    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self.actor(observation)

    @override
    def set_training_mode(self, mode: bool) -> None:
        """Switch dropout and BatchNorm. The targets are never in training mode."""
        self.training = mode
        for network in (self.actor, self.critic, *([self.second_actor] if self.two_actors else [])):
            network.set_training_mode(mode)

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = ["net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs"]
        own += ["optimizer_class", "optimizer_kwargs", "n_critics", "share_features_extractor"]
        own += ["two_actors", "normalize_observations", "critic_layer_norm", "critic_forecasts"]
        parameters = super()._get_constructor_parameters() | {name: getattr(self, name) for name in own}
        return parameters | {"lr_schedule": self._dummy_schedule}


MlpPolicy = TD3XPolicy


class CnnPolicy(TD3XPolicy):
    """The policy for images."""

    default_extractor = NatureCNN


class MultiInputPolicy(TD3XPolicy):
    """The policy for Dict observations."""

    default_extractor = CombinedExtractor


def uncompiled(policy: Any) -> Any:
    """The module inside ``torch.compile(policy)``, whose methods and children are what a model uses."""
    return vars(policy)["_modules"].get("_orig_mod", policy)


def normalizer_of(policy: BasePolicy) -> Normalizer | None:
    """Asking a module for an attribute that it lacks would be slow."""
    normalizer = vars(uncompiled(policy))["_modules"].get("normalizer")
    return normalizer if isinstance(normalizer, Normalizer) else None


class Networks(NamedTuple):
    """A model's modules. As in SB3, it trains the ones that it holds itself, and acts with its policy."""

    policy: TD3XPolicy
    actor: Actor
    actor_target: Actor
    critic: Critics
    critic_target: Critics
