"""Stable sorting. Equal keys keep their order, and NaN counts as the largest, as in PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.op import Op, Spec, register


@Kernel
def argsort_rows(keys: np.ndarray, descending: bool = False) -> np.ndarray:
    """For each row of a matrix, the column numbers that put it in order."""
    if not descending:
        return np.argsort(keys, kind="stable")
    return keys.shape[1] - 1 - np.argsort(keys[:, ::-1], kind="stable")[:, ::-1]


@register
@dataclass(frozen=True)
class Argsort(Op):
    """Along the last axis."""

    name = "argsort"
    differentiable_outputs = 0
    descending: bool = False

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, dtypes.int64)

    def forward(self, ctx: Context, x: Array) -> Array:
        return argsort_rows(arrays.as_rows(x), self.descending).reshape(x.shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), Floats((2, 3, 7), grad=False))
        yield Case(cls(descending=True), Floats((2, 300), grad=False))
        yield Case(cls(descending=True), Integers((700,), 9))
