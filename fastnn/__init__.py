"""fastnn: train CNNs and transformers from a short YAML file, or from Python with PyTorch's names.

The names are in namespace.py, which is loaded on first use: `fastnn --help` needs neither NumPy nor the ops.
"""

import importlib as _importlib
import importlib.util as _util
import typing as _typing

if _typing.TYPE_CHECKING:
    from fastnn.namespace import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> _typing.Any:
    if name.isidentifier() and not name.startswith("_") and _util.find_spec(f"fastnn.{name}"):
        return _importlib.import_module(f"fastnn.{name}")
    globals()[name] = found = getattr(_importlib.import_module("fastnn.namespace"), name)
    return found


def __dir__() -> list[str]:
    return ["__version__", *(name for name in dir(_importlib.import_module("fastnn.namespace")) if name[0] != "_")]
