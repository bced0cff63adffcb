"""A `Window`, as `kernels/window.cuh` takes it."""

import ctypes
from collections.abc import Sequence

from fastnn.cuda.launch import blocks_for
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


def count_cells(window: Window, images: Sequence[int]) -> int:
    """Of channels-last images, as `Cells` in `kernels/pool.cuh` cuts them."""
    sides = [stride if stride <= 2 else 1 for stride in window.stride]
    down, across = (blocks_for(images[1 + axis] + window.padding[axis], sides[axis]) for axis in (0, 1))
    return count_pixels(images[0], down, across)
