from typing import Any

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Shape
from fastnn.cuda.launch import launch, launch_flat, vector_width
from fastnn.cuda.ops.window import sizes_for, sliding
from fastnn.cuda.tiling import summing_columns
from fastnn.ops import depthwise
from fastnn.ops.window import Window

_MOST_TAPS = 9  # whose sums, for 8 channels each, a thread can keep in registers


@depthwise.filter_channels.cuda
def filter_channels(images: Any, filters: Any, bias: Any, window: Window) -> Any:
    sizes, channels = sizes_for(window, images.shape), images.shape[3]
    result = arrays.empty(images, (len(images), sizes.out_height, sizes.out_width, channels))
    bias = None if bias is None else arrays.contiguous(bias)
    vector = vector_width(channels, images, filters, bias)
    template, threads = [images.dtype, vector, sliding(window)], result.size // vector
    launch_flat("depthwise.filter_channels", template, threads, images, filters, bias, result, sizes, threads, channels)
    return result


@depthwise.unfilter_channels.cuda
def unfilter_channels(g: Any, filters: Any, window: Window, shape: Shape) -> Any:
    result, sizes, vector = arrays.empty(g, shape), sizes_for(window, shape), vector_width(shape[3], g, filters)
    template, threads = [g.dtype, vector, sliding(window)], result.size // vector
    launch_flat("depthwise.unfilter_channels", template, threads, g, filters, result, sizes, threads, shape[3])
    return result


@depthwise.correlate_channels.cuda
def correlate_channels(g: Any, images: Any, window: Window) -> Any:
    channels = g.shape[3]
    pixels, vector = g.size // channels, vector_width(channels, g, images)
    taps = max(count for count in range(1, _MOST_TAPS + 1) if window.taps % count == 0)
    tiles = summing_columns(g, pixels, channels // vector)
    parts = arrays.empty(g, (tiles.parts, window.taps, channels), dtypes.accumulator(g.dtype))
    template, grid = [g.dtype, vector, sliding(window), taps], (*tiles.grid, window.taps // taps)
    sizes = sizes_for(window, images.shape)
    launch("depthwise.correlate_channels", template, grid, tiles.block, g, images, parts, sizes, pixels, channels)
    return parts
