"""Group normalisation. Each channel's sums run down its pixels first, which reads channels-last images in order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fastnn.compiler.pipeline import fused
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import MULTIPLY, Formula, channels_first, channels_last, pointwise
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.core.cases import Case, image
from fastnn.core.op import Op, Spec, register
from fastnn.ops.batch_norm import ALONG_DEVIATION, INPUT_GRADIENT, INVERSE_STD, NORMALIZED, Coefficients, column_moments
from fastnn.ops.matmul import require_same_floats

_ABOUT_GROUP_MEAN = Formula(lambda variance, own_mean, mean: variance + (own_mean - mean) * (own_mean - mean))
_SLOPE = Formula(lambda along, inverse, share: along * inverse * inverse * -share)


def _group_mean(values: Array, groups: int) -> Array:
    """Of (N, 1, C), for each channel of each group."""
    split = values.reshape((values.shape[0], groups, values.shape[2] // groups))
    mean = pointwise(MULTIPLY, arrays.reduce(split, "sum", (2,)), 1 / split.shape[2], out=arrays.empty_like(split))
    return mean.reshape(values.shape)


@fused
def normalize_groups(x: Array, weight: Array | None, bias: Array | None, op: "GroupNorm") -> tuple[Array, Coefficients]:
    """x is (N, pixels, C)."""
    own_mean, own_variance = column_moments(x)
    mean = _group_mean(own_mean, op.groups)
    variance = _group_mean(pointwise(_ABOUT_GROUP_MEAN, own_variance, own_mean, mean), op.groups)
    inverse = pointwise(INVERSE_STD, variance, op.eps)
    scale = inverse if weight is None else pointwise(MULTIPLY, inverse, weight, dtype=inverse.dtype)
    result = pointwise(NORMALIZED, x, mean, scale, 0.0 if bias is None else bias, dtype=x.dtype)
    return result, Coefficients(mean, inverse, scale)


@fused
def normalize_groups_backward(g: Array, x: Array, own: Coefficients, op: "GroupNorm") -> tuple[Array, Array, Array]:
    share = 1 / max(x.shape[1], 1)
    along = arrays.reduce(pointwise(ALONG_DEVIATION, g, x, own.mean, dtype=own.mean.dtype), "sum", (1,))
    total = arrays.reduce(g, "sum", (1,))
    slope = pointwise(_SLOPE, _group_mean(pointwise(MULTIPLY, along, own.scale), op.groups), own.inverse, share)
    offset = pointwise(MULTIPLY, _group_mean(pointwise(MULTIPLY, total, own.scale), op.groups), -share)
    grad_x = pointwise(INPUT_GRADIENT, g, x, own.mean, own.scale, slope, offset, dtype=x.dtype)
    return grad_x, pointwise(MULTIPLY, along, own.inverse), total


def _as_pixels(images: Array) -> Array:
    return channels_last(images).reshape((images.shape[0], math.prod(images.shape[2:]), images.shape[1]))


def _as_images(pixels: Array, like: Array) -> Array:
    return channels_first(arrays.reshape(pixels, (like.shape[0], *like.shape[2:], like.shape[1])))


@register
@dataclass(frozen=True)
class GroupNorm(Op):
    """Inputs: x (N, C, ...), weight and bias."""

    name = "group_norm"
    float32_inputs = (1, 2)
    groups: int
    eps: float = 1e-5

    def infer(self, x: Spec, *vectors: Spec | None) -> Spec:
        require_same_floats(self, x)
        splits = x.ndim >= 2 and self.groups > 0 and x.shape[1] and x.shape[1] % self.groups == 0
        self.require(splits, f"it cannot split the channels of shape {x.shape} into {self.groups} groups")
        for each in vectors:
            if each is not None:
                self.require(each.shape == x.shape[1:2], f"it has {each.size} channels, and got shape {x.shape}")
                self.require(dtypes.is_float(each.dtype), "its weights must be floats")
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, weight: Array, bias: Array) -> Array:
        if not x.size:
            return arrays.empty_like(x)
        result, own = normalize_groups(pixels := _as_pixels(x), weight, bias, self)
        ctx.save(pixels, own)
        return _as_images(result, x)

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        if not g.size:
            return (g,)
        grad_x, *vectors = normalize_groups_backward(_as_pixels(g), ctx.saved[0], ctx.saved[1], self)
        return _as_images(grad_x, g), *vectors

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(4), image(3, 8, 3, 4), (8,), (8,))
        yield Case(cls(1), (2, 3, 5), None, None)
        yield Case(cls(2), (3, 24), (24,), None)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(32), image(128, 256, 32, 32), (256,), (256,))
