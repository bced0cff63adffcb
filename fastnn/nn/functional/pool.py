"""Pooling. The kernels are for plain 2-D windows; the other forms are made from them, or by indexing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.arguments import Size, as_images, as_row, optional_batch, spread
from fastnn.nn.functional.resize import pad
from fastnn.ops.constructors import arange
from fastnn.ops.pool import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from fastnn.ops.window import Pair, Window, pair

OutputSize = int | Sequence[int | None]
Setting = tuple[int | None, OutputSize]  # its value for an axis that is left alone, and the one given
Pooled = Any  # a tensor; with `return_indices`, a pair of it and each winner's place in its flattened image
_SEPARATE_FROM = 5  # taps a side


def _window(kernel_size: Size, stride: Size | None, padding: Size, dilation: Size = 1) -> Window:
    return Window(pair(kernel_size), pair(stride or kernel_size), pair(padding), pair(dilation))


def _overhang(x: Tensor, window: Window) -> Pair:
    """How far, with `ceil_mode`, the last window reaches past the padding. None starts in the padding."""
    if x.ndim != 4:
        raise ShapeError(f"pooling needs images (N, C, H, W), and got shape {x.shape}")

    def along(axis: int) -> int:
        size, stride, padding = x.shape[2 + axis], window.stride[axis], window.padding[axis]
        span = (window.size[axis] - 1) * window.dilation[axis] + 1
        last = -((span - size - 2 * padding) // stride) * stride
        return 0 if last >= size + padding else last + span - size - 2 * padding

    return along(0), along(1)


def _separated(window: Window) -> list[Window]:
    """Large windows that overlap cost less across and then down, which picks the same element in a tie."""
    if min(window.size) < _SEPARATE_FROM or window.stride != (1, 1):
        return [window]
    (height, width), (top, left) = window.size, window.padding
    return [replace(window, size=(1, width), padding=(0, left)), replace(window, size=(height, 1), padding=(top, 0))]


def _max_at(x: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` and `columns` are (outputs, taps). Taps outside the image count for nothing."""
    (height, width), rows, columns = x.shape[2:], rows[:, None, :, None], columns[None, :, None, :]
    outside = ((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).flatten(2)
    places = (rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)).flatten(2)
    values, taps = x.flatten(2)[:, :, places].masked_fill(outside, -math.inf).max(-1)
    return values, places.take_along_dim(taps.flatten(0, 1).permute(1, 2, 0), -1).permute(2, 0, 1).reshape(taps.shape)


@optional_batch(4)
def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    window = _window(kernel_size, stride, padding, dilation)
    below, right = _overhang(input, window) if ceil_mode or return_indices else (0, 0)
    below, right = (below, right) if ceil_mode else (0, 0)
    if not return_indices:
        input = pad(input, (0, right, 0, below), value=-math.inf) if below or right else input
        for part in _separated(window):
            input = apply(MaxPool2d(part), input)
        return input
    rows, columns = (
        (arange(count, device=input.device) * window.stride[axis] - window.padding[axis]).unsqueeze(1)
        + arange(window.size[axis], device=input.device) * window.dilation[axis]
        for axis, count in enumerate(window.output_size((input.shape[2] + below, input.shape[3] + right)))
    )
    return _max_at(input, rows, columns)


@optional_batch(4)
def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override == 0:
        raise ValueError("divisor_override cannot be 0")
    window = _window(kernel_size, stride, padding)
    below, right = _overhang(input, window) if ceil_mode else (0, 0)
    if not (below or right or divisor_override):
        return apply(AvgPool2d(window, count_include_pad), input)

    def averaged(x: Tensor, padded_with: float) -> Tensor:
        """Over whole windows, with zeros where they overhang."""
        top, left = window.padding
        framed = pad(pad(x, (left, left, top, top), value=padded_with), (0, right, 0, below))
        return apply(AvgPool2d(Window(window.size, window.stride)), framed)

    if divisor_override:
        return averaged(input, 0) * (window.taps / divisor_override)
    return averaged(input, 0) / averaged(input.new_ones(1, 1, *input.shape[2:]), float(count_include_pad))


def _output_size(x: Tensor, wanted: OutputSize, count: int) -> list[int]:
    """None keeps a size."""
    return [size if each is None else each for each, size in zip(spread(wanted, count), x.shape[-count:], strict=False)]


@optional_batch(4)
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return apply(AdaptiveAvgPool2d(pair(_output_size(input, output_size, 2))), input)


@optional_batch(4)
def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Pooled:
    outputs = _output_size(input, output_size, 2)
    if input.ndim != 4 or min(outputs) < 1:
        raise ShapeError(f"images of shape {input.shape} cannot be pooled to {output_size}")

    def taps(size: int, count: int) -> Tensor:
        """A shorter span repeats its last pixel."""
        shares = arange(count, device=input.device).unsqueeze(1) * size
        longest = max(-(-(each + 1) * size // count) - each * size // count for each in range(count))
        return (shares // count + arange(longest, device=input.device)).minimum((shares + size - 1) // count)

    if outputs == [1, 1]:
        values, places = (each.unsqueeze(-1) for each in input.flatten(2).max(-1, keepdim=True))
    else:
        values, places = _max_at(input, *map(taps, input.shape[2:], outputs))
    return (values, places) if return_indices else values


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    window = _window(kernel_size, stride, padding)
    spans = [(input.shape[n - 2] - 1) * window.stride[n] - 2 * window.padding[n] + window.size[n] for n in (0, 1)]
    size = output_size[-2:] if output_size else spans
    images = input.new_zeros(*input.shape[:-2], math.prod(size))
    return images.scatter(-1, indices.flatten(-2), input.flatten(-2)).unflatten(-1, size)


def _row_window(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Size, Size, Size]:
    return as_row(kernel_size, 1), as_row(stride or kernel_size, 1), as_row(padding, 0)


def _as_rows(pooled: Pooled) -> Pooled:
    return pooled.squeeze(2) if isinstance(pooled, Tensor) else (pooled[0].squeeze(2), pooled[1].squeeze(2))


@optional_batch(3)
def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    images, window = as_images("max_pool1d", input), _row_window(kernel_size, stride, padding)
    return _as_rows(max_pool2d(images, *window, as_row(dilation, 1), ceil_mode, return_indices))


@optional_batch(3)
def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    images, window = as_images("avg_pool1d", input), _row_window(kernel_size, stride, padding)
    return avg_pool2d(images, *window, ceil_mode, count_include_pad).squeeze(2)


@optional_batch(3)
def adaptive_avg_pool1d(input: Tensor, output_size: Size) -> Tensor:
    return adaptive_avg_pool2d(as_images("adaptive_avg_pool1d", input), as_row(output_size, 1)).squeeze(2)


@optional_batch(3)
def adaptive_max_pool1d(input: Tensor, output_size: Size, return_indices: bool = False) -> Pooled:
    images = as_images("adaptive_max_pool1d", input)
    return _as_rows(adaptive_max_pool2d(images, as_row(output_size, 1), return_indices))


def _slice_by_slice(x: Tensor, settings: Sequence[Setting]) -> tuple[list[Any], list[Any]]:
    """A 3-D pooling's settings as those of two 2-D ones: within each slice, and then across the slices."""
    if x.ndim != 5:
        raise ShapeError(f"3-D pooling needs volumes (N, C, D, H, W), and got shape {x.shape}")
    spreads = [(neutral, spread(value, 3)) for neutral, value in settings]
    return [each[1:] for _, each in spreads], [(each[0], neutral) for neutral, each in spreads]


def _pool_volumes(pool: Callable[..., Tensor], x: Tensor, *settings: Setting, **options: int) -> Tensor:
    within, across = _slice_by_slice(x, settings)
    slices = pool(x.flatten(1, 2), *within, **options).unflatten(1, x.shape[1:3])
    return pool(slices.flatten(3), *across, **options).unflatten(3, slices.shape[3:])


@optional_batch(5)
def max_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    window = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
    if not return_indices:
        return _pool_volumes(max_pool2d, input, *window, ceil_mode=ceil_mode)
    within, across = _slice_by_slice(input, window)
    pool: Callable[..., Pooled] = functools.partial(max_pool2d, ceil_mode=ceil_mode, return_indices=True)
    slices, pixels = pool(input.flatten(1, 2), *within)
    stacked, size = (*input.shape[:3], -1), slices.shape[2:]
    values, places = pool(slices.reshape(stacked), *across)
    pixels = pixels.reshape(*input.shape[:2], -1).gather(2, places.flatten(2)).reshape(places.shape)
    indices = places // math.prod(size) * math.prod(input.shape[3:]) + pixels
    return values.unflatten(3, size), indices.unflatten(3, size)


@optional_batch(5)
def avg_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    window = (1, kernel_size), (1, stride or kernel_size), (0, padding)
    if divisor_override is not None:
        return _pool_volumes(avg_pool2d, input, *window, ceil_mode=ceil_mode, divisor_override=1) / divisor_override
    return _pool_volumes(avg_pool2d, input, *window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


@optional_batch(5)
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _pool_volumes(adaptive_avg_pool2d, input, (None, output_size))
