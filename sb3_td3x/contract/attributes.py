"""SB3's attributes, each a view of the part that owns it, and the hooks that set them up."""

from operator import attrgetter
from typing import TYPE_CHECKING, Any, override

from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_td3x.algorithm.learner import has_second_actor
from sb3_td3x.arguments import Arguments, signature_of
from sb3_td3x.networks import Actor, Critics
from sb3_td3x.observations.gymnasium_vector import as_vec_env
from sb3_td3x.observations.preprocessing import Preprocessing
from sb3_td3x.policies import Networks, TD3XPolicy, uncompiled
from sb3_td3x.settings import KINDS, Settings
from sb3_td3x.state import State

SB3_SETTINGS = KINDS.keys() & signature_of(OffPolicyAlgorithm.__init__).parameters.keys()
BATCH_NORM_LISTS = {  # SB3's own train() reads these.
    f"{network}_batch_norm_stats{twin}": f"{network}{twin}"
    for network in ("actor", "critic")
    for twin in ("", "_target")
}
VIEWS = {
    "": ("env",),
    "settings": (*KINDS.keys() - {"learning_rate", "history"}, "_stats_window_size"),
    "task": ("observation_space", "action_space", "n_envs", "device"),
    "progress": (
        *("num_timesteps", "_total_timesteps", "_num_timesteps_at_start", "start_time", "_episode_num"),
        *("_current_progress_remaining", "ep_info_buffer", "ep_success_buffer"),
    ),
    "collector": ("_last_obs", "_last_original_obs", "_last_episode_starts"),
    "learner": ("_n_updates",),
}


def _view(part: str, name: str) -> Any:
    path = f"_state.{part}".rstrip(".")
    owner = attrgetter(path)

    def assign(model: object, value: object = None) -> None:  # rl-zoo3 frees memory with `del model.env`.
        setattr(owner(model), name, value)

    return property(attrgetter(f"{path}.{name}"), assign, assign)


class AttributeContract(OffPolicyAlgorithm):
    policy: TD3XPolicy
    actor: Actor
    actor_target: Actor
    critic: Critics
    critic_target: Critics
    _state: State

    replay_buffer = _view("store", "buffer")
    logger = _logger = _view("log", "logger")
    _custom_logger = _view("log", "is_custom")
    # SB3 assigns the env's VecNormalize to this, but what samples need also depends on the wrappers outside that.
    _vec_normalize_env: Any = property(attrgetter("_state.statistics.sample_normalizer"), lambda *_: None)

    def __init__(self, arguments: Arguments) -> None:
        settings = {name: getattr(arguments, name) for name in KINDS}
        self._state = State(Settings(**settings))
        super().__init__(
            arguments.policy,
            arguments.env,  # type: ignore[arg-type]
            device=arguments.device,
            support_multi_env=True,
            sde_support=False,
            supported_action_spaces=(spaces.Box,),
            **{name: settings[name] for name in SB3_SETTINGS},
        )
        if arguments._init_setup_model:
            self._setup_model()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property  # type: ignore[explicit-override]
    @override
    def learning_rate(self) -> float | Schedule:
        """Assigning a rate or a schedule takes effect at the next update."""
        return self._state.settings.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float | Schedule) -> None:
        self._state.settings.learning_rate = rate
        if "lr_schedule" in vars(self):
            self._setup_lr_schedule()

    @property
    def history(self) -> int:
        """It cannot be assigned, since it sets the size of the networks."""
        return self._state.settings.history

    @property
    def preprocessing(self) -> Preprocessing | None:
        """What wrappers did to the observations that the policy was trained on. None if that is not known."""
        return self._state.statistics.present()

    @override
    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators and the env, as SB3 does, and the model's own generator."""
        super().set_random_seed(seed)
        if seed is not None:
            self._state.seed(seed)

    @staticmethod
    @override
    def _wrap_env(env: GymEnv | VectorEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return OffPolicyAlgorithm._wrap_env(
            as_vec_env(env) if isinstance(env, VectorEnv) else env, verbose, monitor_wrapper
        )

    @override
    def get_vec_normalize_env(self) -> VecNormalize | None:
        return None if self.env is None else unwrap_vec_normalize(self.env)

    @override
    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        if not self._state.is_loaded:
            self.set_random_seed(self.seed)
            self._state.seed(self.seed)
        self.policy = self._state.build_policy(self.policy_class, self.lr_schedule)
        self._create_aliases()
        if self.verbose >= 1 or self.engine == "compiled":
            self._state.learner.bind(self._networks())

    def _create_aliases(self) -> None:
        for name in Networks._fields[1:]:
            setattr(self, name, getattr(self.policy, name))
        for name, network in BATCH_NORM_LISTS.items():
            setattr(self, name, get_parameters_by_name(getattr(self, network), ["running_"]))

    def _networks(self) -> Networks:
        return Networks(uncompiled(self.policy), self.actor, self.actor_target, self.critic, self.critic_target)

    @override
    def _excluded_save_params(self) -> list[str]:
        rebuilt = ("_state", "policy_class", "lr_schedule", "use_sde", "use_sde_at_warmup", "sde_sample_freq")
        return [*super()._excluded_save_params(), *Networks._fields, *BATCH_NORM_LISTS, *rebuilt]

    @override
    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        second = ["policy.second_actor.optimizer"] if has_second_actor(self._networks()) else []
        return ["policy", "actor.optimizer", "critic.optimizer", *second], []


for _part, _names in VIEWS.items():
    for _name in _names:
        setattr(AttributeContract, _name, _view(_part, _name.lstrip("_")))
