"""Sample calls of an op, which drive `gradcheck`, the parity tests and `bench --ops`."""

from dataclasses import dataclass

import numpy as np

from fastnn.core.backend import Shape, inverse
from fastnn.core.dtypes import DTypeLike
from fastnn.core.op import Op


@dataclass(frozen=True)
class Floats:
    """Standard normal values, or uniform ones within `between`."""

    shape: Shape
    between: tuple[float, float] | None = None
    order: Shape | None = None  # of the axes in memory
    grad: bool = True
    scale: float = 1.0

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        order = self.order or tuple(range(len(self.shape)))
        stored = [self.shape[axis] for axis in order]
        values = generator.uniform(*self.between, stored) if self.between else generator.normal(size=stored)
        return np.asarray(values * self.scale).transpose(inverse(order))


@dataclass(frozen=True)
class Integers:
    """Values from 0 to `below` - 1."""

    shape: Shape
    below: int
    dtype: DTypeLike = np.int64

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        return np.asarray(generator.integers(self.below, size=self.shape)).astype(self.dtype)


def image(*shape: int, scale: float = 1.0) -> Floats:
    """(N, C, H, W), channels-last in memory."""
    return Floats(shape, order=(0, 2, 3, 1), scale=scale)


Input = Floats | Integers | Shape | np.ndarray | float | None


class Case:
    """An op and its inputs: `Floats`, `Integers`, a shape (short for `Floats`), an array, a number or None."""

    def __init__(self, op: Op, *inputs: Input) -> None:
        self.op = op
        self.inputs = [Floats(value) if isinstance(value, tuple) else value for value in inputs]

    def draw(self, generator: np.random.Generator) -> list[tuple[np.ndarray | float | None, bool]]:
        """Each input's value (float64, if `Floats`), and whether it gets a gradient."""
        return [
            (value.draw(generator), getattr(value, "grad", False))
            if isinstance(value, Floats | Integers)
            else (value, False)
            for value in self.inputs
        ]

    def __str__(self) -> str:
        shown = [
            "×".join(map(str, x.shape)) or "()" if isinstance(x, Floats | Integers | np.ndarray) else str(x)
            for x in self.inputs
        ]
        return f"{self.op} on {', '.join(shown)}"
