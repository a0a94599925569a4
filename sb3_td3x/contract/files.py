"""Saving, loading and copying a model, with whatever a subclass or a user has added to it."""

import copy
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, override

import torch
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info

from sb3_td3x.algorithm.learner import FIXED_RULE
from sb3_td3x.arguments import AnyEnv
from sb3_td3x.collect.copying import copy_env
from sb3_td3x.contract.hooks import HookContract, between_updates
from sb3_td3x.persistence import bounds, reading, writing
from sb3_td3x.persistence.classes import shadows_a_method
from sb3_td3x.persistence.contents import Kind
from sb3_td3x.persistence.files import PathOrFile
from sb3_td3x.persistence.schedules import AsSchedule
from sb3_td3x.settings import own_copy

if TYPE_CHECKING:
    on_class_only = classmethod
else:

    class on_class_only(classmethod):
        """``model.load(path)`` leaves the model as it is, which is seldom what was meant."""

        def __get__(self, model: object, owner: type | None = None) -> Any:
            method = super().__get__(model, owner)

            def warn_first(*args: Any, **kwargs: Any) -> Any:
                name = f"{type(model).__name__}.{method.__name__}"
                message = f"{name} makes a new model, and leaves this one as it is. Write model = {name}(path)."
                warnings.warn(message, stacklevel=2)
                return method(*args, **kwargs)

            return method if model is None else warn_first


def _as_saved(rule: type, name: str, value: Any) -> Any:
    """A function is a schedule only where the rule's own default is a float. Elsewhere a table would misstate it."""
    return AsSchedule(value) if callable(value) and isinstance(getattr(rule, name, None), float) else value


class FileContract(HookContract):
    def _save_model(self, path: PathOrFile, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
        checkpoint = writing.checkpoint_at(path)
        self._write(checkpoint or path, "checkpoint" if checkpoint else "model", {*(exclude or ())}, {*(include or ())})

    @between_updates
    def _write(self, path: PathOrFile, kind: Kind, exclude: Iterable[str] = (), include: Iterable[str] = ()) -> None:
        state_dicts, variables = self._get_torch_save_params()
        left_out = {*exclude, *self._excluded_save_params()} - {*include}
        left_out |= {name.partition(".")[0] for name in (*state_dicts, *variables)}
        state = self._state.state_dict(whole_run=kind == "checkpoint")
        unwanted = {name.lstrip("_") for name in left_out if name not in vars(self)} - {"replay_buffer"}
        fields: dict[str, Any] = {"model_class": type(self), "policy_class": self.policy_class}
        fields |= {name: value for name, value in state.items() if name not in unwanted}
        if "rule_kwargs" in fields:
            fields["rule_kwargs"] = {name: _as_saved(self.rule, name, one) for name, one in self.rule_kwargs.items()}
        fields |= {"parameters": self.get_parameters(), "variables": {n: recursive_getattr(self, n) for n in variables}}
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        attributes |= {name: getattr(self, name) for name in {*include} & {"env", "replay_buffer"} - fields.keys()}
        writing.write(path, kind, fields, attributes, self.policy, self._state.loaded_from)

    @classmethod
    def _from_file(
        cls,
        path: PathOrFile,
        env: AnyEnv | None,
        device: torch.device | str,
        custom_objects: dict[str, Any] | None,
        changes: dict[str, Any],
        print_system_info: bool,
        force_reset: bool,
        trust: bool,
        whole_run: bool,
    ) -> Self:
        replacements, changes = own_copy(custom_objects or {}), own_copy(changes)
        given = replacements | changes
        env = None if env is None else cls._wrap_env(maybe_make_env(env, verbose=0))  # type: ignore[arg-type]
        with torch.inference_mode(False), reading.opened(path, ".zip", trust, given) as file:
            if print_system_info:
                print(
                    f"This machine:\n{get_system_info(print_info=False)[1]}\nThe file's:\n{file.contents.system_info}"
                )
            kind = given.get("model_class") or file.model_class(cls)
            saved = file.model(replacements | {"model_class": kind} | ({"env": env} if env else {}), changes, whole_run)
            if not trust and shadows_a_method(kind, dict.fromkeys(saved.attributes.keys() - given, 0)):
                raise ValueError(f"{file.name} replaces a method of the model. Pass trust=True if you trust the file.")
        with torch.inference_mode(False), reading.blaming(file.name, "cannot be loaded"):
            model = kind._restored(saved, env, device, given.get("seed"))
        model._state.loaded_from = None if whole_run else file.path
        if force_reset and model.env is not None:
            model._last_obs = None
        return model

    @classmethod
    def _restored(cls, saved: reading.SavedModel, env: Any, device: torch.device | str, new_seed: int | None) -> Self:
        fields, attributes = saved.fields, dict(saved.attributes)
        env, buffer = attributes.pop("env", env), attributes.pop("replay_buffer", fields.get("replay_buffer"))
        if env is not None:
            check_for_correct_spaces(env, fields["observation_space"], fields["action_space"])
        model = cls(policy=fields["policy_class"], env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg]
        model._state.load_state_dict(fields)
        vars(model).update(attributes)
        if ("policy.second_actor.optimizer" in fields["parameters"]) != (model.target_rule == "double_q"):
            raise ValueError(FIXED_RULE)
        if new_seed is not None:
            model.set_random_seed(model.seed)
        with bounds.SizeLimit(fields["parameters"]):
            model._setup_model()
        model.set_parameters(fields["parameters"])
        model._require_fitting_optimizers()
        for name in set(model._get_torch_save_params()[1]) & fields.get("variables", {}).keys():
            if fields["variables"][name] is not None:
                recursive_setattr(model, f"{name}.data", fields["variables"][name].to(model.device))
        if buffer is not None:
            model._state.store.adopt(buffer)
        return model

    @override
    @between_updates
    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Take the networks and optimisers from a dict of ``get_parameters``, or from a saved model.

        A saved model also brings the wrappers' statistics that those networks were trained on, as in ``load``.
        """
        if isinstance(load_path_or_dict, dict):
            super().set_parameters(load_path_or_dict, exact_match, device)
            return
        with reading.opened(load_path_or_dict, ".zip") as file:
            parameters = file.field("parameters")
            record = file.field("preprocessing") if "preprocessing" in file.contents.fields else None
        super().set_parameters(parameters, exact_match, device)
        self._require_fitting_optimizers()
        if record is not None:
            self._state.statistics.load_state_dict({"preprocessing": record}, overwrite=False)

    def _require_fitting_optimizers(self) -> None:
        for name in self._get_torch_save_params()[0]:
            if isinstance(optimizer := recursive_getattr(self, name), torch.optim.Optimizer):
                bounds.require_fitting_state(optimizer)

    @between_updates
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        if self.env is not None:
            memo[id(self.env)] = copy_env(self.env, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
