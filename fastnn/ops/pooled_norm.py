"""BatchNorm, ReLU and max-pool as one op, so that the normalised images never reach memory at their full size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.compiler.pipeline import fused
from fastnn.core import arrays
from fastnn.core.arrays import Formula, channels_first, channels_last, pointwise
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, image
from fastnn.core.op import FusedOp, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops import batch_norm
from fastnn.ops.batch_norm import BatchNorm, Coefficients, GradientSums, per_channel
from fastnn.ops.pool import MaxPool2d, max_pool, max_unpool, pooled_spec
from fastnn.ops.window import Window

_THROUGH_RELU = Formula(lambda g, x, mean, scale, bias: np.where((x - mean) * scale + bias > 0, g, 0))


@Kernel
def normalize_and_pool(
    x: np.ndarray, own: Coefficients[np.ndarray], bias: np.ndarray, op: "PooledNorm"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The result, each window's winning tap, and its x. A window that the ReLU shuts has no winner."""
    signs = np.where(own.scale < 0, -1, 1).astype(x.dtype)
    signed: np.ndarray = x * signs
    best, winners = max_pool(signed, op.window)
    best *= signs
    result = batch_norm.NORMALIZED.numpy(best, own.mean, own.scale, bias).astype(x.dtype, copy=False)
    if op.relu:
        return np.maximum(result, 0), np.where(result <= 0, winners.dtype.type(op.window.taps), winners), best
    return result, winners, best


@Kernel
def pooled_input_gradient(
    x: np.ndarray,
    g: np.ndarray,
    winners: np.ndarray,
    own: Coefficients[np.ndarray],
    slope: np.ndarray,
    offset: np.ndarray,
    window: Window,
) -> np.ndarray:
    unpooled = max_unpool(g, winners, window, x.shape)
    return pointwise(batch_norm.INPUT_GRADIENT, unpooled, x, own.mean, own.scale, slope, offset, dtype=x.dtype)


_coefficients = fused(batch_norm.coefficients_of)


@fused
def _gradient_sums(g: Array, best: Array, own: Coefficients, bias: Array, relu: bool, count: int) -> GradientSums:
    g = pointwise(_THROUGH_RELU, g, best, own.mean, own.scale, bias, dtype=g.dtype) if relu else g
    return batch_norm.gradient_sums(g, best, own, count)


@register
@dataclass(frozen=True)
class PooledNorm(FusedOp):
    """Its inputs are BatchNorm's."""

    name = "pooled_norm"
    float32_inputs = BatchNorm.float32_inputs
    norm: BatchNorm
    relu: bool
    window: Window

    def infer(self, x: Spec, *vectors: Spec | None) -> Spec:
        return pooled_spec(self, self.norm.infer(x, *vectors), self.window)

    def plain(self, *inputs: Tensor) -> Tensor:
        result = apply(self.norm, *inputs)
        return apply(MaxPool2d(self.window), result.relu() if self.relu else result)

    def forward(self, ctx: Context, x: Array, weight: Array | None, bias: Array | None, *running: Array) -> Array:
        own = _coefficients(x := channels_last(x), weight, running, self.norm)
        bias = arrays.zeros(own.mean, own.mean.shape) if bias is None else bias
        result, winners, best = normalize_and_pool(x, own, bias, self)
        ctx.save(x, own, bias, winners, best)
        return channels_first(result)

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        x, own, bias, winners, best = ctx.saved
        sums = _gradient_sums(g := channels_last(g), best, own, bias, self.relu, self.norm.count(x))
        grad_x = pooled_input_gradient(x, g, winners, own, sums.slope, sums.offset, self.window)
        return channels_first(grad_x), sums.weight, sums.bias

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for x in (image(3, 8, 5, 4), image(2, 3, 4, 5)):
            inputs = (x, *per_channel(x.shape[1]))
            yield Case(cls(BatchNorm(), True, Window((2, 2), (2, 2))), *inputs)
            yield Case(cls(BatchNorm(), True, Window((3, 3), (2, 2), (1, 1))), *inputs)
        yield Case(cls(BatchNorm(training=False), False, Window((2, 2), (2, 2))), *inputs)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        stem = Window((3, 3), (2, 2), (1, 1))
        yield Case(cls(BatchNorm(), True, stem), image(128, 64, 112, 112), *per_channel(64))
