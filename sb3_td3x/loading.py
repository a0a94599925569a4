"""Brings the attributes that SB3's ``load`` has read from a zip up to date, whoever saved it."""

from typing import Any

from sb3_td3x.persistence.files import check_format
from sb3_td3x.replay.transfer import SB3_CLASSES

FORMAT = 1  # Of the attributes in a saved model. SB3's own zips have none.
SB3_MODULE = "stable_baselines3.td3.policies"
SB3_POLICIES = {"TD3Policy": "MlpPolicy", "CnnPolicy": "CnnPolicy", "MultiInputPolicy": "MultiInputPolicy"}


def upgrade(model: Any, overrides: dict[str, Any]) -> None:
    """:param overrides: the settings that the caller of ``load`` has changed"""
    version = getattr(model, "_format", None)
    if version is None:
        _from_sb3(model, overrides)
    else:
        check_format("The model", version, FORMAT)


def _from_sb3(model: Any, overrides: dict[str, Any]) -> None:
    """Swap SB3's stock policy and buffer for ours. A user's own classes stay."""
    module = model.policy_class.__module__
    if module.startswith(("stable_baselines3.", "sb3_contrib.")) and module != SB3_MODULE:
        raise ValueError(f"The file holds a model of another algorithm: its policy comes from {module}.")
    if module == SB3_MODULE:
        model.policy_class = model.policy_aliases[SB3_POLICIES[model.policy_class.__name__]]
    if model.replay_buffer_class in SB3_CLASSES and "replay_buffer_class" not in overrides:
        options = dict(model.replay_buffer_kwargs)  # SB3 copies n_steps and gamma into it.
        model.n_steps = overrides.get("n_steps", options.pop("n_steps", model.n_steps))
        options.pop("gamma", None)
        model.replay_buffer_class, model.replay_buffer_kwargs = None, options
