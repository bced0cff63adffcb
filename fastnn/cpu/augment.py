"""Augmentation in one pass over the pixels. NumPy works out, for each sample, where to read and how to recolour."""

import functools

import numpy as np

from fastnn.core.dtypes import DType
from fastnn.cpu.ir import Function, Value, kind_of
from fastnn.cpu.launch import Job, NativeKernel, run
from fastnn.ops import augment
from fastnn.ops.augment import Rendering

_MOST_CHANNELS = 4  # each is written out


def _between(first: Value, second: Value, share: Value) -> Value:
    return first + (second - first) * share


@functools.cache
def _kernel(dtype: DType, channels: int, resamples: bool, recolours: bool) -> NativeKernel:
    """A task renders one sample. A place below zero lies outside the image."""
    code = Function()
    images, ids, rows, columns, colours, affine, out = (
        code.array(kind) for kind in (kind_of(dtype), "i64", *["float"] * 5)
    )
    stored_height, stored_width, height, width = (code.argument() for _ in range(4))
    image = images + ids[code.task] * stored_height * stored_width * channels
    own = colours + code.task * (channels + 1) * channels
    *mixing, offsets = ([own[row * channels + each] for each in range(channels)] for row in range(channels + 1))

    def taps(place: Value, limit: Value) -> tuple[Value, Value, Value]:
        low = place.at_least(0).to("i64")
        return low, (low + 1).at_most(limit - 1), place - low.to("float")

    def stored(row: Value, column: Value, channel: int) -> Value:
        return image[(row * stored_width + column) * channels + channel].to("float", unsigned=True)

    with code.loop(0, height) as row:
        above, below, down = taps(y := rows[code.task * height + row], stored_height)
        with code.loop(0, width) as column:
            before, after, across = taps(x := columns[code.task * width + column], stored_width)
            pixel = [stored(above, before, channel) for channel in range(channels)]
            for channel in range(channels * resamples):
                upper, lower = (
                    _between(stored(at, before, channel), stored(at, after, channel), across) for at in (above, below)
                )
                pixel[channel] = _between(upper, lower, down)
            pixel = [((y < 0) | (x < 0)).where(0, each) for each in pixel]
            for channel, value in enumerate(pixel):
                if recolours:
                    terms = (each * weights[channel] for each, weights in zip(pixel, mixing, strict=True))
                    value = sum(terms, offsets[channel]).at_least(0).at_most(255)
                place = ((code.task * height + row) * width + column) * channels + channel
                (out + place).store(value * affine[channel] + affine[channels + channel])
    return NativeKernel(code)


def _colour_maps(draws: np.ndarray, channels: int, how: Rendering) -> np.ndarray:
    """(N, C + 1, C): recolouring is affine, so it follows from what it makes of each primary colour and of black."""
    probes = np.tile(np.eye(channels + 1, channels), (draws.shape[1], 1, 1, 1))
    maps = augment.recolour(probes, draws, how)[:, 0]
    maps[:, :-1] -= maps[:, -1:]
    return maps.astype(np.float32, order="C")


@augment.render_pixels.llvm
def render_pixels(
    images: np.ndarray, ids: np.ndarray, draws: np.ndarray, affine: np.ndarray, how: Rendering
) -> np.ndarray:
    channels = images.shape[3]
    if channels > _MOST_CHANNELS or not images.flags.c_contiguous:
        return augment.render_pixels.forms["cpu"](images, ids, draws, affine, how)
    sources = augment.sources_of(images.shape[1:3], draws, how)
    places = [np.where(inside, exact, -1).astype(np.float32, order="C") for exact, inside in sources]
    out = np.empty((len(ids), *how.size, channels), np.float32)
    tables: list[np.ndarray] = [ids.astype(np.int64), *places, _colour_maps(draws, channels, how)]
    tables.append(affine.astype(np.float32, "C"))
    kernel = _kernel(images.dtype, channels, how.resamples, how.recolours)
    run([Job(kernel, len(ids), [images, *tables, out, *images.shape[1:3], *how.size])])
    return out
