"""Softmax and its logarithm, over the last axis."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastnn.compiler.pipeline import fused
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import MULTIPLY, Formula, pointwise, positions
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.core.cases import Case
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats

_UP_TO_DIAGONAL = Formula(lambda x, row, column: np.where(column <= row, x, -np.inf))
_FINITE_SHIFT = Formula(lambda largest: np.where(largest == -np.inf, 0, largest))
_POWER = Formula(lambda x, shift: np.exp(x - shift))
_SHARE = Formula(lambda total: 1 / np.maximum(total, 1))  # it is under 1 only for a row that is all masked
_LOG = Formula(lambda total: np.log(total))
_LOG_SHARE = Formula(lambda x, largest, log_total: x - largest - log_total)
_SLOPE = Formula(lambda g, result, along: (g - along) * result)
_LOG_SLOPE = Formula(lambda g, result, total: g - np.exp(result) * total)


def _powers(x: Array, shift: Array) -> tuple[Array, Array]:
    powers = pointwise(_POWER, x, shift, dtype=dtypes.accumulator(x.dtype))
    return powers, arrays.reduce(powers, "sum", (x.ndim - 1,))


@fused
def softmax_rows(x: Array, causal: bool = False, masked_to_zero: bool = False) -> Array:
    """With `causal`, row i sees columns 0 to i. With `masked_to_zero`, a row of -inf gives zeros, not NaN."""
    if causal:
        x = pointwise(_UP_TO_DIAGONAL, x, positions(x, x.shape[-2])[:, None], positions(x, x.shape[-1]), dtype=x.dtype)
    largest = arrays.reduce(x, "max", (x.ndim - 1,))
    powers, total = _powers(x, pointwise(_FINITE_SHIFT, largest) if masked_to_zero else largest)
    return pointwise(MULTIPLY, powers, pointwise(_SHARE, total), dtype=x.dtype)


@fused
def softmax_rows_backward(g: Array, result: Array) -> Array:
    terms = pointwise(MULTIPLY, result, g, dtype=dtypes.accumulator(g.dtype))
    return pointwise(_SLOPE, g, result, arrays.reduce(terms, "sum", (g.ndim - 1,)), out=arrays.empty_like(result))


@fused
def log_softmax_rows(x: Array) -> Array:
    largest = arrays.reduce(x, "max", (x.ndim - 1,))
    return pointwise(_LOG_SHARE, x, largest, pointwise(_LOG, _powers(x, largest)[1]), dtype=x.dtype)


@fused
def log_softmax_rows_backward(g: Array, result: Array) -> Array:
    return pointwise(_LOG_SLOPE, g, result, arrays.reduce(g, "sum", (g.ndim - 1,)), out=arrays.empty_like(result))


@register
@dataclass(frozen=True)
class Softmax(Op):
    name = "softmax"
    log: ClassVar[bool] = False

    def infer(self, x: Spec) -> Spec:
        require_same_floats(self, x)
        self.require(x.ndim and x.shape[-1], f"there is nothing to normalise in shape {x.shape}")
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(result := log_softmax_rows(x) if self.log else softmax_rows(x))
        return result

    def backward(self, ctx: Context, g: Array) -> Array:
        return (log_softmax_rows_backward if self.log else softmax_rows_backward)(g, ctx.saved[0])

    @classmethod
    def cases(cls) -> Iterator[Case]:
        return (Case(cls(), shape) for shape in [(2, 3, 16), (3, 33), (2, 1)])

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), (65536, 1024))


@register
class LogSoftmax(Softmax):
    name = "log_softmax"
    log = True
