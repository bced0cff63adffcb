"""Softmax and its logarithm, over the last axis."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastnn.core.arrays import as_rows
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.blocks import row_sums
from fastnn.core.cases import Case
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats


@Kernel
def softmax_rows(x: Array, log: bool = False, causal_rows: int = 0, masked_to_zero: bool = False) -> Array:
    """With `causal_rows`, the rows come in blocks of that many, and a block's row i sees columns 0 to i.

    With `masked_to_zero`, a row of nothing but -inf gives zeros, not NaN.
    """
    if causal_rows:
        future = _future(causal_rows, x.shape[1], x.dtype)
        x = (x.reshape(-1, *future.shape) + future).reshape(x.shape)
    largest = x[np.arange(len(x)), x.argmax(1), None]  # twice as fast as `max` on short rows
    if masked_to_zero:
        largest[largest == -np.inf] = 0
    shifted = np.subtract(x, largest, out=x if causal_rows else None)
    powers = np.exp(shifted, out=None if log else shifted)
    total = row_sums(powers)
    if log:
        return shifted - np.log(total)
    powers /= np.maximum(total, 1)  # under 1 only for a masked row
    return powers


@functools.lru_cache(maxsize=2)
def _future(rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    return np.triu(np.full((rows, columns), -np.inf, dtype), 1)


@Kernel
def softmax_rows_backward(g: Array, result: Array, log: bool = False) -> Array:
    if log:
        return g - np.exp(result) * row_sums(g)
    grad_x = g - np.vecdot(g, result)[:, None]
    grad_x *= result
    return grad_x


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
        ctx.save(result := softmax_rows(as_rows(x), self.log))
        return result.reshape(x.shape)

    def backward(self, ctx: Context, g: Array) -> Array:
        return softmax_rows_backward(as_rows(g), ctx.saved[0], self.log).reshape(g.shape)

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
