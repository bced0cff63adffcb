"""Convolution and pooling in a compiled step, as views of padded images: GEMMs read the patches where they lie, and
pooling is pointwise work that fuses with its neighbours. Images are (N, H, W, C)."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastnn.compiler import reductions
from fastnn.core import arrays
from fastnn.core.arrays import MULTIPLY, SUM, Destination, Formula, pointwise
from fastnn.core.backend import Array, Shape
from fastnn.cpu import launch, winograd
from fastnn.cpu.gemm import PREFERS_BLAS, Ranks, contract
from fastnn.ops import batch_norm, conv, depthwise, pool, pooled_norm
from fastnn.ops.batch_norm import Coefficients
from fastnn.ops.conv import ExplicitForm
from fastnn.ops.window import Pair, Window

_MOST_TAPS = 16  # of a pooling window that becomes a formula
_WINNER = Formula(lambda x, best, tap, later: np.where(x == best, tap, later))
_WON = Formula(lambda g, winner, tap: np.where(winner == tap, g, 0))
_TAP = Formula(lambda row, column, height, width: np.where((row < height) & (column < width), row * width + column, -1))
_SIGNED = Formula(lambda x, scale: np.where(scale < 0, -x, x))
_RELU = Formula(lambda x: np.maximum(x, 0))
_UNLESS_SHUT = Formula(lambda result, winner, none: np.where(result <= 0, none, winner))


def _framed(images: Array, before: Sequence[int], after: Sequence[int], value: float = 0) -> Array:
    if not any((*before, *after)):
        return arrays.contiguous(images)
    count, height, width, channels = images.shape
    shape = (count, before[0] + height + after[0], before[1] + width + after[1], channels)
    framed = arrays.assign(arrays.empty(images, shape), value)
    arrays.assign(framed[:, before[0] : before[0] + height, before[1] : before[1] + width], images)
    return framed


def _sliding(framed: Array, output: Sequence[int], taps: Sequence[int], stride: Pair, dilation: Sequence[int]) -> Array:
    """(N, output rows, output columns, tap rows, tap columns, C)."""
    sample, row, column, channel = framed.strides
    strides = (sample, row * stride[0], column * stride[1], row * dilation[0], column * dilation[1], channel)
    return launch.relaid(framed, (framed.shape[0], *output, *taps, framed.shape[3]), strides)


def _patches(images: Array, window: Window, value: float = 0) -> Array:
    framed = _framed(images, window.padding, window.padding, value)
    return _sliding(framed, window.output_size(images.shape[1:3]), window.size, window.stride, window.dilation)


def _by_group(array: Array, groups: int) -> Array:
    """(..., C) as (groups, ..., C / groups)."""
    split = arrays.reshape(array, (*array.shape[:-1], groups, array.shape[-1] // groups))
    return split.transpose(array.ndim - 1, *range(array.ndim - 1), array.ndim)


class _Phase(NamedTuple):
    """Along one axis: the pixels a stride apart, which all meet the same taps."""

    pixels: slice
    length: int
    taps: range
    first: int  # the output that has the first pixel under the first tap
    back: int  # outputs from one tap to the next


def _phases(window: Window, axis: int, length: int) -> Iterator[_Phase]:
    size, stride, padding, dilation = (
        each[axis] for each in (window.size, window.stride, window.padding, window.dilation)
    )
    apart = stride // math.gcd(stride, dilation)
    for start in range(min(stride, length)):
        tap = next((tap for tap in range(size) if (start + padding - tap * dilation) % stride == 0), size)
        count, first = len(range(start, length, stride)), (start + padding - tap * dilation) // stride
        yield _Phase(slice(start, None, stride), count, range(tap, size, apart), first, apart * dilation // stride)


def _backward_patches(g: Array, window: Window, result: Array) -> Iterator[tuple[Array, tuple[slice, ...], Array]]:
    """For each phase: the patches of `g`, the taps that they meet, and the pixels of `result` that they add up to."""
    every = [list(_phases(window, axis, result.shape[1 + axis])) for axis in (0, 1)]
    phases = [[each for each in own if each.taps] for own in every]
    if phases != every:
        arrays.assign(result, 0)
    before = [max([0, *((len(each.taps) - 1) * each.back - each.first for each in own)]) for own in phases]
    after = [max([0, *(x.first + x.length - g.shape[1 + axis] for x in own)]) for axis, own in enumerate(phases)]
    framed = _framed(g, before, after)
    for down, across in itertools.product(*phases):
        corner = framed[:, before[0] + down.first :, before[1] + across.first :]
        taps = (len(down.taps), len(across.taps))
        patches = _sliding(corner, (down.length, across.length), taps, (1, 1), (-down.back, -across.back))
        met = tuple(slice(each.taps.start, None, each.taps.step) for each in (down, across))
        yield patches, met, result[:, down.pixels, across.pixels]


def fastest_form(filters: Array, window: Window, groups: int) -> ExplicitForm:
    return conv.ImplicitForm(window, groups, mirrored_channels=0)


def _suits_winograd(form: ExplicitForm, images: Shape, filters: int, like: Array) -> bool:
    output = (images[0], *form.window.output_size(images[1:3]), filters)
    return form.groups == 1 and winograd.is_faster(form.window, output, images[3], like.dtype)


def _framed_evenly(images: Array, padding: Sequence[int]) -> Array:
    return _framed(images, padding, [padding[axis] + images.shape[1 + axis] % 2 for axis in (0, 1)])


def _by_winograd(images: Array, filters: Array, padding: Sequence[int], transposed: bool) -> Array:
    framed = _framed_evenly(images, padding)
    shape = (len(images), framed.shape[1] - 2, framed.shape[2] - 2, filters.shape[3 if transposed else 0])
    winograd.convolve(framed, filters, transposed, result := arrays.empty(images, shape))
    return arrays.contiguous(result[:, : shape[1] - images.shape[1] % 2, : shape[2] - images.shape[2] % 2])


def convolve(images: Array, filters: Array, form: ExplicitForm) -> Array:
    if _suits_winograd(form, images.shape, len(filters), images):
        return _by_winograd(images, filters, form.window.padding, False)
    patches = _patches(images, form.window)
    result = arrays.empty(images, (*patches.shape[:3], filters.shape[0]))
    columns = filters.reshape((form.groups, -1, *filters.shape[1:])).transpose(0, 2, 3, 4, 1)
    contract(_by_group(patches, form.groups), columns, Ranks(1, 3, 3), Destination(_by_group(result, form.groups)))
    return result


def convolve_to_images(g: Array, filters: Array, form: ExplicitForm, shape: Shape) -> Array:
    if _suits_winograd(form, shape, len(filters), g):
        return _by_winograd(g, filters[:, ::-1, ::-1], [2 - each for each in form.window.padding], True)
    result, groups = arrays.empty(g, shape), form.groups
    by_tap = filters.reshape((groups, -1, *filters.shape[1:])).transpose(0, 2, 3, 1, 4)
    for patches, taps, pixels in _backward_patches(g, form.window, result):
        contract(_by_group(patches, groups), by_tap[:, *taps], Ranks(1, 3, 3), Destination(_by_group(pixels, groups)))
    return result


def convolve_to_filters(g: Array, images: Array, form: ExplicitForm, shape: Shape) -> Array:
    result = arrays.empty(g, (1, *shape))
    if _suits_winograd(form, images.shape, shape[0], g):
        winograd.correlate(_framed_evenly(g, (0, 0)), _framed_evenly(images, form.window.padding), result[0])
        return result
    patches = _by_group(_patches(images, form.window), form.groups)
    out = Destination(result.reshape((form.groups, -1, *shape[1:])))
    contract(_by_group(g, form.groups).transpose(0, 4, 1, 2, 3), patches, Ranks(1, 1, 3), out)
    return result


if not PREFERS_BLAS:
    for _form in (fastest_form, convolve, convolve_to_images, convolve_to_filters):
        getattr(conv, _form.__name__).composite(_form)


@depthwise.filter_channels.composite
def filter_channels(images: Array, filters: Array, bias: Array | None, window: Window) -> Array:
    patches = _patches(images, window)
    result = arrays.empty(images, (*patches.shape[:3], images.shape[3]))
    contract(patches, filters.reshape((*window.size, -1)), Ranks(0, 3, 2, channelwise=True), Destination(result))
    return result if bias is None else pointwise(SUM, result, bias)


@depthwise.unfilter_channels.composite
def unfilter_channels(g: Array, filters: Array, window: Window, shape: Shape) -> Array:
    result, by_tap = arrays.empty(g, shape), filters.reshape((*window.size, -1))
    for patches, taps, pixels in _backward_patches(g, window, result):
        contract(patches, by_tap[taps], Ranks(0, 3, 2, channelwise=True), Destination(pixels))
    return result


@depthwise.correlate_channels.composite
def correlate_channels(g: Array, images: Array, window: Window) -> Array:
    result = arrays.empty(g, (*window.size, g.shape[3]))
    by_tap = _patches(images, window).transpose(3, 4, 0, 1, 2, 5)
    contract(by_tap, g, Ranks(0, 2, 3, channelwise=True), Destination(result))
    return result.reshape((1, window.taps, -1))


@pool.max_pool.composite
def max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    if not 1 < window.taps <= _MOST_TAPS:
        return NotImplemented
    patches = _patches(images, window, -math.inf)
    taps = [patches[:, :, :, row, column] for row, column in np.ndindex(window.size)]
    best = arrays.empty(images, taps[0].shape)
    pointwise(reductions.unrolled("max", window.taps), *taps, out=best)
    winners: Array | int = 0  # stays where the best is NaN
    for tap in reversed(range(window.taps)):
        winners = pointwise(_WINNER, taps[tap], best, tap, winners, out=arrays.empty_like(best))
    assert not isinstance(winners, int)
    return best, arrays.cast(winners, pool.winner_dtype(window))


@pool.max_unpool.composite
def max_unpool(g: Array, winners: Array, window: Window, shape: Shape) -> Array:
    """The padded images are seen as cells of one stride. A cell lies in its own window and in a few before it."""
    if window.dilation != (1, 1) or window.taps > _MOST_TAPS:
        return NotImplemented
    (top, left), (down, across) = window.padding, window.stride
    cells = [max(-(-(window.padding[n] + shape[1 + n]) // window.stride[n]), g.shape[1 + n]) for n in (0, 1)]
    before = [(window.size[axis] - 1) // window.stride[axis] for axis in (0, 1)]
    framed = [_framed(each, before, [cells[n] - g.shape[1 + n] for n in (0, 1)]) for each in (g, winners)]
    terms = []
    for up, back in np.ndindex(before[0] + 1, before[1] + 1):
        rows = arrays.positions(g, (up + 1) * down)[up * down :, None, None, None]
        taps = pointwise(_TAP, rows, arrays.positions(g, (back + 1) * across)[back * across :, None], *window.size)
        own = (x[:, before[0] - up :, before[1] - back :][:, : cells[0], None, : cells[1], None] for x in framed)
        terms.append(
            pointwise(_WON, *own, taps, out=arrays.empty(g, (shape[0], cells[0], down, cells[1], across, shape[3])))
        )
    total = functools.reduce(functools.partial(pointwise, SUM), terms)
    padded = total.reshape((shape[0], cells[0] * down, cells[1] * across, shape[3]))
    return arrays.contiguous(padded[:, top : top + shape[1], left : left + shape[2]])


def _tiles(spans: pool.Spans, size: Sequence[int]) -> Pair | None:
    """The size of the spans, if they cover the image without gap or overlap."""
    tile = (size[0] // spans.output[0], size[1] // spans.output[1])
    is_even = size[0] % spans.output[0] == size[1] % spans.output[1] == 0
    return tile if is_even and spans.window in (None, Window(tile, tile)) else None


@pool.average_pool.composite
def average_pool(images: Array, spans: pool.Spans) -> Array:
    if not (tile := _tiles(spans, images.shape[1:3])):
        return NotImplemented
    cells = images.reshape((images.shape[0], spans.output[0], tile[0], spans.output[1], tile[1], images.shape[3]))
    return pointwise(MULTIPLY, arrays.reduce(cells, "sum", (2, 4))[:, :, 0, :, 0], 1 / math.prod(tile))


@pool.average_unpool.composite
def average_unpool(g: Array, spans: pool.Spans, size: Shape) -> Array:
    if not (tile := _tiles(spans, size)):
        return NotImplemented
    cells = arrays.empty(g, (g.shape[0], spans.output[0], tile[0], spans.output[1], tile[1], g.shape[3]))
    pointwise(MULTIPLY, g[:, :, None, :, None], 1 / math.prod(tile), out=cells)
    return cells.reshape((g.shape[0], *size, g.shape[3]))


@pooled_norm.normalize_and_pool.composite
def normalize_and_pool(
    x: Array, own: Coefficients, bias: Array, op: pooled_norm.PooledNorm
) -> tuple[Array, Array, Array]:
    best, winners = pool.max_pool(pointwise(_SIGNED, x, own.scale), op.window)
    best = pointwise(_SIGNED, best, own.scale)
    result = pointwise(batch_norm.NORMALIZED, best, own.mean, own.scale, bias)
    if not op.relu:
        return result, winners, best
    return pointwise(_RELU, result), pointwise(_UNLESS_SHUT, result, winners, op.window.taps, dtype=winners.dtype), best


pooled_norm.pooled_input_gradient.composite(pooled_norm.pooled_input_gradient.forms["cpu"])
