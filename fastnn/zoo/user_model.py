"""A model from the user's own Python file."""

import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from fastnn import nn
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.arguments import parameters_of, require_arguments, typed_arguments
from fastnn.zoo.cards import did_you_mean

_KEY = ("model", "file")
_modules: dict[str, ModuleType] = {}
_last_run: dict[Path, bytes] = {}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", _KEY) from None


def source_of(path: Path) -> bytes:
    """The code that the model was built from, even if the file has been edited since."""
    return _last_run[path] if path in _last_run else _read(path)


def load_file(path: Path) -> ModuleType:
    """Run the file, unless it has been run as it now is."""
    source = _last_run[path] = _read(path)
    name = f"fastnn_model_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name in _modules:
        return _modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UserError(f"{path} is not a Python file: its name must end in .py", _KEY)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for a script, its neighbours can be imported
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise UserError(failure_in(path, error), _KEY) from error
    _modules[name] = module
    return module


def failure_in(path: Path, error: Exception) -> str:
    """The error, with the last line of the user's file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def build_user_model(path: Path, options: dict[str, Any], info: DataInfo) -> nn.Module:
    options = dict(options)
    name = options.pop("class")
    module = load_file(path)
    classes = {
        key: each for key, each in vars(module).items() if isinstance(each, type) and issubclass(each, nn.Module)
    }
    if isinstance(name, str) and name not in classes and isinstance(vars(module).get(name), type):
        raise UserError(
            f"`{name}` is no subclass of fastnn.nn.Module. To port it from PyTorch, import fastnn in place of torch",
            ("model", "class"),
        )
    if not isinstance(name, str) or name not in classes:
        known = f"{path.name} has these subclasses of fastnn.nn.Module: {', '.join(classes) or 'none'}"
        raise UserError(f"there is no class `{name}`.{did_you_mean(str(name), classes)} {known}", ("model", "class"))
    parameters = parameters_of(classes[name])
    if "context" not in parameters and info.input_kind == "tokens":
        options.pop("context", None)  # it is for the data
    offered = {"input_shape": info.input_shape, "outputs": info.outputs, "vocabulary": info.vocabulary}
    from_data = {key: value for key, value in offered.items() if key in parameters}
    arguments = from_data | typed_arguments(classes[name], name, options, ("model",))
    require_arguments(classes[name], name, arguments, ("model",))
    try:
        return classes[name](**arguments)
    except MemoryError:
        raise
    except Exception as error:
        raise UserError(failure_in(path, error), ("model", "class")) from error
