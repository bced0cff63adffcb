"""A model's weights, from wherever they are on the host straight to where and how they are used."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from fastnn import nn
from fastnn.compiler.memory import owner_of
from fastnn.core import arrays, dtypes
from fastnn.core.backend import Array, Backend, get_backend, memory_order
from fastnn.core.tensor import Tensor
from fastnn.nn.init import Deferred


@dataclass(frozen=True)
class Placement:
    """With `half`, a frozen weight is held in that type alone. One that trains is float32, as norms always are."""

    backend: Backend = field(default_factory=lambda: get_backend("cpu"))
    half: dtypes.DType | None = None
    trains: bool = True  # otherwise every weight counts as frozen

    def dtype_of(self, tensor: Tensor) -> dtypes.DType:
        frozen = isinstance(tensor, nn.Parameter) and not (self.trains and tensor.requires_grad)
        narrows = frozen and tensor.dtype == dtypes.float32 and getattr(tensor, "role", None) != "norm"
        return self.half if self.half and narrows else tensor.dtype


class MisfitError(ValueError):
    """Stored weights are not those of the model."""


def by_tensor(
    model: nn.Module, weights: Mapping[str, np.ndarray], others: Collection[Tensor]
) -> dict[Tensor, np.ndarray]:
    """With `others`, `weights` must make up the whole model. One name is enough for a tied parameter."""
    own = model.state_dict()
    given = {own[name]: values for name, values in weights.items() if name in own}
    missing = [name for name, tensor in own.items() if tensor not in given and tensor not in others]
    if (unexpected := [name for name in weights if name not in own]) or missing:
        raise MisfitError(f"missing {missing}, unexpected {unexpected}")
    for name, values in weights.items():
        if values.shape != own[name].shape:
            raise MisfitError(f"{name} has shape {values.shape} in the weights and {own[name].shape} in the model")
    return given


def place(
    model: nn.Module, given: Mapping[Tensor, np.ndarray], initialisers: Sequence[Deferred], placement: Placement
) -> None:
    """Fill a model that was built with its `initialisers` deferred: only those run that `given` leaves work for.

    Weights go one at a time, so the host never holds a float32 copy of the model.
    """
    replaced = {id(owner_of(tensor.array)) for tensor in given}
    for array, initialise in initialisers:
        if id(owner_of(array)) not in replaced:
            initialise()
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_cuda:  # the user's own constructor put it there
            tensor.array = tensor.numpy()
        blank = cast(np.ndarray, tensor.array)
        values, dtype = given.get(tensor, blank), placement.dtype_of(tensor)
        rounded = dtype not in (tensor.dtype, values.dtype)
        if rounded and placement.trains and isinstance(tensor, nn.Parameter) and not tensor.in_base:
            tensor.original = np.array(values)
        tensor.array = _placed(values, blank, placement.backend, dtype)
        tensor.grad = tensor.half_copy = tensor.grad_buffer = None


def _placed(values: np.ndarray, blank: np.ndarray, backend: Backend, dtype: dtypes.DType) -> Array:
    """Laid out in memory as `blank` is."""
    if backend.device == "cpu":
        if values is not blank:
            blank[...] = values
        return blank
    uploaded, order = backend.upload(values), memory_order(blank)
    if (uploaded.dtype, memory_order(uploaded)) == (dtype, order):
        return uploaded
    return arrays.assign(arrays.empty_in_order(uploaded, blank.shape, order, dtype), uploaded)
