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
_TALL, _WIDE = 16, 8  # a tile's pixels
_LEAST_FILL = 0.7  # of the tiles; under it, cuDNN is as fast
_MOST_BYTES = 192 << 10  # of shared memory, for the filters and two frames


class Frames(NamedTuple):
    images: DeviceArray
    window: Window
    lines: int = _TALL

    @property
    def tile(self) -> Shape:
        return (1, self.lines, _WIDE, CHANNELS)

    @property
    def box(self) -> Shape:
        return (1, self.lines + self.window.size[0] - 1, _WIDE + self.window.size[1] - 1, CHANNELS)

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
        return list(map(blocks_for, self.results, self.tile))


def _framed(images: DeviceArray, window: Window) -> Frames | None:
    count, height, width, channels = images.shape
    if window.size[1] * channels == CHANNELS and not window.padding[1] and window.dilation[1] == 1:
        # As in ResNet's stem after `StemForm`: a row of taps reads as one pixel, which overlaps the next.
        images = images.with_layout((count, height, width - window.size[1] + 1, CHANNELS), images.strides)
        window = Window((window.size[0], 1), window.stride, window.padding, window.dilation)
    is_dense = window.stride == window.dilation == (1, 1) and window.taps > 1 and images.shape[3] % CHANNELS == 0
    return Frames(images, window) if is_dense and is_hopper(images) and images.dtype in dtypes.HALVES else None


def frames_of(images: DeviceArray, filters: int, window: Window) -> Frames | None:
    """For the forward pass, if they suit it. The images are contiguous."""
    frames = _framed(images, window)
    suits = (
        frames
        and filters <= CHANNELS
        and filters % 8 == 0
        and frames.filter_bytes + 2 * frames.room <= _MOST_BYTES
        and 0 < _LEAST_FILL * math.prod(frames.tile_counts) * _TALL * _WIDE <= math.prod(frames.results)
    )
    return frames if suits else None


def frames_for_gradient(images: DeviceArray, window: Window) -> Frames | None:
    """For the filters' gradient, whose sums must fit in registers. Its tiles are as tall as wastes the fewest lines."""
    frames = _framed(images, window)
    if not frames or frames.window.taps > 9 or frames.window.size[0] > 4 or frames.window.size[1] > 3:
        return None
    return frames._replace(lines=min(range(_TALL, 7, -2), key=lambda lines: arrays.round_up(frames.results[1], lines)))
