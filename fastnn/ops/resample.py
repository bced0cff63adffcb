"""Interpolation along one axis: each result is a weighted sum of a few inputs, and so is each gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case
from fastnn.core.op import Op, Spec, register


@Kernel
def sum_taps(x: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Along the middle of three axes. The tables are (results, taps), and a source of -1 is no tap."""
    total = np.zeros((len(x), len(sources), x.shape[2]), weights.dtype)
    for places, scales in zip(sources.T, weights.T, strict=True):
        np.add(total, x[:, places] * scales[:, None], out=total, where=places[:, None] >= 0)
    return total.astype(x.dtype, copy=False)


def tables_for(sources: np.ndarray, weights: np.ndarray, inputs: int) -> list[np.ndarray]:
    """`Resample`'s tables: these two, and those that list for each input the results that it goes into."""
    order = np.argsort(sources, axis=None, kind="stable")
    owners = sources.ravel()[order]
    nth = np.arange(len(order)) - np.searchsorted(owners, owners)
    results, scales = np.full((inputs, nth.max() + 1), -1), np.zeros((inputs, nth.max() + 1))
    results[owners, nth], scales[owners, nth] = order // sources.shape[1], weights.ravel()[order]
    return [sources.astype(np.int32), weights, results.astype(np.int32), scales]


@register
@dataclass(frozen=True)
class Resample(Op):
    """Inputs: x, and the four `tables_for` it. Backward gathers too, so it needs no atomics."""

    name = "resample"
    axis: int

    def infer(self, x: Spec, sources: Spec, weights: Spec, results: Spec, scales: Spec) -> Spec:
        self.require(dtypes.is_float(x.dtype), f"it needs floats, and got {x.dtype}")
        return Spec((*x.shape[: self.axis], sources.shape[0], *x.shape[self.axis + 1 :]), x.dtype)

    def _summed(self, x: Array, sources: Array, weights: Array) -> Array:
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        lines = arrays.contiguous(x).reshape((math.prod(before), x.shape[self.axis], math.prod(after)))
        total = sum_taps(lines, sources, arrays.cast(weights, dtypes.accumulator(x.dtype)))
        return total.reshape((*before, len(sources), *after))

    def forward(self, ctx: Context, x: Array, sources: Array, weights: Array, results: Array, scales: Array) -> Array:
        ctx.save(results, scales)
        return self._summed(x, sources, weights)

    def backward(self, ctx: Context, g: Array) -> Array:
        return self._summed(g, *ctx.saved)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        tables = tables_for(np.array([[0, 0], [0, 1], [1, 3]]), np.array([[0.25, 0.75], [0.5, 0.5], [1.5, -0.5]]), 4)
        yield Case(cls(1), (2, 4, 8), *tables)
        yield Case(cls(2), (2, 1, 4, 3), *tables)
