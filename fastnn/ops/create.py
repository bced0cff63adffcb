"""Ops that make a tensor from nothing. Their one input only says which device it goes on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fastnn.core import arrays, dtypes, random
from fastnn.core.arrays import Formula, Scalar, positions
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Shape, backend_of
from fastnn.core.cases import Case, Integers
from fastnn.core.op import Op, Spec, register
from fastnn.core.tensor import check_dtype

_ANCHOR = Integers((1,), 2)
_ALONG_LINE = Formula(lambda position, start, step: start + position * step)
_UNIFORM = Formula(lambda u, below: np.minimum(u, below))
_BOX_MULLER = Formula(lambda u, v: np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * math.pi * v))


@dataclass(frozen=True)
class Create(Op):
    differentiable_outputs = 0
    shape: Shape
    dtype: dtypes.DType

    def infer(self, anchor: Array) -> Spec:
        check_dtype(self.dtype, backend_of(anchor))
        self.require(min(self.shape, default=0) >= 0, f"sizes cannot be negative, as in {self.shape}")
        return Spec(self.shape, self.dtype)

    def blank(self, anchor: Array) -> Array:
        return arrays.empty(anchor, self.shape, self.dtype)


@register
@dataclass(frozen=True)
class Full(Create):
    name = "full"
    value: Scalar

    def forward(self, ctx: Context, anchor: Array) -> Array:
        return arrays.assign(self.blank(anchor), self.value)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((3, 5), dtypes.float32, 0.5), _ANCHOR)


@register
@dataclass(frozen=True)
class Arange(Create):
    name = "arange"
    start: float
    step: float

    def forward(self, ctx: Context, anchor: Array) -> Array:
        line = positions(anchor, self.shape[0])
        if (self.start, self.step) != (0, 1):
            exact = dtypes.int64 if isinstance(self.start + self.step, int) else dtypes.float64
            line = arrays.pointwise(_ALONG_LINE, line, self.start, self.step, dtype=exact)
        return arrays.cast(line, self.dtype)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((7,), dtypes.int64, 9, -2), _ANCHOR)
        yield Case(cls((7,), dtypes.float32, 0.5, 0.1), _ANCHOR)


@register
@dataclass(frozen=True)
class Rand(Create):
    """Uniform in [0, 1) from one call site, or standard normal from two."""

    name = "rand"
    sites: tuple[int, ...]

    def infer(self, anchor: Array) -> Spec:
        self.require(dtypes.is_float(self.dtype), f"it makes floats, not {self.dtype}")
        return super().infer(anchor)

    def forward(self, ctx: Context, anchor: Array) -> Array:
        noises = [random.noise(backend_of(anchor), site, self.shape) for site in self.sites]
        if len(noises) == 2:
            return arrays.pointwise(_BOX_MULLER, *noises, out=self.blank(anchor))
        below_one = 1 - float(ml_dtypes.finfo(self.dtype).epsneg)  # 16 bits would round some draws up to 1
        return arrays.pointwise(_UNIFORM, *noises, below_one, out=self.blank(anchor))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((3, 8), dtypes.float32, (1,)), _ANCHOR)
        yield Case(cls((3, 8), dtypes.float32, (1, 2)), _ANCHOR)
