"""Convolutions whose tiles TMA loads once for all their taps: see `kernels/frames.cuh`."""

import math
from typing import NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import blocks_for
from fastnn.cuda.tensor_map import is_hopper
from fastnn.ops.window import Window

CHANNELS = 64  # of a frame, and the most filters
TILE = (1, 16, 8, CHANNELS)
_LEAST_FILL = 0.7  # of the tiles; under it, cuDNN is as fast
_MOST_BYTES = 192 << 10  # of shared memory, for the filters and two frames


class Frames(NamedTuple):
    images: DeviceArray
    window: Window

    @property
    def box(self) -> Shape:
        return (1, TILE[1] + self.window.size[0] - 1, TILE[2] + self.window.size[1] - 1, CHANNELS)

    @property
    def room(self) -> int:
        """The bytes of one in shared memory."""
        return arrays.round_up(2 * math.prod(self.box), 1024)

    @property
    def filter_bytes(self) -> int:
        return self.window.taps * arrays.round_up(self.images.shape[3], CHANNELS) * CHANNELS * 2

    @property
    def results(self) -> Shape:
        return (len(self.images), *self.window.output_size(self.images.shape[1:3]))

    @property
    def tile_counts(self) -> list[int]:
        return list(map(blocks_for, self.results, TILE))


def frames_of(images: DeviceArray, filters: int, window: Window) -> Frames | None:
    """If they suit it. The images are contiguous."""
    count, height, width, channels = images.shape
    if window.size[1] * channels == CHANNELS and not window.padding[1] and window.dilation[1] == 1:
        # As in ResNet's stem after `StemForm`: a row of taps reads as one pixel, which overlaps the next.
        images = images.with_layout((count, height, width - window.size[1] + 1, CHANNELS), images.strides)
        window = Window((window.size[0], 1), window.stride, window.padding, window.dilation)
    frames = Frames(images, window)
    suits = (
        is_hopper(images)
        and images.dtype in dtypes.HALVES
        and window.stride == window.dilation == (1, 1)
        and window.taps > 1
        and filters <= CHANNELS
        and filters % 8 == images.shape[3] % CHANNELS == 0
        and frames.filter_bytes + 2 * frames.room <= _MOST_BYTES
        and 0 < _LEAST_FILL * math.prod(frames.tile_counts) * math.prod(TILE[:3]) <= math.prod(frames.results)
    )
    return frames if suits else None
