"""A dropout mask, as kernels that apply one on the way take it."""

import ctypes

from fastnn.cuda.array import DeviceArray
from fastnn.ops import dropout


class Mask(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_void_p),
        ("site", ctypes.c_int64),
        ("first", ctypes.c_int64),
        ("scale", ctypes.c_double),
        ("threshold", ctypes.c_uint32),
    )


def in_kernel(mask: dropout.Mask[DeviceArray] | None) -> Mask:
    if mask is None:
        return Mask()
    return Mask(mask.noise.key.pointer, mask.noise.site, mask.noise.first, mask.scale, round(mask.p * 2**24))
