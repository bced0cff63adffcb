from dataclasses import astuple

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import THREADS, blocks_for, launch, launch_flat, vector_width
from fastnn.cuda.ops.window import sizes_for, sliding
from fastnn.ops import depthwise
from fastnn.ops.window import Window

_MOST_TAPS = 9  # whose sums a thread can keep in registers
_MOST_CHANNELS = 4  # for a thread: with 8, too few threads fit in the registers
_STRIP, _SUMMING_STRIP = 7, 2  # pixels, at most
_SUMMING_BLOCKS = 3  # a multiprocessor, as in the launch bounds of `correlate_channels`


def _vector(channels: int, *operands: DeviceArray | None) -> int:
    return min(vector_width(channels, *operands), _MOST_CHANNELS)


def _strip(height: int, most: int) -> int:
    """The height of strips that cover an image with little to spare."""
    return blocks_for(height, blocks_for(height, most))


def _lies_flat(images: Shape, window: Window) -> bool:
    """Strips run down the image, so the one row of a 1-D convolution is stood upright."""
    return images[1] == window.size[0] == window.dilation[1] == 1 < images[2] and not window.padding[0]


def _turned(window: Window) -> Window:
    return Window(*(pair[::-1] for pair in astuple(window)))


def _geometry(window: Window, images: Shape) -> list[str]:
    sizes = sizes_for(window, images)
    return [
        sliding(window),
        f"Images<{sizes.height}, {sizes.width}, {sizes.out_height}, {sizes.out_width}, {images[3]}>",
    ]


@depthwise.filter_channels.cuda
def filter_channels(images: DeviceArray, filters: DeviceArray, bias: DeviceArray | None, window: Window) -> DeviceArray:
    if _lies_flat(images.shape, window):
        return filter_channels(images.swapaxes(1, 2), filters, bias, _turned(window)).swapaxes(1, 2)
    sizes, channels = sizes_for(window, images.shape), images.shape[3]
    result = arrays.empty(images, (len(images), sizes.out_height, sizes.out_width, channels))
    bias = None if bias is None else arrays.contiguous(bias)
    vector, strip = _vector(channels, images, filters, bias), _strip(sizes.out_height, _STRIP)
    threads = len(images) * blocks_for(sizes.out_height, strip) * sizes.out_width * channels // vector
    template = [images.dtype, vector, *_geometry(window, images.shape), strip]
    launch_flat("depthwise.filter_channels", template, threads, images, filters, bias, result, threads)
    return result


@depthwise.unfilter_channels.cuda
def unfilter_channels(g: DeviceArray, filters: DeviceArray, window: Window, shape: Shape) -> DeviceArray:
    (count, height, width, channels), stride = shape, window.stride[0]
    if _lies_flat(shape, window):
        return unfilter_channels(g.swapaxes(1, 2), filters, _turned(window), (count, width, 1, channels)).swapaxes(1, 2)
    vector, strip = _vector(channels, g, filters), _strip(blocks_for(height, stride), _STRIP)
    result, strips = arrays.empty(g, shape), blocks_for(height, strip * stride) * stride
    threads = count * strips * width * channels // vector
    template = [g.dtype, vector, *_geometry(window, shape), strip]
    launch_flat("depthwise.unfilter_channels", template, threads, g, filters, result, threads)
    return result


@depthwise.correlate_channels.cuda
def correlate_channels(g: DeviceArray, images: DeviceArray, window: Window) -> DeviceArray:
    if _lies_flat(images.shape, window):
        return correlate_channels(g.swapaxes(1, 2), images.swapaxes(1, 2), _turned(window))
    count, height, width, channels = g.shape
    vector, strip = _vector(channels, g, images), _strip(height, _SUMMING_STRIP)
    if window.size[0] > _MOST_TAPS:  # the registers go to one channel's sums, and to a strip that reuses its loads
        vector, strip = 1, _strip(height, _STRIP)
    columns = window.size[1] if window.taps <= _MOST_TAPS else 1
    strips, runs, layers = count * blocks_for(height, strip) * width, channels // vector, window.size[1] // columns
    # Arithmetic counts here, so no lane may idle: a block's width divides the channels.
    across = next((lanes for lanes in (16, 8, 4) if runs % lanes == 0), 8)
    tiles, down = blocks_for(runs, across), THREADS // across
    blocks = _SUMMING_BLOCKS * g.backend.runtime.multiprocessors // (tiles * layers)
    grid = (tiles, max(1, min(blocks, blocks_for(strips, down))), layers)
    parts = arrays.empty(g, (grid[1], window.taps, channels), dtypes.accumulator(g.dtype))
    template = [g.dtype, vector, *_geometry(window, images.shape), strip, columns]
    launch("depthwise.correlate_channels", template, grid, (across, down), g, images, parts, strips)
    return parts
