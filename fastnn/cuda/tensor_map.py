"""Arrays as Hopper's TMA takes them: see `kernels/hopper.cuh`."""

import ctypes

from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray

SPARE_BYTES = 1024 + 128  # of shared memory: room to align the boxes, and barriers


class TensorMap(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


def is_hopper(like: DeviceArray) -> bool:
    return like.backend.runtime.generation.capability == 90


def tensor_map(array: DeviceArray, box: Shape) -> TensorMap:
    """For 16-bit values whose rows are contiguous, and start on 16-byte boundaries."""
    # An axis of one element may have any stride in a view, but the driver checks it.
    strides = [stride if size > 1 else 16 for size, stride in zip(array.shape, array.strides[:-1], strict=False)]
    return TensorMap.from_buffer_copy(array.backend.runtime.tensor_map(array.pointer, array.shape, strides, box))
