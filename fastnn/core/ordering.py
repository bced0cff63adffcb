"""A tensor's methods that depend on the order of its elements: sorting, scans and counting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self

from fastnn.core import dtypes
from fastnn.core.dtypes import DTypeLike
from fastnn.core.indexing import IndexingMethods
from fastnn.core.methods import Extremes, TensorMethods, axis_of, numpy_keywords
from fastnn.errors import ShapeError


class OrderingMethods(IndexingMethods):
    @numpy_keywords
    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Self:
        """Always stable."""
        return self._along_last("argsort", dim, descending=bool(descending))

    @numpy_keywords
    def sort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Extremes[Self]:
        return self.topk(self._length(dim), dim, largest=descending)

    @numpy_keywords
    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes[Self]:
        """Always in order, the first of equals first."""
        if not 0 <= k <= self._length(dim):
            raise ShapeError(f"topk: k must be from 0 to {self._length(dim)}, not {k}")
        order = self.argsort(dim, largest)
        indices = order.narrow(dim, 0, k) if self.shape else order
        return Extremes(self.gather(dim, indices), indices)

    def kthvalue(self, k: int, dim: int = -1, keepdim: bool = False) -> Extremes[Self]:
        if not 1 <= k <= self._length(dim):
            raise ShapeError(f"kthvalue: k must be from 1 to {self._length(dim)}, not {k}")
        order = self.argsort(dim)
        return self._at(dim, order.narrow(dim, k - 1, 1) if self.shape else order, keepdim)

    def _at(self, dim: int, indices: Self, keepdim: bool) -> Extremes[Self]:
        values = self.gather(dim, indices)
        return Extremes(values, indices) if keepdim else Extremes(values.squeeze(dim), indices.squeeze(dim))

    @numpy_keywords
    def median(self, dim: int | None = None, keepdim: bool = False) -> Self | Extremes[Self]:
        """The lower of two middle values, or NaN if there is one."""
        x, axis = (self.flatten(), 0) if dim is None else (self, dim)
        middle = x.kthvalue((x._length(axis) + 1) // 2, axis, keepdim=True).indices
        found = x._at(axis, x.argmax(axis, True).where(x.isnan().any(axis, True), middle), keepdim)
        return found.values if dim is None else found

    def quantile(
        self, q: Self | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
    ) -> Self:
        """Several quantiles lie along a further first dimension."""
        x, axis = (self.flatten(), 0) if dim is None or not self.shape else (self, dim)
        ordered, last = x.sort(axis).values.movedim(axis, 0), x.shape[axis] - 1
        if not isinstance(q, TensorMethods) and not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, not {q}")
        ranks = (q if isinstance(q, TensorMethods) else self.new_full((), q)) * last
        if interpolation != "linear":
            low, high = ranks.floor(), ranks.ceil()
            ranks = {"lower": low, "higher": high, "nearest": ranks.round(), "midpoint": (low + high) / 2}[
                interpolation
            ]
        below, above = (ordered[each.to(dtypes.int64)] for each in (ranks.floor(), ranks.ceil()))
        result = below.lerp(above, ranks.frac().reshape(ranks.shape + (1,) * (x.ndim - 1)))
        result = result.masked_fill(ordered[last].isnan(), math.nan)
        kept = [1 if each in self._axes(dim) else size for each, size in enumerate(self.shape)]
        return result.reshape((*ranks.shape, *kept)) if keepdim else result

    def searchsorted(
        self, values: Self | float, *, out_int32: bool = False, right: bool = False, side: str | None = None
    ) -> Self:
        """Where each value goes in this tensor's sorted last dimension, by binary search."""
        wanted = values if isinstance(values, TensorMethods) else self.new_full((), values, dtype=dtypes.float64)
        rows, length = wanted.flatten() if self.ndim == 1 else wanted, self.shape[-1]
        found = self.new_full(rows.shape, 0, dtype=dtypes.int64)
        for bit in reversed(range(length.bit_length())):
            further = found + (1 << bit)
            passed = self.gather(-1, further.clamp(max=length) - 1)
            too_far = passed > rows if right or side == "right" else passed >= rows
            found = found.where(too_far | (further > length), further)
        return found.reshape(wanted.shape).to(dtypes.int32 if out_int32 else dtypes.int64)

    def bucketize(self, boundaries: Self, *, out_int32: bool = False, right: bool = False) -> Self:
        return boundaries.searchsorted(self, out_int32=out_int32, right=right)

    @numpy_keywords
    def cumsum(self, dim: int, *, dtype: DTypeLike = None) -> Self:
        x = self._as(dtype)._with_dimensions()
        return x._apply("cumsum", axis=axis_of(dim, x.ndim)).reshape(self.shape)._as(dtype)

    def _scanned(self, dim: int, combine: Callable[[Self, Self], Self]) -> Self:
        """In log2(length) passes, each of which takes in the result from twice as far back."""
        x, length, reach = self._apply("clone"), self._length(dim), 1
        while reach < length:
            later = combine(x.narrow(dim, 0, length - reach), x.narrow(dim, reach, length - reach))
            x, reach = x.narrow(dim, 0, reach)._apply("cat", later, axis=axis_of(dim, x.ndim)), 2 * reach
        return x

    @numpy_keywords
    def cumprod(self, dim: int, *, dtype: DTypeLike = None) -> Self:
        x = self._as(dtype)
        return x._narrowed(x.to(dtypes.accumulator(x.dtype))._scanned(dim, lambda a, b: a * b))._as(dtype)

    @numpy_keywords
    def prod(self, dim: int | None = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Self:
        x, axis = (self.flatten(), 0) if dim is None else (self._with_dimensions(), dim)
        empty = x.sum(axis, True, dtype=dtype) + 1 if not x.shape[axis] else None
        last = x.cumprod(axis, dtype=dtype).narrow(axis, -1, 1) if empty is None else empty
        return last if keepdim and self.shape else last.squeeze(axis)

    def logcumsumexp(self, dim: int) -> Self:
        return self._narrowed(self._widened()._scanned(dim, lambda a, b: a.logaddexp(b)))

    def _running_extreme(self, dim: int, combine: Callable[[Self, Self], Self]) -> Extremes[Self]:
        best = self.detach()._scanned(dim, combine)
        along = (self._length(dim), *[1] * (self.ndim - axis_of(dim, self.ndim) - 1))
        places = self._arange(along[0]).reshape(along if self.shape else ())
        indices = places.where((self == best) | self.isnan(), 0)._scanned(dim, lambda a, b: a.maximum(b))
        return Extremes(self.gather(dim, indices), indices)

    def cummax(self, dim: int) -> Extremes[Self]:
        return self._running_extreme(dim, lambda a, b: a.maximum(b))

    def cummin(self, dim: int) -> Extremes[Self]:
        return self._running_extreme(dim, lambda a, b: a.minimum(b))

    @numpy_keywords
    def diff(self, n: int = 1, dim: int = -1, prepend: Self | None = None, append: Self | None = None) -> Self:
        first, *others = (each for each in (prepend, self, append) if each is not None)
        x = first._apply("cat", *others, axis=axis_of(dim, self.ndim)) if n else self
        for _ in range(n):
            earlier, later = x._along(dim, slice(None, -1)), x._along(dim, slice(1, None))
            x = later != earlier if x.dtype == dtypes.boolean else later - earlier
        return x

    def bincount(self, weights: Self | None = None, minlength: int = 0) -> Self:
        """It reads the largest value on the host. In a recorded step, use `scatter_add` or `one_hot(...).sum(0)`."""
        size = max(minlength, int(self.amax()) + 1 if self.numel() else 0)
        totals = self.new_full((size,), 0, dtype=dtypes.int64 if weights is None else weights.dtype)
        return totals._scattered(0, self, 1 if weights is None else weights, "sum")

    def histc(self, bins: int = 100, min: float = 0, max: float = 0) -> Self:
        """With `min` equal to `max`, the bins span the values."""
        x = self.detach().flatten()._widened()
        low, high = (x.amin(), x.amax()) if min == max else (x.new_full((), min), x.new_full((), max))
        low, high = low - (low == high), high + (low == high)
        places = ((x - low) * bins / (high - low)).nan_to_num().clamp(0, bins - 1).to(dtypes.int64)
        return self.new_full((bins,), 0).scatter_add(0, places, ((x >= low) & (x <= high)).to(self.dtype))

    def isin(self, test_elements: Self) -> Self:
        return (self.unsqueeze(-1) == test_elements.flatten()).any(-1)

    def unique_consecutive(
        self, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> Self | tuple[Self, ...]:
        return self._runs(False, return_inverse, return_counts, dim)

    def unique(
        self, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> Self | tuple[Self, ...]:
        return self._runs(True, return_inverse, return_counts, dim)

    def _runs(self, sort: bool, return_inverse: bool, return_counts: bool, dim: int | None) -> Self | tuple[Self, ...]:
        """One element, or one slice along `dim`, for each run of equal ones."""
        x = self.flatten() if dim is None else self._with_dimensions().movedim(dim, 0)
        rows, order = x.reshape(len(x), math.prod(x.shape[1:])), self._arange(len(x))
        for column in rows.unbind(1)[::-1] if sort else ():  # a stable sort by each key, the last one first
            order = order[column[order].argsort()]
        starts = (rows[order] != rows[order.roll(1)]).any(1) | (self._arange(len(x)) == 0)
        runs, results = starts.cumsum(0) - 1, [x[order[starts]].movedim(0, dim or 0)]
        if return_inverse:
            results.append(runs.scatter(0, order, runs).reshape(self.shape if dim is None else len(x)))
        if return_counts:
            results.append(runs.bincount())
        return tuple(results) if len(results) > 1 else results[0]

    def repeat_interleave(self, repeats: Self | int, dim: int | None = None, *, output_size: int | None = None) -> Self:
        """With a count for each element, their sum is read on the host unless `output_size` gives it."""
        x, axis = (self.flatten(), 0) if dim is None else (self, axis_of(dim, self.ndim))
        if isinstance(repeats, TensorMethods):
            ends = repeats.expand(x.shape[axis]).cumsum(0)
            total = int(ends[-1:].sum()) if output_size is None else output_size
            return x.index_select(axis, ends.searchsorted(self._arange(total), right=True))
        spread = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        return spread._apply("copy").flatten(axis, axis + 1)
