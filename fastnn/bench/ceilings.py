"""The most that a device does: a large GEMM and a large copy, through our own kernels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from fastnn.bench.inputs import random_array
from fastnn.bench.timing import time_steps
from fastnn.core import arrays
from fastnn.core.backend import Array, Backend
from fastnn.core.cases import Floats
from fastnn.core.dtypes import DType

_COPIED_BYTES = 1 << 28  # several times any cache
_GEMM_SIZES = (1024, 4096, 8192)
_LONG_GEMM_SECONDS = 2e-3  # after one this long, a larger one would be slow and no more efficient


class Ceilings(NamedTuple):
    peak_tflops: float
    peak_gbs: float  # bytes read plus bytes written

    def share(self, seconds: float, size: int, flops: int) -> float:
        """The least time that the work could take, over the time that it took."""
        return max(flops / (self.peak_tflops * 1e12), size / (self.peak_gbs * 1e9)) / seconds


def measure_ceilings(backend: Backend, dtype: DType, seconds: float = 0.1) -> Ceilings:
    def fastest(work: Callable[[], None]) -> float:
        return time_steps(backend.replayable(work), backend.synchronize, seconds).ms_min / 1000

    def multiply(a: Array, b: Array, out: arrays.Destination) -> None:
        arrays.gemm(a, b, out=out)

    def copy(out: Array, source: Array) -> None:
        arrays.assign(out, source)

    rates = []
    for size in _GEMM_SIZES:
        a, b = (random_array(backend, Floats((size, size)), dtype) for _ in range(2))
        out = arrays.Destination(arrays.empty_like(a))
        taken = fastest(functools.partial(multiply, a, b.T, out))
        rates.append(2 * size**3 / taken)
        if taken > _LONG_GEMM_SECONDS:
            break
    source = random_array(backend, Floats((_COPIED_BYTES // dtype.itemsize,)), dtype)
    taken = fastest(functools.partial(copy, arrays.empty_like(source), source))
    return Ceilings(max(rates) / 1e12, 2 * _COPIED_BYTES / taken / 1e9)
