"""Max and average pooling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays
from fastnn.core.arrays import channels_first, channels_last
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel, Shape
from fastnn.core.cases import Case, image
from fastnn.core.modes import modes
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats
from fastnn.ops.window import Pair, Window


def winner_dtype(window: Window) -> np.dtype:
    """Holds any tap's number, and one more that stands for no tap."""
    return np.dtype(np.uint8 if window.taps < 256 else np.int32)


@Kernel
def max_pool(images: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Each window's largest value in channels-last images, and the first tap that holds it."""
    first, *others = window.tap_views(window.pad(images, -np.inf))
    best, pixels = first.copy(), np.empty(first.shape, first.dtype)
    winners = np.zeros(best.shape, winner_dtype(window))
    for tap, view in enumerate(others, 1):
        pixels[...] = view  # NumPy copies a view with gaps much faster than it computes on one
        np.maximum(winners, (pixels > best).view(np.uint8) * winners.dtype.type(tap), out=winners)
        np.maximum(best, pixels, out=best)
    return best, winners


@Kernel
def max_unpool(g: np.ndarray, winners: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    """Send each gradient to its winner. Windows that share one add up."""
    framed = window.frame(shape, g.dtype)
    for tap, pixels in enumerate(window.tap_views(framed)):
        won = g * (winners == tap)
        pixels[...] = pixels + won if window.overlaps else won
    return np.ascontiguousarray(window.unpad(framed))


def pooled_spec(op: Op, x: Spec, window: Window) -> Spec:
    require_same_floats(op, x)
    op.require(x.ndim == 4, f"it needs images (N, C, H, W), and got shape {x.shape}")
    within = all(2 * padding <= size for padding, size in zip(window.padding, window.size, strict=True))
    op.require(within, f"padding {window.padding} must be at most half of the kernel size {window.size}")
    return Spec((*x.shape[:2], *window.output_size(x.shape[2:])), x.dtype)


@register
@dataclass(frozen=True)
class MaxPool2d(Op):
    name = "max_pool2d"
    window: Window

    def infer(self, x: Spec) -> Spec:
        return pooled_spec(self, x, self.window)

    def forward(self, ctx: Context, x: Array) -> Array:
        images = channels_last(x)
        best, winners = max_pool(images, self.window)
        ctx.save(winners, images.shape)
        return channels_first(best)

    def backward(self, ctx: Context, g: Array) -> Array:
        winners, shape = ctx.saved
        return channels_first(max_unpool(channels_last(g), winners, self.window, shape))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((2, 2), (2, 2))), image(2, 8, 5, 4))
        yield Case(cls(Window((3, 3), (2, 2), (1, 1))), image(2, 8, 5, 6))
        yield Case(cls(Window((2, 3), (1, 1), (1, 0), (2, 1))), (2, 3, 4, 5))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((3, 3), (2, 2), (1, 1))), image(128, 64, 112, 112))


@dataclass(frozen=True)
class Spans:
    """The pixels that each output averages: a sliding `window`, or, with none, even shares of the image."""

    output: Pair
    window: Window | None = None
    count_padding: bool = True

    def tiles(self, images: Shape) -> Shape | None:
        """(N, rows, height, columns, width, C), if the spans cut the images into equal tiles."""
        (height, rest), (width, others) = (divmod(images[1 + axis], self.output[axis]) for axis in (0, 1))
        is_even = (
            height * width and not rest + others and self.window in (None, Window((height, width), (height, width)))
        )
        return (images[0], self.output[0], height, self.output[1], width, images[3]) if is_even else None

    def weights(self, axis: int, length: int, dtype: np.dtype) -> np.ndarray:
        """(outputs, length): each pixel's share in each output, along one axis."""
        index = np.arange(self.output[axis])[:, None]
        if self.window:
            start = index * self.window.stride[axis] - self.window.padding[axis]
            end = start + self.window.size[axis]
        else:
            start, end = index * length // len(index), -(-(index + 1) * length // len(index))
        inside = (start <= np.arange(length)) & (np.arange(length) < end)
        return (inside / (end - start if self.count_padding else inside.sum(1, keepdims=True))).astype(dtype)


def _mix_pixels(images: np.ndarray, vertical: np.ndarray, horizontal: np.ndarray) -> np.ndarray:
    count, height, width, channels = images.shape
    rows = _mix_rows(vertical, images.reshape(count, height, width * channels))
    return _mix_rows(horizontal, rows.reshape(count, len(vertical), width, channels))


def _mix_rows(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`weights @ rows` without the zero weights, which would spread one infinity over the whole image."""
    mixed = np.zeros((*rows.shape[:-2], len(weights), rows.shape[-1]), rows.dtype)
    for index, shares in enumerate(weights):
        if len(used := np.flatnonzero(shares)):
            span = slice(used[0], used[-1] + 1)
            mixed[..., index, :] = np.einsum("r,...rc->...c", shares[span], rows[..., span, :])
    return mixed


@Kernel
def average_pool(images: np.ndarray, spans: Spans) -> np.ndarray:
    return _mix_pixels(images, *(spans.weights(axis, images.shape[1 + axis], images.dtype) for axis in (0, 1)))


@Kernel
def average_unpool(g: np.ndarray, spans: Spans, size: Shape) -> np.ndarray:
    return _mix_pixels(g, *(spans.weights(axis, size[axis], g.dtype).T for axis in (0, 1)))


class _AveragePool(Op):
    def spans(self, size: Shape) -> Spans:
        raise NotImplementedError

    def forward(self, ctx: Context, x: Array) -> Array:
        images, spans = channels_last(x), self.spans(x.shape[2:])
        if (tiles := spans.tiles(images.shape)) and modes.kernel_recorder:  # as a plain mean, it fuses
            total = arrays.reduce(images.reshape(tiles), "sum", (2, 4))[:, :, 0, :, 0]
            return channels_first(arrays.pointwise(arrays.MULTIPLY, total, 1 / (tiles[2] * tiles[4]), dtype=x.dtype))
        return channels_first(average_pool(images, spans))

    def backward(self, ctx: Context, g: Array) -> Array:
        g, size = channels_last(g), ctx.inputs[0].shape[2:]
        shape = (len(g), *size, g.shape[3])
        if (tiles := self.spans(size).tiles(shape)) and modes.kernel_recorder:
            share, out = 1 / (tiles[2] * tiles[4]), arrays.empty(g, tiles)
            return channels_first(
                arrays.pointwise(arrays.MULTIPLY, g[:, :, None, :, None], share, out=out).reshape(shape)
            )
        return channels_first(average_unpool(g, self.spans(size), size))


@register
@dataclass(frozen=True)
class AvgPool2d(_AveragePool):
    name = "avg_pool2d"
    window: Window
    count_include_pad: bool = True

    def infer(self, x: Spec) -> Spec:
        return pooled_spec(self, x, self.window)

    def spans(self, size: Shape) -> Spans:
        return Spans(self.window.output_size(size), self.window, self.count_include_pad)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((2, 2), (2, 2))), image(2, 8, 5, 4))
        yield Case(cls(Window((3, 3), (2, 1), (1, 1))), (2, 3, 5, 4))
        yield Case(cls(Window((3, 2), (2, 1), (1, 1)), count_include_pad=False), image(2, 8, 4, 3))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((2, 2), (2, 2))), image(128, 256, 56, 56))


@register
@dataclass(frozen=True)
class AdaptiveAvgPool2d(_AveragePool):
    name = "adaptive_avg_pool2d"
    output: Pair

    def infer(self, x: Spec) -> Spec:
        self.require(min(self.output) > 0, f"the output size must be 1 or more, not {self.output}")
        return Spec((*pooled_spec(self, x, Window((1, 1))).shape[:2], *self.output), x.dtype)

    def spans(self, size: Shape) -> Spans:
        return Spans(self.output)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((1, 1)), image(2, 8, 3, 4))
        yield Case(cls((3, 2)), (2, 3, 7, 5))
        yield Case(cls((5, 3)), image(1, 8, 2, 2))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls((1, 1)), image(1024, 2048, 7, 7))
