"""Telling a sequence model where each element is. Inputs are (..., length, width).

`positions`, where given, holds each element's number and takes the place of 0, 1, 2 and so on.
"""

import numpy as np

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, tensor
from fastnn.errors import ShapeError
from fastnn.nn import functional as F
from fastnn.nn import init
from fastnn.nn.module import Module, Parameter, blank
from fastnn.ops.functions import stack


def _length(x: Tensor) -> int:
    if x.ndim < 2:
        raise ShapeError(f"positions need a sequence of vectors, and got shape {x.shape}")
    return x.shape[-2]


def _waves(x: Tensor, base: float, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """The cosine and the sine of an angle for each position and each pair of features."""
    if base <= 0:
        raise ValueError(f"base must be above 0, not {base}")
    dtype, speeds = dtypes.accumulator(x.dtype), base ** -(np.arange(0, x.shape[-1], 2) / x.shape[-1])
    if positions is None:  # constants, which cost a recorded step nothing
        table = np.outer(np.arange(_length(x)), speeds)
        return tensor(np.cos(table), dtype, x.device), tensor(np.sin(table), dtype, x.device)
    angles = positions.unsqueeze(-1) * tensor(speeds, dtype, x.device)
    return angles.cos(), angles.sin()


class SinusoidalPositions(Module):
    """Adds the fixed waves of the first Transformer: sines at even features and cosines at odd ones."""

    def __init__(self, embed_dim: int, base: float = 10000.0) -> None:
        self.embed_dim, self.base = embed_dim, base

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        cos, sin = _waves(x, self.base, positions)
        return x + stack([sin, cos], -1).flatten(-2)[..., : self.embed_dim].to(x.dtype)


class LearnedPositions(Module):
    """Adds a trained vector for each position."""

    def __init__(self, max_length: int, embed_dim: int) -> None:
        self.max_length, self.embed_dim = max_length, embed_dim
        self.weight = Parameter(init.normal_(blank((max_length, embed_dim)), std=0.02))
        self.weight.role = "table"

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is not None:
            return x + F.embedding(positions, self.weight)
        if _length(x) > self.max_length:
            raise ShapeError(f"a sequence of {_length(x)} is longer than the {self.max_length} learned positions")
        return x + (self.weight if _length(x) == self.max_length else self.weight[: _length(x)])


class RotaryPositions(Module):
    """Rotates queries or keys so that their dot products depend on how far apart they are."""

    def __init__(self, base: float = 10000.0) -> None:
        self.base = base

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        cos, sin = _waves(x, self.base, positions)
        if cos.ndim == 3 and x.ndim == 4:  # (batch, length) positions serve every head
            cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        return F.rotary(x, cos, sin)
