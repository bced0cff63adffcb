"""Reductions that are made of other ops. 16-bit inputs are widened first, since squares overflow them."""

from __future__ import annotations

import math
from typing import Any, Self

from fastnn.core import dtypes
from fastnn.core.methods import Dims, TensorMethods, listed


class StatisticsMethods(TensorMethods):
    def _widened(self) -> Any:
        return self.to(dtypes.accumulator(self.dtype)) if dtypes.is_float(self.dtype) else self.to(dtypes.float32)

    def _narrowed(self, result: Any) -> Self:
        return result.to(self.dtype) if dtypes.is_float(self.dtype) else result

    def _deviations(self, dim: Any, unbiased: bool | None, correction: float) -> tuple[Any, Dims, float]:
        if isinstance(dim, bool):  # PyTorch's var(unbiased)
            dim, unbiased = None, dim
        x = self._widened()
        count = x.numel() if dim is None else math.prod(x.shape[each] for each in listed(dim))
        return x - x.mean(dim, keepdim=True), dim, max(0.0, count - (correction if unbiased is None else unbiased))

    def var(self, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, correction: float = 1) -> Self:
        deviations, dim, count = self._deviations(dim, unbiased, correction)
        return self._narrowed(deviations.square().sum(dim, keepdim) / count)

    def std(self, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, correction: float = 1) -> Self:
        deviations, dim, count = self._deviations(dim, unbiased, correction)
        return self._narrowed(deviations.norm(2, dim, keepdim) / math.sqrt(count))

    def norm(self, p: float | str = 2, dim: Dims = None, keepdim: bool = False) -> Self:
        """The vector norm. Its gradient at zero is zero."""
        if (isinstance(p, str) and p != "fro") or (not isinstance(p, str) and p <= 0):
            raise NotImplementedError(f"norm takes 'fro' or a p above 0, not {p!r}")
        x, order = self._widened(), 2 if isinstance(p, str) else p
        if order in (1, math.inf):
            return self._narrowed(x.abs().sum(dim, keepdim) if order == 1 else x.abs().amax(dim, keepdim))
        total = (x.square() if order == 2 else x.abs() ** order).sum(dim, keepdim)
        nothing = total == 0
        total = total.masked_fill(nothing, 1)
        return self._narrowed((total.sqrt() if order == 2 else total ** (1 / order)).masked_fill(nothing, 0))

    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Self:
        x = self._widened()
        shift = x.detach().amax(dim, keepdim=True)
        shift = shift.masked_fill(shift.isinf(), 0)
        result = (x - shift).exp().sum(dim, keepdim=True).log() + shift
        return self._narrowed(result if keepdim else result.squeeze(dim))

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return (self != 0).sum(dim, keepdim) > 0

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return (self == 0).sum(dim, keepdim) == 0
