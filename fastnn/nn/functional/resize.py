"""Padding and resampling."""

import math
from collections.abc import Sequence

import numpy as np

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, apply, tensor
from fastnn.errors import ShapeError
from fastnn.nn.arguments import Size, refuse, spread
from fastnn.ops.index import Pad
from fastnn.ops.pool import AdaptiveAvgPool2d
from fastnn.ops.resample import Resample, tables_for
from fastnn.ops.shape import cat

_SPATIAL_AXES = {"linear": (1,), "bilinear": (2,), "trilinear": (3,), "bicubic": (2,), "area": (1, 2)}
_SPATIAL_AXES |= dict.fromkeys(("nearest", "nearest-exact"), (1, 2, 3))


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` has a before and an after for the last dimension, then for the one before it, and so on."""
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ShapeError(f"pad needs two amounts for each of up to {input.ndim} dimensions, not {tuple(pad)}")
    if mode not in ("constant", "reflect", "replicate", "circular") or (mode != "constant" and value):
        raise ValueError(f"pad: mode must be constant or, with no value, reflect, replicate or circular; not {mode!r}")
    pairs = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    amounts = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
    if mode == "constant":
        input = apply(Pad(amounts, value or 0), input)
    for axis, (before, after) in enumerate(pairs):
        if mode == "circular" and min(before, after) < 0:  # PyTorch crops first, and wraps what is left
            input = input.narrow(axis, -min(before, 0), input.shape[axis] + min(before, 0) + min(after, 0))
            before, after = amounts[axis]
        if mode != "constant" and max(before, after) > 0:
            input = _bordered(input, axis, *amounts[axis], mode)
        if min(before, after) < 0:
            input = input.narrow(axis, -min(before, 0), input.shape[axis] + min(before, 0) + min(after, 0))
    return input


def _bordered(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    if max(before, after) > {"reflect": size - 1, "circular": size}.get(mode, math.inf):
        raise ShapeError(f"{mode} padding of {max(before, after)} does not fit in a dimension of size {size}")
    if mode == "reflect":
        ends = x.narrow(axis, 1, before).flip(axis), x.narrow(axis, size - 1 - after, after).flip(axis)
    elif mode == "circular":
        ends = x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
    else:
        ends = (
            x.narrow(axis, 0, 1).repeat_interleave(before, axis),
            x.narrow(axis, -1, 1).repeat_interleave(after, axis),
        )
    return cat([part for part in (ends[0], x, ends[1]) if part.shape[axis]], axis)


def interpolate(
    input: Tensor,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resample the dimensions after the channels."""
    refuse("interpolate", antialias=antialias)
    count = input.ndim - 2
    if mode not in _SPATIAL_AXES:
        raise NotImplementedError(f"interpolate has no mode {mode!r}: use {', '.join(_SPATIAL_AXES)}")
    if count not in _SPATIAL_AXES[mode]:
        raise ShapeError(f"interpolate: mode {mode} does not fit an input of shape {input.shape}")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate needs size or scale_factor, and not both")
    if align_corners is not None and mode.startswith("nearest"):
        raise ValueError(f"interpolate: align_corners has no meaning in mode {mode}")
    old = input.shape[2:]
    if size is None:
        steps = [1 / factor if factor > 0 else math.inf for factor in spread(scale_factor, count)]
        new = [math.floor(length * factor) for length, factor in zip(old, spread(scale_factor, count), strict=True)]
    else:
        new = list(spread(size, count))
    if size is not None or recompute_scale_factor:
        steps = [length / max(wanted, 1) for length, wanted in zip(old, new, strict=True)]
    if min(new) < 1:
        raise ShapeError(f"interpolate: nothing is left of shape {input.shape} at size {tuple(new)}")
    if mode == "area":
        images = input if count == 2 else input.unsqueeze(2)
        return apply(AdaptiveAvgPool2d((new[0] if count == 2 else 1, new[-1])), images).reshape(*input.shape[:2], *new)
    x = input.permute(0, *range(2, input.ndim), 1)  # images are channels-last in memory, and stay so
    for axis in range(count, 0, -1):  # an enlargement's largest pass then has the longest runs
        x = _resampled(x, axis, new[axis - 1], steps[axis - 1], mode, bool(align_corners))
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def _resampled(x: Tensor, axis: int, length: int, step: float, mode: str, corners: bool) -> Tensor:
    old, places = x.shape[axis], np.arange(length)
    if mode.startswith("nearest"):
        if length % old == 0 and step == old / length:
            return x.repeat_interleave(length // old, axis)
        centres = places.astype(np.float32) + 0.5 * (mode == "nearest-exact")
        nearest = np.floor(centres * np.float32(step))  # in float32, to choose the pixels that PyTorch does
        if not x.is_floating_point():
            return x.index_select(axis, tensor(np.clip(nearest, 0, old - 1), np.int64, x.device))
        sources, weights = nearest[:, None], np.ones((length, 1))
    else:
        exact = places * (old - 1) / max(length - 1, 1) if corners else (places + 0.5) * step - 0.5
        sources = np.floor(exact)[:, None] + ((-1, 0, 1, 2) if mode == "bicubic" else (0, 1))
        distance = np.abs(sources - exact[:, None])
        weights = _cubic(distance) if mode == "bicubic" else 1 - distance
    tables = tables_for(np.clip(sources, 0, old - 1).astype(np.int64), weights, old)
    kinds = [dtypes.int32, dtypes.accumulator(x.dtype)] * 2
    return apply(Resample(axis), x, *(tensor(table, kind, x.device) for table, kind in zip(tables, kinds, strict=True)))


def _cubic(x: np.ndarray, a: float = -0.75) -> np.ndarray:
    """Keys's convolution kernel."""
    return np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
