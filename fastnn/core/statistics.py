"""A tensor's reductions. Those made of several ops widen 16-bit inputs first, since squares overflow them."""

from __future__ import annotations

import math
from typing import Self, overload

from fastnn.core import dtypes
from fastnn.core.arithmetic import ArithmeticMethods
from fastnn.core.dtypes import DTypeLike
from fastnn.core.methods import Dims, Extremes, axis_of, listed, numpy_keywords


class StatisticsMethods(ArithmeticMethods):
    def _axes(self, dim: Dims) -> tuple[int, ...]:
        """No dimension named, by None or by an empty sequence, means all."""
        named = () if dim is None else listed(dim)
        axes = tuple(sorted(axis_of(each, self.ndim) for each in named or range(self.ndim)))
        return axes if self.ndim else ()

    def _reduce(self, name: str, dim: Dims, keepdim: bool) -> Self:
        return self._apply(name, axes=self._axes(dim), keepdim=keepdim)

    @numpy_keywords
    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Self:
        return self._as(dtype)._reduce("sum", dim, keepdim)._as(dtype)

    @numpy_keywords
    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Self:
        return self._as(dtype)._reduce("mean", dim, keepdim)

    @numpy_keywords
    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("amax", dim, keepdim)

    @numpy_keywords
    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("amin", dim, keepdim)

    @overload
    def max(self, dim: Self | None = None) -> Self: ...
    @overload
    def max(self, dim: int, keepdim: bool = False) -> Extremes[Self]: ...
    @numpy_keywords
    def max(self, dim: Self | int | None = None, keepdim: bool = False) -> Self | Extremes[Self]:
        """The largest element, or `(values, indices)` along `dim`, or `maximum` with another tensor."""
        if isinstance(dim, ArithmeticMethods):
            return self.maximum(dim)
        return self.amax() if dim is None else Extremes(*self._reduce("max", dim, keepdim))

    @overload
    def min(self, dim: Self | None = None) -> Self: ...
    @overload
    def min(self, dim: int, keepdim: bool = False) -> Extremes[Self]: ...
    @numpy_keywords
    def min(self, dim: Self | int | None = None, keepdim: bool = False) -> Self | Extremes[Self]:
        if isinstance(dim, ArithmeticMethods):
            return self.minimum(dim)
        return self.amin() if dim is None else Extremes(*self._reduce("min", dim, keepdim))

    @numpy_keywords
    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Self:
        if dim is None:
            return self.flatten().argmax(0).reshape([1] * self.ndim * keepdim)
        return self.max(dim, keepdim).indices

    @numpy_keywords
    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Self:
        if dim is None:
            return self.flatten().argmin(0).reshape([1] * self.ndim * keepdim)
        return self.min(dim, keepdim).indices

    def aminmax(self, *, dim: int | None = None, keepdim: bool = False) -> tuple[Self, Self]:
        return self.amin(dim, keepdim), self.amax(dim, keepdim)

    def _widened(self) -> Self:
        return self.to(dtypes.accumulator(self.dtype)) if dtypes.is_float(self.dtype) else self.to(dtypes.float32)

    def _narrowed(self, result: Self) -> Self:
        return result.to(self.dtype) if dtypes.is_float(self.dtype) else result

    def _deviations(self, dim: Dims, unbiased: bool | None, correction: float | None) -> tuple[Self, Dims, float]:
        if isinstance(dim, bool):  # PyTorch's var(unbiased)
            dim, unbiased = None, dim
        x, lost = self._widened(), unbiased if unbiased is not None else 1 if correction is None else correction
        count = math.prod(x.shape[axis] for axis in x._axes(dim))
        return x - x.mean(dim, keepdim=True), dim, max(0.0, count - lost)

    @numpy_keywords
    def var(
        self, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, correction: float | None = 1
    ) -> Self:
        deviations, dim, count = self._deviations(dim, unbiased, correction)
        return self._narrowed(deviations.square().sum(dim, keepdim) / count)

    @numpy_keywords
    def std(
        self, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, correction: float | None = 1
    ) -> Self:
        deviations, dim, count = self._deviations(dim, unbiased, correction)
        return self._narrowed(deviations.norm(2, dim, keepdim) / math.sqrt(count))

    @numpy_keywords
    def norm(self, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DTypeLike = None) -> Self:
        """The vector norm. Its gradient at zero is zero."""
        if dtype is not None:
            return self.to(dtype).norm(p, dim, keepdim)
        if isinstance(p, str) and p != "fro":
            raise NotImplementedError(f"norm takes 'fro' or a number for p, not {p!r}")
        x, order = self._widened(), 2 if p is None or isinstance(p, str) else p
        if order in (0, 1):
            return self._narrowed((x.abs() if order else (x != 0).to(x.dtype)).sum(dim, keepdim))
        if math.isinf(order):
            return self._narrowed(x.abs()._reduce("amax" if order > 0 else "amin", dim, keepdim))
        if order < 1:  # the slope at zero is infinite
            x = x.masked_fill(x == 0, 0)
        total = (x.square() if order == 2 else x.abs() ** order).sum(dim, keepdim)
        nothing = total == 0
        total = total.masked_fill(nothing, 1)
        return self._narrowed((total.sqrt() if order == 2 else total ** (1 / order)).masked_fill(nothing, 0))

    def renorm(self, p: float, dim: int, maxnorm: float) -> Self:
        """Scale down each slice along `dim` whose norm is over `maxnorm`."""
        norms = self.norm(p, [axis for axis in range(self.ndim) if axis != axis_of(dim, self.ndim)], keepdim=True)
        return self * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1.0)

    def cov(self, *, correction: int = 1) -> Self:
        """Each row is a variable."""
        rows = self if self.ndim == 2 else self.reshape(1, -1)
        centred = rows - rows.mean(1, keepdim=True)
        return (centred @ centred.T / max(rows.shape[1] - correction, 0)).squeeze()

    def corrcoef(self) -> Self:
        scales = self.std(-1) if self.ndim == 2 else self.std().reshape(1)
        return (self.cov() / scales.outer(scales).squeeze()).clamp(-1, 1)

    def dist(self, other: Self, p: float = 2) -> Self:
        return (self - other).norm(p)

    @numpy_keywords
    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Self:
        x = self._widened()
        shift = x.detach().amax(dim, keepdim=True)
        shift = shift.masked_fill(shift.isinf(), 0)
        result = (x - shift).exp().sum(dim, keepdim=True).log() + shift
        return self._narrowed(result if keepdim else result.squeeze(self._axes(dim)))

    @numpy_keywords
    def nansum(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self.masked_fill(self.isnan(), 0).sum(dim, keepdim)

    @numpy_keywords
    def nanmean(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self.nansum(dim, keepdim) / (~self.isnan()).sum(dim, keepdim)

    @numpy_keywords
    def count_nonzero(self, dim: Dims = None) -> Self:
        return (self != 0).sum(dim)

    @numpy_keywords
    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return (self != 0).sum(dim, keepdim) > 0

    @numpy_keywords
    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return (self == 0).sum(dim, keepdim) == 0

    def equal(self, other: Self) -> bool:
        return self.shape == other.shape and bool((self == other).all())

    def allclose(self, other: Self, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
        return bool(self.isclose(other, rtol, atol, equal_nan).all())
