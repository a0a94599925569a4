"""The one owner of the wrappers' statistics that a policy was trained on."""

from contextlib import suppress
from typing import Any, override

from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_td3x.observations import gymnasium_statistics
from sb3_td3x.observations.preprocessing import Preprocessing, describe
from sb3_td3x.observations.wrappers import RewardNormalizer, SampleNormalizer, layers, normalizers, replay_normalizer
from sb3_td3x.records import as_plain, from_plain

NEEDS_WRAPPER = "The model was trained under VecNormalize. First give it an env with that wrapper."


class Statistics:
    """They live in the env on which the policy last trained, and in a record from the moment that it leaves that env.

    A wrapper that has seen nothing yet is given the record. Until the policy trains in the new env, nothing that
    happens there changes what is saved or exported.
    """

    def __init__(self) -> None:
        self.sample_normalizer: SampleNormalizer = None  # What is left to do to stored transitions.
        self._env: VecEnv | None = None
        self._record: Preprocessing | None = None
        self._in_use = False  # Whether the policy has trained on this env.
        self._gymnasium: dict[str, list[Any]] = {}  # As last read, since an env's processes may die before a save.

    def present(self) -> Preprocessing | None:
        """None for a model from SB3's zip, which records nothing, until it has an env."""
        if self._env is None or (self._record is not None and self._record.learnt):
            return self._record
        with suppress(OSError, EOFError):
            self._gymnasium = gymnasium_statistics.read(layers(self._env)[-1])
        found = describe(layers(self._env))
        found.gymnasium, found.learnt = self._gymnasium, self._in_use
        return found

    def attach(self, env: VecEnv | None, overwrite: bool = False) -> None:
        """:param overwrite: whether the env must be wrapped as before, and takes the record even if it has its own"""
        record = self.present() if self._in_use else self._record
        if env is not None and record is not None and (record.learnt or overwrite):
            record.give_to(normalizers(env), overwrite)
            gymnasium_statistics.write(layers(env)[-1], record.gymnasium, overwrite)
        self._env, self._record, self._in_use = env, record, False
        self.sample_normalizer = self._stand_in() if env is None else replay_normalizer(env)

    def _stand_in(self) -> SampleNormalizer:
        record = self._record
        if record is None or record.left_to_replay not in ("all", "rewards"):
            return None
        wrapper = record.normalizers[0].as_wrapper()
        return wrapper if record.left_to_replay == "all" else RewardNormalizer(wrapper)

    def begin_training(self) -> None:
        """From here on, the policy learns from what the present env gives, or else from what the record says."""
        if self._in_use:
            return
        record = self._learnt()
        if self._env is None:
            is_lost = record.left_to_replay == "unknown"
        else:
            is_lost = bool(record.scalings()) and not describe(layers(self._env)).scalings()
        if is_lost:
            raise ValueError(NEEDS_WRAPPER)
        if self._env is not None:
            self._record, self._in_use = None, True

    def _learnt(self) -> Preprocessing:
        return self._record if self._record is not None and self._record.learnt else Preprocessing()

    def require_raw_data(self) -> None:
        """Require that observations in the env's own units would be normalised when they are replayed."""
        if self._learnt().scalings() and not isinstance(self.sample_normalizer, VecNormalize):
            raise ValueError(NEEDS_WRAPPER)

    def state_dict(self) -> dict[str, Any]:
        return {"preprocessing": as_plain(self.present())}

    def load_state_dict(self, state: dict[str, Any], overwrite: bool) -> None:
        self._record, self._in_use = from_plain(Preprocessing, state.get("preprocessing")), False
        self.attach(self._env, overwrite)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sample_normalizer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.sample_normalizer = self._stand_in() if self._env is None else replay_normalizer(self._env)
