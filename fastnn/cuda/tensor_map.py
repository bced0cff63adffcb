"""Arrays as Hopper's TMA takes them: see `kernels/hopper.cuh`."""

import ctypes

from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray
from fastnn.ops.window import Window

SPARE_BYTES = 1024 + 128  # of shared memory: room to align the boxes, and barriers
_LEAST_IM2COL_BYTES = 128 << 10  # drivers up to 13.1 describe smaller arrays wrongly


class TensorMap(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


def is_hopper(like: DeviceArray) -> bool:
    return like.backend.runtime.generation.capability == 90


def _strides(array: DeviceArray) -> list[int]:
    # An axis of one element may have any stride in a view, but the driver checks it.
    return [stride if size > 1 else 16 for size, stride in zip(array.shape, array.strides[:-1], strict=False)]


def tensor_map(array: DeviceArray, box: Shape) -> TensorMap:
    """For 16-bit values whose rows are contiguous, and start on 16-byte boundaries."""
    described = array.backend.runtime.tensor_map(array.pointer, array.shape, _strides(array), box)
    return TensorMap.from_buffer_copy(described)


def _margins(window: Window) -> tuple[list[int], list[int]]:
    """How far a patch's first tap lies past the image's first pixel at least, and past its last pixel at most."""
    axes = zip(window.size, window.padding, window.dilation, strict=True)
    return [-padding for padding in window.padding], [padding - (size - 1) * gap for size, padding, gap in axes]


def fits_im2col(images: DeviceArray, window: Window) -> bool:
    lower, upper = _margins(window)
    in_range = max(map(abs, (*lower, *upper))) < 128 and max(window.stride) <= 8
    return in_range and images.nbytes >= _LEAST_IM2COL_BYTES


def im2col_map(images: DeviceArray, window: Window, pixels: int) -> TensorMap:
    """A box is 64 channels at one tap of each of `pixels` patches in a row. Images are channels-last."""
    walk = (*_margins(window), window.stride, pixels)
    described = images.backend.runtime.im2col_map(images.pointer, images.shape, _strides(images), *walk)
    return TensorMap.from_buffer_copy(described)
