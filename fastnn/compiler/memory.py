"""Arrays as stretches of memory, the same for NumPy's and for a device's."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastnn.core.backend import Array, Shape, address_of
from fastnn.core.dtypes import DType
from fastnn.core.strided import StridedArray

ARRAYS: tuple[type[Any], ...] = (np.ndarray, StridedArray)


class Layout(NamedTuple):
    """All that compiled code assumes of an array. Strides are in elements."""

    shape: Shape
    strides: Shape
    dtype: DType
    misalignment: int  # bytes past a 16-byte boundary

    @property
    def extent(self) -> tuple[int, int]:
        """Where the first element is in the stretch that the array covers, and that stretch's size."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return (0, 0) if 0 in self.shape else (-sum(min(each, 0) for each in reaches), 1 + sum(map(abs, reaches)))


def owner_of(array: Array) -> object:
    """Arrays with different owners do not overlap."""
    owner: object = array.owner if isinstance(array, StridedArray) else array
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return owner


def layout_of(array: Array) -> Layout:
    itemsize = array.dtype.itemsize
    strides = tuple(stride // itemsize * (size > 1) for size, stride in zip(array.shape, array.strides, strict=True))
    return Layout(array.shape, strides, array.dtype, address_of(array) % 16)


def flattened(array: Array, offset: int, size: int) -> Array:
    """The `size` elements of memory among which `array` starts at `offset`."""
    itemsize = array.dtype.itemsize
    if isinstance(array, StridedArray):
        return array.with_layout((size,), (itemsize,), -offset * itemsize)
    assert isinstance(array, np.ndarray)
    if array.flags.c_contiguous and array.size == size:
        return array.reshape(-1)
    return as_strided(as_strided(array, (offset + 1,), (-itemsize,))[offset:], (size,), (itemsize,))


def viewed(flat: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    itemsize = flat.dtype.itemsize
    in_bytes = [stride * itemsize for stride in strides]
    if isinstance(flat, StridedArray):
        return flat.with_layout(shape, in_bytes, offset * itemsize)
    assert isinstance(flat, np.ndarray)
    if not flat.size:
        return flat.reshape(shape)
    view: np.ndarray = np.ndarray(shape, flat.dtype, flat, offset * itemsize, in_bytes)
    return view


def reinterpreted(flat: Array, skipped: int, size: int, dtype: DType) -> Array:
    """`size` elements of another type, from `skipped` bytes on. They may reach past `flat`, within its owner."""
    if isinstance(flat, StridedArray):
        return type(flat)(flat.backend, flat.owner, flat.pointer + skipped, (size,), dtype)
    assert isinstance(flat, np.ndarray)
    return as_strided(flat.view(np.uint8), (skipped + size * dtype.itemsize,), (1,))[skipped:].view(dtype)
