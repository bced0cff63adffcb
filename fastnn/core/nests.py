"""The stored form of tensors, numbers, text and None in any nest of dicts, lists and tuples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn.core.tensor import Tensor

Nest = Any
Layout = dict[str, Any]  # JSON: a nest's kind and content, with a name in the place of each tensor


def taken_apart(nest: Nest) -> tuple[Layout, dict[str, np.ndarray]]:
    """Raises TypeError if the nest holds anything else."""
    values: dict[str, np.ndarray] = {}

    def described(value: Nest, name: str) -> Layout:
        if isinstance(value, Tensor):
            while name in values:
                name += "_"
            values[name] = np.asarray(value.numpy(), order="C")  # safetensors would misread any other layout
            return {"tensor": name}
        if isinstance(value, Mapping):
            if not all(isinstance(key, int | float | str | None) for key in value):
                raise TypeError(f"cannot store {name or 'a dict'}, whose keys are not all numbers or text")
            pairs = [[key, described(each, f"{name}.{key}" if name else str(key))] for key, each in value.items()]
            return {"dict": pairs}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [described(each, f"{name}.{index}") for index, each in enumerate(value)]}
        if not isinstance(value, bool | int | float | str | np.generic | None):
            raise TypeError(f"cannot store a {type(value).__name__}{f' as {name}' if name else ''}")
        return {"value": value.item() if isinstance(value, np.generic) else value}

    return described(nest, ""), values


def put_together(layout: Layout, tensors: Mapping[str, Tensor]) -> Nest:
    ((kind, content),) = layout.items()
    if kind == "dict":
        return {key: put_together(each, tensors) for key, each in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(put_together(each, tensors) for each in content)
    return tensors[content] if kind == "tensor" else content
