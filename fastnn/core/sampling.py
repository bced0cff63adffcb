"""A tensor's methods that draw random numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from fastnn.core import dtypes
from fastnn.core.backend import Shape
from fastnn.core.generator import Generator
from fastnn.core.inplace import InPlaceMethods

_MOST_CLOCKS = 1 << 24


class SamplingMethods(InPlaceMethods):
    if TYPE_CHECKING:

        def _noise(self, kind: str, generator: Generator | None = None, shape: Shape | None = None) -> Self: ...

    def uniform_(self, first: float = 0.0, second: float = 1.0, *, generator: Generator | None = None) -> Self:
        return self.copy_(self._noise("rand", generator) * (second - first) + first)

    def normal_(
        self,
        first: float = 0.0,
        second: float = 1.0,
        *,
        mean: float | None = None,
        std: float | None = None,
        generator: Generator | None = None,
    ) -> Self:
        """The mean and the standard deviation, by position or by name."""
        noise = self._noise("randn", generator)
        return self.copy_(noise * (second if std is None else std) + (first if mean is None else mean))

    def bernoulli_(self, p: Self | float = 0.5, *, generator: Generator | None = None) -> Self:
        return self.copy_(self._noise("rand", generator) < p)

    def exponential_(self, lambd: float = 1.0, *, generator: Generator | None = None) -> Self:
        return self.copy_(-self._noise("rand", generator).clamp(min=2.0**-25).log() / lambd)

    def bernoulli(self, p: float | None = None, *, generator: Generator | None = None) -> Self:
        return (self._noise("rand", generator) < (self if p is None else p)).to(self.dtype)

    def multinomial(self, num_samples: int, replacement: bool = False, *, generator: Generator | None = None) -> Self:
        """Draws along the last dimension, in proportion to the values, by a race of exponential clocks."""
        weights, (*batch, size) = self.detach().to(dtypes.float64), self.shape
        if replacement and num_samples * size > _MOST_CLOCKS:  # then invert the cumulative distribution
            coarse, fine = (weights._noise("rand", generator, (*batch, num_samples)) for _ in range(2))  # 24 bits each
            totals = weights.cumsum(-1)
            return totals.searchsorted((coarse + fine * 2.0**-24) * totals[..., -1:], right=True)
        draws = weights._noise("rand", generator, (*batch, num_samples if replacement else 1, size))
        speeds = weights.unsqueeze(-2) / -(draws + 2.0**-25).log()
        return speeds.argmax(-1) if replacement or num_samples == 1 else speeds.squeeze(-2).topk(num_samples).indices
