"""Where a tensor lies: its device, and PyTorch's names for layouts."""

from __future__ import annotations

import enum
from typing import Self

import numpy as np

from fastnn.core.backend import get_backend
from fastnn.core.dtypes import DType, DTypeLike
from fastnn.core.methods import TensorMethods


class Device(str):
    """A device's name, `cpu` or `cuda:N`, with the attributes of PyTorch's. `cuda` stands for the selected GPU."""

    __slots__ = ()

    def __new__(cls, name: str | int, index: int | None = None) -> Self:
        name = f"cuda:{name}" if isinstance(name, int) else name if index is None else f"{name}:{index}"
        return super().__new__(cls, get_backend("cpu" if name == "cpu:0" else name).device)

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return None if self == "cpu" else int(self.partition(":")[2])


class MemoryFormat(enum.Enum):
    """A layout changes no result. Images are channels-last wherever that is faster, so asking for one does nothing."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()
    preserve_format = enum.auto()


def placement(first: TensorMethods | int | DTypeLike, dtype: DTypeLike) -> tuple[str | None, DType | None]:
    """The device and the dtype that the arguments of `to` name."""
    if isinstance(first, TensorMethods):
        return first.device, first.dtype
    if first is None or isinstance(first, str | int):
        return f"cuda:{first}" if isinstance(first, int) else first, None if dtype is None else np.dtype(dtype)
    return None, np.dtype(first)
