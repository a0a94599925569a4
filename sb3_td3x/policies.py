"""The three policies: an actor and critics, with their targets and optimisers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    get_actor_critic_arch,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_td3x.networks import Actor, Critics, SquashedPolicy
from sb3_td3x.observations.normalizer import NormalizedExtractor, Normalizer, vector_shapes
from sb3_td3x.observations.parts import Columns, each
from sb3_td3x.observations.recurrence import Recurrence
from sb3_td3x.observations.window import Window


def _without(space: spaces.Space, keys: Sequence[str]) -> spaces.Space:
    return spaces.Dict([(key, part) for key, part in space.items() if key not in keys]) if keys else space  # type: ignore[attr-defined]


def _forecast_columns(space: spaces.Space, window: Window | None) -> tuple[Columns, ...]:
    """In a window only the newest observation is news. The rest would take the critics' effort, and teach nothing."""
    sizes = {key: math.prod(shape) for key, shape in vector_shapes(space).items()}
    return tuple((key, slice(0, size)) if window is None else window.newest(key, size) for key, size in sizes.items())


def _check_critic_only(keys: Sequence[str], space: spaces.Space, shares_extractor: bool) -> None:
    known = list(space) if isinstance(space, spaces.Dict) else []
    if isinstance(keys, str) or not set(keys) < set(known):
        raise ValueError(
            f"critic_only_keys must list some, but not all, of a Dict observation's keys ({known}), got {keys!r}"
        )
    if shares_extractor:
        raise ValueError("With critic_only_keys, the critics see more than the actor, and cannot share its extractor.")


class TD3XPolicy(SquashedPolicy):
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
    :param critic_layer_norm: whether a LayerNorm with no parameters precedes each of the critics' activations,
        or "first" for the first alone
    :param critic_forecasts: whether the critics also learn how the observation will change. Images and discrete
        observations are not forecast.
    :param critic_gain: the factor from a critic's output to its value, so that large values need no large weights
    :param critic_only_keys: the parts of a Dict observation that only a simulator knows. The actor does not see them,
        so ``predict`` and exported files do without them.
    :param history: how many observations the networks see. The model sets this from its own ``history``.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    critic_gain = 1.0  # For a policy that was pickled without one.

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
        critic_layer_norm: bool | Literal["first"] = False,
        critic_forecasts: bool = False,
        critic_only_keys: Sequence[str] = (),
        history: int = 1,
        critic_gain: float = 1.0,
    ) -> None:
        if critic_only_keys:
            _check_critic_only(critic_only_keys, observation_space, share_features_extractor)
        window = Window(observation_space, action_space, history, critic_only_keys) if history > 1 else None
        default_extractor = self.default_extractor if window is None or window.is_flat else CombinedExtractor
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class=features_extractor_class or default_extractor,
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
        self.critic_only_keys, self.history, self.window = critic_only_keys, history, window
        self.recurrence = None if window is None else Recurrence(window)
        self.input_space = observation_space if window is None else window.space  # The critics'.
        self.critic_forecasts, shapes = critic_forecasts, vector_shapes(self.input_space)
        self.forecast_columns = _forecast_columns(observation_space, window) if critic_forecasts else ()
        actor_space = _without(self.input_space, critic_only_keys)
        self.normalizer = Normalizer(self.input_space, actor_space) if normalize_observations and shapes else None

        # Subclasses written for SB3 build their networks from these dicts.
        common = super()._get_constructor_parameters()
        common |= {"observation_space": self.input_space, "activation_fn": activation_fn}
        actor_arch, critic_arch = get_actor_critic_arch(net_arch)
        self.net_args = common | {"net_arch": actor_arch}
        self.actor_kwargs: dict[str, Any] = self.net_args | {"observation_space": actor_space}
        self.critic_kwargs = common | {"net_arch": critic_arch, "n_critics": n_critics}
        self.critic_kwargs["share_features_extractor"] = share_features_extractor
        if critic_layer_norm:  # SB3's own critic, which a subclass may build, takes none of these.
            self.critic_kwargs["layer_norm"] = critic_layer_norm
        if critic_forecasts:
            self.critic_kwargs["n_forecasts"] = sum(chosen.stop - chosen.start for _, chosen in self.forecast_columns)
        self.critic_gain = critic_gain
        if critic_gain != 1:
            self.critic_kwargs["gain"] = critic_gain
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
        return self._extractor(self.input_space, self.normalizer)

    def _extractor(self, space: spaces.Space, normalizer: Normalizer | None) -> BaseFeaturesExtractor:
        extractor = self.features_extractor_class(space, **self.features_extractor_kwargs)
        return extractor if normalizer is None else NormalizedExtractor(normalizer, extractor)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        """A new actor, on the given extractor or on a new one."""
        if features_extractor is None and self.critic_only_keys:
            normalizer = None if self.normalizer is None else self.normalizer.of_actor
            features_extractor = self._extractor(self.actor_kwargs["observation_space"], normalizer)
        return Actor(**self._update_features_extractor(self.actor_kwargs, features_extractor))

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critics:
        """New critics, on the given extractor or on a new one."""
        return Critics(**self._update_features_extractor(self.critic_kwargs, features_extractor))

    @override
    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        """The actor's action, in [-1, 1]. It is always deterministic. With a history, it takes whole windows."""
        return self._predict(observation, deterministic)

    @override
    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self.actor(observation)

    @override
    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        if self.recurrence is None:
            return super().predict(observation, state, episode_start, deterministic)
        scaled, state = self.recurrence.step(self.act_on_windows, observation, state, episode_start)
        return self.unscale_action(scaled), state

    def act_on_windows(self, windows: Any) -> np.ndarray:
        """The actions in [-1, 1], for a batch of NumPy windows."""
        self.set_training_mode(False)
        with torch.no_grad():
            actions = self._predict(each(partial(torch.as_tensor, device=self.device), windows))
        return actions.numpy(force=True).reshape(-1, *self.action_space.shape)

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
        # A subclass's constructor need not know these, unless they are used.
        own += ["critic_only_keys"] * bool(self.critic_only_keys) + ["history"] * (self.history > 1)
        own += ["critic_gain"] * (self.critic_gain != 1)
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
