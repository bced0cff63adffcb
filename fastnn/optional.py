"""Packages that only some features need."""

import importlib
from types import ModuleType

from fastnn.errors import UserError


def require(module: str, feature: str, extra: str = "all") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise UserError(
            f"{feature} needs {package}: run `pip install {package}`, or install the `{extra}` extra"
        ) from None
