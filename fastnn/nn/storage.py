"""Saving and loading a plain loop's state, as safetensors."""

import json
import os
from pathlib import Path

from fastnn.core import dtypes
from fastnn.core.nests import Nest, put_together, taken_apart
from fastnn.core.tensor import tensor
from fastnn.files import atomic

_VERSION = 1
_LAYOUT_KEY = "fastnn.save"


def save(obj: Nest, f: str | os.PathLike[str]) -> None:
    """Write tensors, numbers, text and None, in any nest of dicts and lists. A failed save leaves `f` as it was."""
    from safetensors.numpy import save_file

    try:
        root, values = taken_apart(obj)
    except TypeError as error:
        raise TypeError(f"fastnn.save {error}: for a model, save its state_dict()") from None
    layout = json.dumps({"version": _VERSION, "root": root})
    with atomic(Path(f)) as partial:
        save_file(values, partial, {_LAYOUT_KEY: layout})


def load(f: str | os.PathLike[str], map_location: str | None = "cpu", *, weights_only: bool = True) -> Nest:
    """What `save` wrote, or the tensors of any safetensors file by name. On the CPU, 16-bit floats are widened.

    It never runs a file's code, whatever `weights_only` says.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(f, "numpy") as file:
            names, layout = file.keys(), (file.metadata() or {}).get(_LAYOUT_KEY)
            values = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{f} is not a whole safetensors file; pickles are never read ({error})") from None
    widened = dtypes.HALVES if map_location in ("cpu", None) else ()
    tensors = {
        name: tensor(each, dtypes.float32 if each.dtype in widened else None, map_location)
        for name, each in values.items()
    }
    if layout is None:
        return tensors
    if (stored := json.loads(layout))["version"] > _VERSION:
        raise ValueError(f"{f} was saved by a newer fastnn: upgrade to read it")
    return put_together(stored["root"], tensors)
