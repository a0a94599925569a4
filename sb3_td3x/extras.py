"""Imports the packages that only some features need."""

import importlib
from typing import Any


class MissingExtraError(ModuleNotFoundError):
    def __init__(self, module: str | None, extra: str) -> None:
        super().__init__(f"{module} is not installed. Run: pip install 'sb3-td3x[{extra}]'", name=module)


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(error.name, extra) from None
