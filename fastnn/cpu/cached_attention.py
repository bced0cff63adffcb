"""Attention of one new token to a KV cache: a task for each head of each row, and one pass over its keys."""

import functools
import math
import operator

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.backend import Array, Kernel
from fastnn.core.dtypes import DType
from fastnn.cpu import jit, launch, primitives
from fastnn.cpu.ir import Function, Pointer, Value, Variable, kind_of
from fastnn.cpu.launch import Empty, Job, NativeKernel
from fastnn.ops import cached_attention


@Kernel
def attend_into(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    positions: np.ndarray,
    window: int,
    cache: Destination[np.ndarray],
    out: np.ndarray,
) -> None:
    out[...] = cached_attention.attend_to_cache(q, k, v, positions, window, cache)


@cached_attention.attend_to_cache.composite
def attend_to_cache(q: Array, k: Array, v: Array, positions: Array, window: int, cache: Destination) -> Array:
    out = arrays.empty(q, q.shape)
    attend_into(q, k, v, positions, window, cache, out)
    return out


@functools.cache
def _kernel(dtype: DType, heads: int, key_heads: int, width: int) -> NativeKernel:
    """Heads that share a key head all store its new key and value: the same bytes."""
    code, kind, lanes = Function(), kind_of(dtype), jit.processor().vector_bytes // dtype.itemsize
    row, head = code.digits(code.task, heads)
    key_head = head // (heads // key_heads)
    q, out, k, v, keys, values = (
        code.array(kind) + row * code.argument() + own * code.argument() for own in (head, head, *[key_head] * 4)
    )
    position, window = code.array("i64")[row * code.argument()], code.argument()
    masks = {at: code.lane_numbers(lanes) < width - at if width - at < lanes else None for at in range(0, width, lanes)}

    def load(start: Pointer) -> list[Value]:
        return [(start + at).load(lanes, mask) for at, mask in masks.items()]

    def store(start: Pointer, vectors: list[Value]) -> None:
        for (at, mask), vector in zip(masks.items(), vectors, strict=True):
            (start + at).store(vector, mask)

    store(keys + position * width, load(k))
    store(values + position * width, load(v))
    query = [each * (1 / math.sqrt(width)) for each in load(q)]
    top, total = (Variable(code.constant(start, kind)) for start in (-math.inf, 0))
    sums = [Variable(code.constant(0, kind, lanes)) for _ in masks]
    with code.loop((position + 1 - window).at_least(0), position + 1) as at:
        terms = map(operator.mul, query, load(keys + at * width))
        score = functools.reduce(operator.add, terms).across_lanes(operator.add)
        is_top, smaller = score > top.value, primitives.exp(-abs(score - top.value))
        weight, kept = is_top.where(1, smaller), is_top.where(smaller, 1)
        top.value, total.value = is_top.where(score, top.value), total.value.times_plus(kept, weight)
        for each, value in zip(sums, load(values + at * width), strict=True):
            each.value = each.value.times_plus(kept, value * weight)
    store(out, [each.value / total.value for each in sums])
    return NativeKernel(code)


@launch.jobs_of(attend_into)
def _jobs(
    empty: Empty, q: Array, k: Array, v: Array, positions: Array, window: int, cache: Destination, out: Array
) -> list[Job] | None:
    by_head, size = (q, out, k, v, cache.array[0], cache.array[1]), q.dtype.itemsize
    rows, heads, _, width = q.shape
    is_dense = all(each.strides[3] == size for each in by_head) and cache.array.strides[3] == width * size
    if not is_dense or positions.dtype != dtypes.int64:
        return None
    words: list[launch.Word] = [
        word for each in by_head for word in (each, each.strides[0] // size, each.strides[1] // size)
    ]
    kernel = _kernel(q.dtype, heads, k.shape[1], width)
    return [Job(kernel, rows * heads, [*words, positions, positions.strides[0] // 8, window])]
