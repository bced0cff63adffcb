"""3×3 convolution by Winograd's F(2×2, 3×3): 16 multiplications for a tile of four outputs, in place of 36.

Tiles and filters are each taken to 4×4 points, where the convolution is 16 GEMMs. The transforms' coefficients are 1
and 1/2, so it loses about one bit. Images are (N, H, W, C), padded, with outputs of even height and width.
"""

import functools
import operator
from collections.abc import Iterator

import numpy as np

from fastnn.core import dtypes
from fastnn.core.arrays import Destination
from fastnn.core.backend import Array, Kernel, Shape
from fastnn.cpu import jit, launch
from fastnn.cpu.gemm import Axes, Ranks, contract_jobs, offsets_of
from fastnn.cpu.ir import Function, Value
from fastnn.cpu.launch import Empty, Job, NativeKernel
from fastnn.ops.window import Window

Matrix = tuple[tuple[float, ...], ...]

_OF_IMAGES: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_OF_FILTERS: Matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_TO_OUTPUTS: Matrix = ((1, 1, 1, 0), (0, 1, -1, -1))
_OF_GRADIENTS, _TO_FILTERS = (tuple(zip(*each, strict=True)) for each in (_TO_OUTPUTS, _OF_FILTERS))
_WIDEST_VECTOR = 16
_LEAST_CHANNELS, _LEAST_TILES = 32, 96  # with fewer, the transforms of the images or of the filters take the gain
_IN_CACHE = 1 << 20  # elements of the points of the tiles that are taken at once
_TASK = 1 << 10  # tiles times channels


def is_faster(window: Window, g: Shape, channels: int, dtype: dtypes.DType) -> bool:
    """`g` is the shape of the output."""
    is_plain = (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1)) and max(window.padding) <= 2
    is_wide = all(each >= _LEAST_CHANNELS and each % _WIDEST_VECTOR == 0 for each in (channels, g[3]))
    return is_plain and is_wide and dtype == dtypes.float32 and g[0] * (g[1] // 2) * (g[2] // 2) >= _LEAST_TILES


@Kernel
def convolve(framed: np.ndarray, filters: np.ndarray, transposed: bool, out: np.ndarray) -> None:
    """Filters are (out, 3, 3, in) or, if `transposed`, (in, 3, 3, out)."""
    patches = Window((3, 3)).patches(framed)
    out[...] = np.tensordot(patches, filters, ((3, 4, 5), (1, 2, 0 if transposed else 3)))


@Kernel
def correlate(g: np.ndarray, framed: np.ndarray, out: np.ndarray) -> None:
    """The gradient of the filters."""
    out[...] = np.tensordot(g, Window((3, 3)).patches(framed), ((0, 1, 2), (0, 1, 2)))


def _mixed(matrix: Matrix, values: list[Value]) -> list[Value]:
    rows = ([value * weight for weight, value in zip(row, values, strict=True) if weight] for row in matrix)
    return [functools.reduce(operator.add, row) for row in rows]  # LLVM drops the factors of ±1


@functools.cache
def _kernel(matrix: Matrix) -> NativeKernel:
    """Each square becomes matrix @ square @ matrix.T."""
    code, lanes = Function(), jit.processor().vector_bytes // 4
    (source, starts, down, across), (out, out_starts, out_down, out_across) = (
        (code.array("float"), code.array("i64"), code.argument(), code.argument()) for _ in range(2)
    )
    count, at_once, channels = (code.argument() for _ in range(3))
    first, sides = code.task * at_once, range(len(matrix[0]))
    with code.loop(first, (first + at_once).at_most(count)) as square, code.loop(0, channels, lanes) as channel:
        corner, out_corner = source + starts[square] + channel, out + out_starts[square] + channel
        rows = [_mixed(matrix, [(corner + down * i + across * j).load(lanes) for j in sides]) for i in sides]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, value in enumerate(_mixed(matrix, list(column))):
                (out_corner + out_down * i + out_across * j).store(value)
    return NativeKernel(code)


def _transform(matrix: Matrix, source: Array, out: Array, part: range, of_source: bool = True) -> Job:
    """Both are (..., side, side, C). The squares `part` of one of them are all those of the other."""
    words: list[launch.Word] = []
    for array, first in ((source, part.start * of_source), (out, part.start * (not of_source))):
        strides = tuple(stride // 4 for stride in array.strides)
        words += [array, offsets_of(Axes(array.shape[:-3], strides[:-3])).moved(first), *strides[-3:-1]]
    at_once = max(1, _TASK // source.shape[-1])
    return Job(_kernel(matrix), -(-len(part) // at_once), [*words, len(part), at_once, source.shape[-1]])


def _tiles(images: Array, side: int) -> Array:
    """(N, tile rows, tile columns, side, side, C), a tile for every second pixel."""
    (count, height, width, channels), (sample, row, column, channel) = images.shape, images.strides
    shape = (count, (height - side) // 2 + 1, (width - side) // 2 + 1, side, side, channels)
    return launch.relaid(images, shape, (sample, 2 * row, 2 * column, row, column, channel))


def _points(empty: Empty, count: int, channels: int) -> Array:
    """(count, 4, 4, channels). Each point has a matrix of its own, and a gap keeps those in different cache sets."""
    size = count * channels + _WIDEST_VECTOR
    strides = [4 * each for each in (channels, 4 * size, size, 1)]
    return launch.relaid(empty((16 * size,), dtypes.float32), (count, 4, 4, channels), strides)


def _by_point(points: Array, transposed: bool = False) -> Array:
    return points.transpose(1, 2, 3, 0) if transposed else points.transpose(1, 2, 0, 3)


def _parts(results: Array, channels: int) -> Iterator[range]:
    """Each has enough tiles to repay a pass over the filters' points."""
    count, widths = results.size // results.shape[3] // 4, channels + results.shape[3]
    parts = max(1, count // max(_IN_CACHE // (16 * widths), widths // 2))
    size = -(-count // parts)
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def _gemms(empty: Empty, a: Array, b: Array, out: Array, add: bool = False) -> list[Job]:
    return contract_jobs(empty, a, b, Ranks(2, 1, 1), Destination(out, add)) or []


@launch.jobs_of(convolve)
def _convolve_jobs(empty: Empty, framed: Array, filters: Array, transposed: bool, out: Array) -> list[Job]:
    parts, weights = list(_parts(out, framed.shape[3])), _points(empty, filters.shape[0], filters.shape[3])
    inputs, outputs = (_points(empty, len(parts[0]), each.shape[3]) for each in (framed, out))
    jobs = [_transform(_OF_FILTERS, filters, weights, range(len(filters)))]
    for part in parts:
        a, result = (_by_point(each[: len(part)]) for each in (inputs, outputs))
        jobs.append(_transform(_OF_IMAGES, _tiles(framed, 4), inputs, part))
        jobs += _gemms(empty, a, _by_point(weights, not transposed), result)
        jobs.append(_transform(_TO_OUTPUTS, outputs, _tiles(out, 2), part, of_source=False))
    return jobs


@launch.jobs_of(correlate)
def _correlate_jobs(empty: Empty, g: Array, framed: Array, out: Array) -> list[Job]:
    parts, total = list(_parts(g, framed.shape[3])), _points(empty, g.shape[3], framed.shape[3])
    inputs, gradients = (_points(empty, len(parts[0]), each.shape[3]) for each in (framed, g))
    jobs = []
    for part in parts:
        a, b = _by_point(gradients[: len(part)], True), _by_point(inputs[: len(part)])
        jobs.append(_transform(_OF_IMAGES, _tiles(framed, 4), inputs, part))
        jobs.append(_transform(_OF_GRADIENTS, _tiles(g, 2), gradients, part))
        jobs += _gemms(empty, a, b, _by_point(total), add=part.start > 0)
    return [*jobs, _transform(_TO_FILTERS, total, out, range(len(out)))]
