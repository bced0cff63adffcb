"""Saving and loading a plain loop's state, as safetensors."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, tensor
from fastnn.files import atomic

_VERSION = 1
_LAYOUT_KEY = "fastnn.save"


def save(obj: Any, f: str | os.PathLike[str]) -> None:
    """Write tensors, numbers, text and None, in any nest of dicts and lists. A failed save leaves `f` as it was."""
    from safetensors.numpy import save_file

    values: dict[str, np.ndarray] = {}

    def described(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            while name in values:
                name += "_"
            values[name] = np.asarray(value.numpy(), order="C")  # safetensors would misread any other layout
            return {"tensor": name}
        if isinstance(value, Mapping):
            pairs = [[key, described(each, f"{name}.{key}" if name else str(key))] for key, each in value.items()]
            return {"dict": pairs}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [described(each, f"{name}.{index}") for index, each in enumerate(value)]}
        if not isinstance(value, bool | int | float | str | np.generic | None):
            raise TypeError(f"fastnn.save cannot store a {type(value).__name__}: for a model, save its state_dict()")
        return {"value": value.item() if isinstance(value, np.generic) else value}

    layout = json.dumps({"version": _VERSION, "root": described(obj, "")})
    with atomic(Path(f)) as partial:
        save_file(values, partial, {_LAYOUT_KEY: layout})


def load(f: str | os.PathLike[str], map_location: str = "cpu", *, weights_only: bool = True) -> Any:
    """What `save` wrote, or the tensors of any safetensors file by name. On the CPU, 16-bit floats are widened."""
    from safetensors import SafetensorError, safe_open

    if not weights_only:
        raise NotImplementedError("load never runs a file's code: leave out `weights_only=False`")
    try:
        with safe_open(f, "numpy") as file:
            names, layout = file.keys(), (file.metadata() or {}).get(_LAYOUT_KEY)
            values = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{f} is not a whole safetensors file; pickles are never read ({error})") from None
    widened = dtypes.HALVES if map_location == "cpu" else ()
    tensors = {
        name: tensor(each, dtypes.float32 if each.dtype in widened else None, map_location)
        for name, each in values.items()
    }

    def restored(description: dict[str, Any]) -> Any:
        ((kind, content),) = description.items()
        if kind == "dict":
            return {key: restored(each) for key, each in content}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(restored, content))
        return tensors[content] if kind == "tensor" else content

    if layout is None:
        return tensors
    if (stored := json.loads(layout))["version"] > _VERSION:
        raise ValueError(f"{f} was saved by a newer fastnn: upgrade to read it")
    return restored(stored["root"])
