"""The filters' gradient of a convolution from 64 channels to 64, on frames. For Hopper cards."""

import ctypes
import math

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import aligned, launch
from fastnn.cuda.ops.frames import CHANNELS, TILE, Frames
from fastnn.cuda.ops.window import sliding
from fastnn.cuda.tensor_map import SPARE_BYTES, tensor_map


class Tiles(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int32) for name in ("images", "down", "across"))


def takes(frames: Frames, filters: int) -> bool:
    """A warpgroup holds the sums of a row of taps in its registers."""
    return filters == frames.images.shape[3] == CHANNELS and frames.window.size in ((3, 3), (4, 1))


def filter_gradient(g: DeviceArray, frames: Frames, shape: Shape) -> DeviceArray:
    g, (images, window) = aligned(g), frames
    blocks = min(math.prod(frames.tile_counts), g.backend.runtime.multiprocessors)
    parts = arrays.empty(g, (blocks, *shape), dtypes.float32)
    launch(
        "narrow_conv.narrow_filter_gradient",
        [images.dtype, sliding(window)],
        blocks,
        128 * window.size[0],
        *(tensor_map(images, frames.box), tensor_map(g, TILE), parts, Tiles(*frames.tile_counts)),
        touched=[images, g],
        shared_bytes=SPARE_BYTES + 4 * (frames.room + 2 * math.prod(TILE)),
        flops=2 * g.size * window.taps * CHANNELS,
    )
    return parts
