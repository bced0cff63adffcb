"""Attention's (B, H, T, D) arrays, as its kernels take them: see `kernels/heads.cuh`."""

import ctypes

from fastnn.core import arrays
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import is_aligned
from fastnn.ops.attention import heads_inside


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((f"{axis}_stride", ctypes.c_int64) for axis in ("batch", "head", "row")))


class MaskView(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("sizes", ctypes.c_int32 * 4), ("strides", ctypes.c_int64 * 4))


def unexpanded(mask: DeviceArray) -> DeviceArray:
    """With a size of 1 along each axis that only repeats."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.strides)]


def as_mask_view(mask: DeviceArray) -> MaskView:
    strides = (stride * (size > 1) for size, stride in zip(mask.shape, mask.element_strides, strict=True))
    return MaskView(mask.pointer, mask.shape, tuple(strides))


def as_heads(array: DeviceArray) -> Heads:
    return Heads(array.pointer, *array.element_strides[:3])


def has_vector_rows(array: DeviceArray) -> bool:
    """With unit stride along a head's width, and every row on a 16-byte boundary."""
    *outer, inner = array.element_strides
    rows_fit = all(stride > 0 and stride % 8 == 0 for size, stride in zip(array.shape, outer, strict=False) if size > 1)
    return inner == 1 and is_aligned(array) and rows_fit


def with_vector_rows(array: DeviceArray) -> DeviceArray:
    return array if has_vector_rows(array) else arrays.assign(heads_inside(array, array.shape), array)
