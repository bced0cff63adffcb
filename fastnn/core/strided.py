"""An array that is only a pointer, a shape and strides. It makes views, and computes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from fastnn.core.dtypes import DType

if TYPE_CHECKING:
    from fastnn.core.backend import Array, Backend, Shape, Subscript

_GHOST_ADDRESS = 1 << 46


@dataclass(eq=False)
class Slot:
    """Owns the arrays that stand in for real ones while kernel calls are recorded. Its address is made up."""

    address: int
    size: int
    dtype: DType

    def offset_of(self, array: Array) -> int:
        return (cast(StridedArray, array).pointer - self.address) // self.dtype.itemsize


class StridedArray:
    __slots__ = ("backend", "dtype", "owner", "pointer", "shape", "strides")

    def __init__(
        self, backend: Backend, owner: object, pointer: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        self.backend, self.owner, self.pointer, self.shape, self.dtype = backend, owner, pointer, shape, dtype
        if strides is None:
            strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.strides = strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def element_strides(self) -> Shape:
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"StridedArray({self.shape}, {self.dtype}, {self.backend.device})"

    def with_layout(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        """Another view of the same memory. Strides and offset are in bytes."""
        return type(self)(self.backend, self.owner, self.pointer + offset, tuple(shape), self.dtype, tuple(strides))

    def _viewed(self, view: Callable[[np.ndarray], np.ndarray]) -> Self:
        """NumPy works out the new layout, on an array at an address that it never reads."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.dtype.itemsize}"}
        ghost = SimpleNamespace(__array_interface__={**interface, "data": (_GHOST_ADDRESS, True), "version": 3})
        result = view(np.asarray(ghost))
        offset = result.__array_interface__["data"][0] - _GHOST_ADDRESS if result.size else 0
        return self.with_layout(result.shape, result.strides, offset)

    def reshape(self, shape: int | Sequence[int], *more: int, copy: bool = False) -> Self:
        """Raises ValueError where NumPy would copy; `arrays.reshape` copies then."""
        sizes = (shape, *more) if isinstance(shape, int) else tuple(shape)
        return self._viewed(lambda ghost: ghost.reshape(sizes, copy=False))

    def __getitem__(self, index: Subscript | tuple[Subscript, ...]) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or isinstance(part, int | slice | np.integer) for part in parts):
            raise TypeError("a GPU array, or a recorded one, takes only integers, slices, None and ... as indices")
        return self._viewed(lambda ghost: ghost[parts if ... in parts else (*parts, ...)])

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        return self._viewed(lambda ghost: np.broadcast_to(ghost, shape))

    def transpose(self, order: int | Sequence[int] = (), /, *more: int) -> Self:
        axes = (order, *more) if isinstance(order, int | np.integer) else order
        return self.with_layout([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def swapaxes(self, first: int, second: int) -> Self:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    @property
    def T(self) -> Self:
        return self.transpose(range(self.ndim)[::-1])
