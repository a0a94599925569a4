"""Registers TD3X with rl-zoo3 as soon as that is imported. Every Python start-up runs this, so it imports nothing.

rl-zoo3 has no plugin mechanism, and fixes its ``--algo`` choices before it imports ``--gym-packages``. The wheel
installs this file as ``_sb3_td3x_startup``, beside the files that call ``install``: a ``.start`` file for Python 3.15
(PEP 829), and a ``.pth`` file for 3.14.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SWITCH = "SB3_TD3X_NO_ZOO"


class AfterImport:
    """An import finder that lets the other finders load rl-zoo3's modules, and then calls ``sb3_td3x.zoo``."""

    def __init__(self) -> None:
        self.steps = {"rl_zoo3": "register_algorithm", "rl_zoo3.exp_manager": "register_training"}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.steps or os.environ.get(SWITCH, "0") not in ("", "0"):
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                self.register(module.__name__)

            spec.loader.exec_module = execute_and_register
        return spec

    def register(self, name: str) -> None:
        if name not in self.steps:
            return
        try:
            import sb3_td3x.zoo

            getattr(sb3_td3x.zoo, self.steps[name])()
        except Exception as error:  # Whatever is wrong with TD3X, the zoo's other algorithms must still run.
            self.steps.clear()
            print(f"sb3-td3x could not register with rl-zoo3: {error!r}. {SWITCH}=1 silences this.", file=sys.stderr)


def install() -> None:
    """Add the finder, once: a virtual environment of Python 3.14 runs each ``.pth`` file twice."""
    if not any(isinstance(finder, AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, AfterImport())
