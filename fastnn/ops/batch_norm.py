"""Batch normalisation. Its functions take channels-last arrays, and vectors with a value for each channel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from fastnn.compiler.pipeline import fused
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import IDENTITY, MULTIPLY, Formula, as_matrix, channels_first, channels_last, pointwise
from fastnn.core.autograd import Context
from fastnn.core.backend import A_co, Array
from fastnn.core.cases import Case, Floats, image
from fastnn.core.expression import rsqrt
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats

INVERSE_STD = Formula(lambda variance, eps: rsqrt(variance + eps))
NORMALIZED = Formula(lambda x, mean, scale, bias: (x - mean) * scale + bias)
ALONG_DEVIATION = Formula(lambda g, x, mean: g * (x - mean))
INPUT_GRADIENT = Formula(lambda g, x, mean, scale, slope, offset: g * scale + ((x - mean) * slope + offset))
_DIFFERENCE = Formula(lambda x, y: x - y)
_MEAN = Formula(lambda shift, total, share: shift + total * share)
_VARIANCE = Formula(lambda total, squares, share: np.maximum(squares * share - (total * share) ** 2, 0))
_FOLLOWED = Formula(lambda running, fresh, correction, momentum: running + momentum * (fresh * correction - running))
_SLOPE = Formula(lambda along, scale, inverse, share: along * scale * inverse * inverse * -share)
_OFFSET = Formula(lambda total, scale, share: total * scale * -share)


def column_moments(x: Array) -> tuple[Array, Array]:
    """The mean and variance down the rows of (..., rows, C), in one pass.

    The sums are of x - x[0]: a shift by any sample keeps the variance's digits under a large mean. bf16 has too few
    digits to lose any that way, and with no shift the sums can ride on the kernel that makes x.
    """
    real, rows, share = dtypes.accumulator(x.dtype), (x.ndim - 2,), 1 / max(x.shape[-2], 1)
    shift = 0.0 if x.dtype == dtypes.bfloat16 else x[..., :1, :]
    shifted = pointwise(_DIFFERENCE, x, shift, dtype=real)
    total, squares = (arrays.reduce(each, "sum", rows) for each in (shifted, pointwise(MULTIPLY, shifted, shifted)))
    return pointwise(_MEAN, shift, total, share, dtype=real), pointwise(_VARIANCE, total, squares, share)


class Coefficients(NamedTuple, Generic[A_co]):
    """The result is (x - mean) × scale + bias."""

    mean: A_co
    inverse: A_co  # of the standard deviation
    scale: A_co


def coefficients_of(x: Array, weight: Array | None, running: tuple[Array, ...], op: "BatchNorm") -> Coefficients:
    """In training, from the batch, and the running mean and variance move towards it."""
    real, count = dtypes.accumulator(x.dtype), x.size // x.shape[-1]
    if op.training:
        mean, variance = (each[0] for each in column_moments(as_matrix(x)))
        if running[0] is not None:
            pointwise(_FOLLOWED, running[0], mean, 1.0, op.momentum, out=running[0])
            pointwise(_FOLLOWED, running[1], variance, count / (count - 1), op.momentum, out=running[1])
    else:
        mean, variance = pointwise(IDENTITY, running[0], dtype=real), running[1]
    inverse = pointwise(INVERSE_STD, variance, op.eps, dtype=real)
    return Coefficients(mean, inverse, inverse if weight is None else pointwise(MULTIPLY, inverse, weight, dtype=real))


class GradientSums(NamedTuple):
    """The gradients of the weight and the bias. That of x is g × scale + (x - mean) × slope + offset."""

    weight: Array
    bias: Array
    slope: Array
    offset: Array


def gradient_sums(g: Array, x: Array, own: Coefficients, count: int) -> GradientSums:
    """`count` values went into each channel's statistics: none, if those are fixed."""
    g, x, share = as_matrix(g), as_matrix(x), 1 / count if count else 0.0
    along = arrays.reduce(pointwise(ALONG_DEVIATION, g, x, own.mean, dtype=own.mean.dtype), "sum", (0,))[0]
    total = arrays.reduce(g, "sum", (0,))[0]
    slope, offset = pointwise(_SLOPE, along, own.scale, own.inverse, share), pointwise(_OFFSET, total, own.scale, share)
    return GradientSums(pointwise(MULTIPLY, along, own.inverse), total, slope, offset)


@fused
def normalize_channels(
    x: Array, weight: Array | None, bias: Array | None, running: tuple[Array, ...], op: "BatchNorm"
) -> tuple[Array, Coefficients]:
    own = coefficients_of(x, weight, running, op)
    return pointwise(NORMALIZED, x, own.mean, own.scale, 0.0 if bias is None else bias, dtype=x.dtype), own


@fused
def normalize_channels_backward(g: Array, x: Array, own: Coefficients, op: "BatchNorm") -> tuple[Array, Array, Array]:
    sums = gradient_sums(g, x, own, op.count(x))
    if not op.training:
        return pointwise(MULTIPLY, g, own.scale, dtype=x.dtype), sums.weight, sums.bias
    grad_x = pointwise(INPUT_GRADIENT, g, x, own.mean, own.scale, sums.slope, sums.offset, dtype=x.dtype)
    return grad_x, sums.weight, sums.bias


@register
@dataclass(frozen=True)
class BatchNorm(Op):
    """Inputs: x (N, C, ...), weight, bias, running mean and running variance."""

    name = "batch_norm"
    float32_inputs = (1, 2, 3, 4)
    training: bool = True
    momentum: float = 0.1
    eps: float = 1e-5

    def infer(self, x: Spec, *vectors: Spec | None) -> Spec:
        require_same_floats(self, x)
        self.require(x.ndim >= 2, f"it needs shape (N, C, ...), and got {x.shape}")
        for each in filter(lambda each: each is not None, vectors):
            assert each is not None
            self.require(each.shape == x.shape[1:2], f"it has {each.size} channels, and got shape {x.shape}")
            self.require(dtypes.is_float(each.dtype), "its weights and statistics must be floats")
        self.require(self.training or vectors[2] is not None, "evaluation needs running statistics")
        self.require(
            not self.training or x.size > x.shape[1],
            f"training needs more than one value a channel, and got shape {x.shape}: use a larger batch",
        )
        return Spec(x.shape, x.dtype)

    def count(self, x: Array) -> int:
        return x.size // x.shape[-1] * self.training

    def forward(self, ctx: Context, x: Array, weight: Array | None, bias: Array | None, *running: Array) -> Array:
        result, own = normalize_channels(x := channels_last(x), weight, bias, running, self)
        ctx.save(x, own)
        return channels_first(result)

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        grad_x, *vectors = normalize_channels_backward(channels_last(g), ctx.saved[0], ctx.saved[1], self)
        return channels_first(grad_x), *vectors

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), image(3, 8, 2, 3), *per_channel(8))
        yield Case(cls(), (4, 3, 5), None, None, None, None)
        yield Case(cls(training=False), (5, 3), *per_channel(3))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), image(128, 256, 56, 56), *per_channel(256))


def per_channel(channels: int) -> list[Floats]:
    shape = (channels,)
    return [Floats(shape), Floats(shape), Floats(shape, grad=False), Floats(shape, (0.5, 2), grad=False)]
