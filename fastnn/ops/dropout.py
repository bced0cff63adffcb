"""Dropout. No mask is stored: the backward pass draws the same noise again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from fastnn.core import arrays, random
from fastnn.core.arrays import Formula
from fastnn.core.autograd import Context
from fastnn.core.backend import A_co, Array, Shape, backend_of
from fastnn.core.cases import Case, image
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats

_DROP = Formula(lambda x, noise, p, scale: np.where(noise >= p, x * scale, 0))


class Mask(NamedTuple, Generic[A_co]):
    noise: random.Noise[A_co]
    p: float
    scale: float

    def apply(self, x: Array) -> Array:
        return arrays.pointwise(_DROP, x, *self)


@register
@dataclass(frozen=True)
class Dropout(Op):
    """With `leading_axes`, one draw serves everything along the axes after those: 2 drops whole channels."""

    name = "dropout"
    p: float
    site: int
    leading_axes: int | None = None

    def mask(self, like: Array, shape: Shape) -> Mask:
        kept = len(shape) if self.leading_axes is None else self.leading_axes
        noise = random.noise(backend_of(like), self.site, shape[:kept] + (1,) * (len(shape) - kept))
        threshold = round(self.p * 2**24) / 2**24  # on the noise's own grid, so every dtype drops alike
        return Mask(noise, threshold, 1 / (1 - self.p) if self.p < 1 else 0.0)

    def infer(self, x: Spec) -> Spec:
        require_same_floats(self, x)
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(mask := self.mask(x, x.shape))
        return mask.apply(x)

    def backward(self, ctx: Context, g: Array) -> Array:
        return ctx.saved[0].apply(g)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(0.3, site=1), (5, 16))
        yield Case(cls(0.5, site=2), image(2, 8, 3, 2))
        yield Case(cls(0.5, site=3, leading_axes=2), image(3, 8, 2, 2))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(0.1, site=0), (16384, 4096))


def dropout_op(p: float, training: bool = True, leading_axes: int | None = None) -> Dropout | None:
    """The op for one call site, or None where it would drop nothing."""
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be between 0 and 1, not {p}")
    return Dropout(float(p), random.next_site(), leading_axes) if training and p else None
