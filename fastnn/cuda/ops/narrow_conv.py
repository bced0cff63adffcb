"""Convolution to 64 channels, from rows of 64 values, and its filters' gradient. For Hopper cards."""

import ctypes
import math

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import aligned, blocks_for, launch
from fastnn.cuda.ops.window import sliding
from fastnn.cuda.tensor_map import SPARE_BYTES, is_hopper, tensor_map
from fastnn.ops.window import Window

_CHANNELS = 64
_TILE = (1, 16, 8, _CHANNELS)
_LEAST_FILL = 0.7  # of the tiles; under it, cuDNN is as fast

# For each window and number of channels that is taken, the window that the kernels see. The second is ResNet's stem,
# after `StemForm`: four pixels side by side read as one of 64 channels.
_SAME = Window((3, 3), padding=(1, 1))
_WINDOWS = {(_SAME, 64): _SAME, (Window((4, 4)), 16): Window((4, 1))}


class Tiles(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int32) for name in ("images", "down", "across"))


def _result_shape(images: DeviceArray, window: Window) -> Shape:
    return (len(images), *window.output_size(images.shape[1:3]), _CHANNELS)


def _tile_counts(result: Shape) -> list[int]:
    return list(map(blocks_for, result[:3], _TILE))


def takes(images: DeviceArray, filters: Shape, window: Window) -> bool:
    channels, result = images.shape[3], _result_shape(images, window)
    return (
        is_hopper(images)
        and images.dtype in dtypes.HALVES
        and (window, channels) in _WINDOWS
        and filters == (_CHANNELS, *window.size, channels)
        and 0 < _LEAST_FILL * math.prod(_tile_counts(result)) * math.prod(_TILE) <= math.prod(result)
    )


def _blocks(tiled: DeviceArray, resident: int) -> int:
    return min(math.prod(_tile_counts(tiled.shape)), resident * tiled.backend.runtime.multiprocessors)


def _launch(images: DeviceArray, tiled: DeviceArray, other: DeviceArray, window: Window, grad_filters: bool) -> None:
    images, window = aligned(images), _WINDOWS[window, images.shape[3]]
    rows = images.with_layout((*images.shape[:2], *tiled.shape[2:]), images.strides)
    framed = (1, _TILE[1] + window.size[0] - 1, _TILE[2] + window.size[1] - 1, _CHANNELS)
    framed_bytes, tile_bytes = (arrays.round_up(2 * math.prod(box), 1024) for box in (framed, _TILE))
    launch(
        "narrow_conv.narrow_filter_gradient" if grad_filters else "narrow_conv.narrow_convolution",
        [images.dtype, sliding(window)],
        len(other) if grad_filters else _blocks(tiled, resident=2),
        128 * window.size[0] if grad_filters else 128,
        *(tensor_map(rows, framed), tensor_map(tiled, _TILE), other, Tiles(*_tile_counts(tiled.shape))),
        touched=[images, tiled],
        shared_bytes=SPARE_BYTES + (4 * (framed_bytes + tile_bytes) if grad_filters else 3 * framed_bytes + tile_bytes),
        flops=2 * tiled.size * window.taps * _CHANNELS,
    )


def convolve(images: DeviceArray, filters: DeviceArray, window: Window) -> DeviceArray:
    result = arrays.empty(images, _result_shape(images, window))
    _launch(images, result, aligned(filters), window, grad_filters=False)
    return result


def filter_gradient(g: DeviceArray, images: DeviceArray, window: Window, shape: Shape) -> DeviceArray:
    parts = arrays.empty(g, (_blocks(g, resident=1), *shape), dtypes.float32)
    _launch(images, aligned(g), parts, window, grad_filters=True)
    return parts
