"""Depthwise convolution: one filter for each channel. It has no sum long enough for a GEMM, so it has its own kernels.

Images are (N, H, W, C), and filters (taps, C).
"""

import math
from collections.abc import Iterator

import numpy as np

from fastnn.core import arrays
from fastnn.core.arrays import channels_first, channels_last
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel, Shape
from fastnn.core.blocks import BLOCK, blocks
from fastnn.core.cases import Case, image
from fastnn.core.op import Spec, register
from fastnn.ops.conv import Conv2d
from fastnn.ops.window import Window


def _in_cached_parts(*batches: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """NumPy passes over the images once for each tap, so it takes as few at a time as fit in the cache."""
    images = max(1, BLOCK // math.prod(batches[0].shape[1:]))
    return (tuple(batch[part] for batch in batches) for part in blocks(len(batches[0]), block=images))


def _along_rows(filters: np.ndarray, width: int) -> np.ndarray:
    """Repeated for each pixel of a row, so that NumPy takes the whole row as one run."""
    return np.repeat(filters[:, None], width, 1)


@Kernel
def filter_channels(images: np.ndarray, filters: np.ndarray, bias: np.ndarray | None, window: Window) -> np.ndarray:
    shape = (len(images), *window.output_size(images.shape[1:3]), images.shape[3])
    result, rows = np.full(shape, 0 if bias is None else bias, images.dtype), _along_rows(filters, shape[2])
    for part, total in _in_cached_parts(images, result):
        for pixels, weights in zip(window.tap_views(window.pad(part)), rows, strict=True):
            total += pixels * weights
    return result


@Kernel
def unfilter_channels(g: np.ndarray, filters: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    """The gradient of images of `shape`."""
    result, rows = np.empty(shape, g.dtype), _along_rows(filters, g.shape[2])
    for total, part in _in_cached_parts(result, g):
        framed = window.frame(total.shape, g.dtype)
        for pixels, weights in zip(window.tap_views(framed), rows, strict=True):
            pixels += part * weights
        total[...] = window.unpad(framed)
    return result


@Kernel
def correlate_channels(g: np.ndarray, images: np.ndarray, window: Window) -> np.ndarray:
    """(parts, taps, C): terms that add up to the filters' gradient."""
    sums = np.zeros((g.shape[2], window.taps, g.shape[3]), g.dtype)
    for part, slopes in _in_cached_parts(images, g):
        for tap, pixels in enumerate(window.tap_views(window.pad(part))):
            sums[:, tap] += np.einsum("nhwc,nhwc->wc", slopes, pixels)
    return sums


@register
class DepthwiseConv2d(Conv2d):
    name = "depthwise_conv2d"

    def infer(self, x: Spec, weight: Spec, bias: Spec | None) -> Spec:
        self.require(weight.shape[:2] == (self.groups, 1), f"{weight.shape} is not one filter for each channel")
        return super().infer(x, weight, bias)

    def forward(self, ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
        images = channels_last(x)
        filters = arrays.contiguous(weight.transpose(1, 2, 3, 0)).reshape((self.window.taps, self.groups))
        ctx.save(images if ctx.needs[1] else None, filters, images.shape)
        return channels_first(filter_channels(images, filters, bias, self.window))

    def backward(self, ctx: Context, g: Array) -> Array | None:
        images, filters, shape = ctx.saved
        g = channels_last(g)
        grad_x = channels_first(unfilter_channels(g, filters, self.window, shape)) if ctx.needs[0] else None
        ctx.sum_into(2, arrays.as_matrix(g))
        if ctx.needs[1]:
            with ctx.gradient_of(1, channels_first(g), images) as out:
                total = arrays.reduce(correlate_channels(g, images, self.window), "sum", (0,))
                arrays.store(out, total.reshape((1, *self.window.size, self.groups)).transpose(3, 0, 1, 2))
        return grad_x

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((3, 3), (2, 2), (1, 1)), 8), image(2, 8, 5, 4), image(8, 1, 3, 3), (8,))
        yield Case(cls(Window((2, 3), (1, 2), (2, 0), (2, 1)), 3), (2, 3, 4, 7), (3, 1, 2, 3), None)
        yield Case(cls(Window((1, 11), (1, 2), (0, 4)), 8), image(2, 8, 1, 19), image(8, 1, 1, 11), (8,))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((3, 3), padding=(1, 1)), 144), image(256, 144, 56, 56), image(144, 1, 3, 3), None)
