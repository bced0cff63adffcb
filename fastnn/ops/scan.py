"""Cumulative sums."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core import dtypes
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, Integers, image
from fastnn.core.dtypes import DType
from fastnn.core.op import Op, Spec, register


def summed_dtype(dtype: DType) -> DType:
    return dtype if dtypes.is_float(dtype) else dtypes.int64


@Kernel
def cumsum(x: np.ndarray, axis: int) -> np.ndarray:
    running = dtypes.float64 if dtypes.is_float(x.dtype) else dtypes.int64  # a float32 running sum would drift
    return np.cumsum(x, axis, running).astype(summed_dtype(x.dtype), copy=False)


@register
@dataclass(frozen=True)
class Cumsum(Op):
    name = "cumsum"
    axis: int

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, summed_dtype(x.dtype))

    def forward(self, ctx: Context, x: Array) -> Array:
        return cumsum(x, self.axis)

    def backward(self, ctx: Context, g: Array) -> Array:
        reverse = (*[slice(None)] * self.axis, slice(None, None, -1))
        return cumsum(g[reverse], self.axis)[reverse]

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(1), (2, 70))
        yield Case(cls(2), image(2, 3, 5, 2))
        yield Case(cls(0), Integers((1100, 2), 2, bool))
