"""A `Window`, as `kernels/window.cuh` takes it."""

import ctypes
from collections.abc import Sequence

from fastnn.errors import ShapeError
from fastnn.ops.window import Window


class Sizes(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int32) for name in ("height", "width", "out_height", "out_width"))


def sliding(window: Window) -> str:
    axes = zip(window.size, window.stride, window.padding, window.dilation, strict=True)
    return f"Window<{', '.join('Axis<{}, {}, {}, {}>'.format(*axis) for axis in axes)}>"


def sizes_for(window: Window, images: Sequence[int]) -> Sizes:
    """For channels-last images of this shape."""
    output = window.output_size(images[1:3])
    count_pixels(images[0], *images[1:3])
    count_pixels(images[0], *output)
    return Sizes(*images[1:3], *output)


def count_pixels(count: int, height: int, width: int) -> int:
    if count * height * width >= 2**31:
        raise ShapeError(f"{count} images of {height}×{width} are over 2³¹ pixels at once: use a smaller batch")
    return count * height * width
