"""Sums, means and extremes, over all axes or some."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Formula, Reduction, positions
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Shape, Shaped, memory_order
from fastnn.core.cases import Case, image
from fastnn.core.op import Op, Spec, register

_IS_WINNER = Formula(lambda x, best: (x == best) | (x != x))  # a NaN wins, as in PyTorch
_SHARE = Formula(lambda g, x, best, ties: np.where((x == best) | (x != x), g / ties, 0))
_WHERE_WON = Formula(lambda won, position, past: np.where(won, position, past))
_AT = Formula(lambda g, chosen: np.where(chosen, g, 0))
_EQUAL = Formula(lambda x, y: x == y)


@dataclass(frozen=True)
class Reduce(Op):
    axes: Shape
    keepdim: bool = False

    def _shape(self, shape: Shape, keepdim: bool) -> Shape:
        kept = [1 if axis in self.axes else size for axis, size in enumerate(shape)]
        return tuple(size for axis, size in enumerate(kept) if keepdim or axis not in self.axes)

    def _count(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def _spec(self, x: Shaped, dtype: dtypes.DType) -> Spec:
        self.require(len(set(self.axes)) == len(self.axes), f"a dimension is named twice in {self.axes}")
        return Spec(self._shape(x.shape, self.keepdim), dtype)

    def _finished(self, result: Array, x: Array) -> Array:
        return arrays.reshape(result, self._shape(x.shape, self.keepdim))

    def _with_axes(self, ctx: Context, g: Array) -> Array:
        return arrays.reshape(g, self._shape(ctx.inputs[0].shape, keepdim=True))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((0, 1)), (5, 7))
        yield Case(cls((1,), keepdim=True), (2, 37, 8))
        yield Case(cls((0, 2)), (3, 4, 5))
        yield Case(cls((2, 3)), image(2, 8, 3, 3))
        yield Case(cls((1,)), (3, 40))


@register
class Sum(Reduce):
    name = "sum"

    def infer(self, x: Shaped) -> Spec:
        return self._spec(x, x.dtype if dtypes.is_float(x.dtype) else dtypes.int64)

    def forward(self, ctx: Context, x: Array) -> Array:
        return self._finished(arrays.cast(arrays.reduce(x, "sum", self.axes), self.infer(x).dtype), x)

    def backward(self, ctx: Context, g: Array) -> Array:
        return arrays.broadcast(self._with_axes(ctx, g), ctx.inputs[0].shape)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls((0,)), (65536, 2304))
        yield Case(cls((1,)), (65536, 2304))


@register
class Mean(Reduce):
    name = "mean"

    def infer(self, x: Spec) -> Spec:
        self.require(dtypes.is_float(x.dtype), f"it needs floats, not {x.dtype}: convert with .float()")
        return self._spec(x, x.dtype)

    def forward(self, ctx: Context, x: Array) -> Array:
        share = 1 / count if (count := self._count(x.shape)) else math.nan
        ctx.save(share, memory_order(x))
        total = arrays.reduce(x, "sum", self.axes)
        return self._finished(arrays.pointwise(arrays.MULTIPLY, total, share, dtype=x.dtype), x)

    def backward(self, ctx: Context, g: Array) -> Array:
        share, order = ctx.saved
        out = arrays.empty_in_order(g, ctx.inputs[0].shape, order)
        return arrays.pointwise(arrays.MULTIPLY, self._with_axes(ctx, g), share, out=out)


class _Extreme(Reduce):
    """Elements that tie share the gradient."""

    how: ClassVar[Reduction]

    def infer(self, x: Spec) -> Spec | tuple[Spec, ...]:
        self.require(self._count(x.shape), f"{x.shape} has no elements along {self.axes}")
        return self._spec(x, x.dtype)

    def forward(self, ctx: Context, x: Array) -> Array | tuple[Array, ...]:
        best = arrays.reduce(x, self.how, self.axes)
        ctx.save(x, best)
        return self._finished(best, x)

    def backward(self, ctx: Context, g: Array) -> Array:
        x, best = ctx.saved
        ties = arrays.reduce(arrays.pointwise(_IS_WINNER, x, best, dtype=dtypes.boolean), "sum", self.axes)
        return arrays.pointwise(_SHARE, self._with_axes(ctx, g), x, best, ties, dtype=g.dtype)


class _IndexedExtreme(_Extreme):
    """Along one axis, with the index of the first winner, which takes all the gradient."""

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        super().infer(x)
        return self._spec(x, x.dtype), self._spec(x, dtypes.int64)

    def forward(self, ctx: Context, x: Array) -> tuple[Array, Array]:
        length = self._count(x.shape)
        along = [length if axis in self.axes else 1 for axis in range(x.ndim)]
        position = arrays.reshape(positions(x, length), along)
        best = arrays.reduce(x, self.how, self.axes)
        won = arrays.pointwise(_IS_WINNER, x, best, dtype=dtypes.boolean)
        first = arrays.reduce(arrays.pointwise(_WHERE_WON, won, position, length), "min", self.axes)
        ctx.save(position, first)
        return self._finished(best, x), self._finished(first, x)

    def backward(self, ctx: Context, g: Array) -> Array:
        chosen = arrays.pointwise(_EQUAL, *ctx.saved, dtype=dtypes.boolean)
        return arrays.pointwise(_AT, self._with_axes(ctx, g), chosen)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        return (case for case in super().cases() if isinstance(case.op, Reduce) and len(case.op.axes) == 1)


@register
class Amax(_Extreme):
    name = "amax"
    how = "max"


@register
class Amin(_Extreme):
    name = "amin"
    how = "min"


@register
class Max(_IndexedExtreme):
    name = "max"
    how = "max"


@register
class Min(_IndexedExtreme):
    name = "min"
    how = "min"
