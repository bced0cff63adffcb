"""Batch normalisation, alone or fused with the residual sum, ReLU or ReLU6, and max-pool that follow it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnn.core import dtypes
from fastnn.core.arrays import as_matrix, channels_first, channels_last
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.blocks import BLOCK, blocks, column_sums
from fastnn.core.cases import Case, Floats, image
from fastnn.core.op import FusedOp, Op, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.matmul import require_same_floats
from fastnn.ops.pointwise import Hardtanh
from fastnn.ops.pool import MaxPool2d, max_pool, max_unpool, pooled_spec, winner_dtype
from fastnn.ops.window import Window

CAP = 6.0  # of ReLU6

# The kernels take channels-last arrays. `coefficients` is (4, C): mean, 1 / deviation, scale and bias, so
# that the result is (x - mean) × scale + bias. `kept` is whatever a device's forward leaves its backward.


def _parts(x: np.ndarray) -> Iterator[slice]:
    """Runs of samples that stay in the cache from one NumPy call to the next."""
    return blocks(len(x), math.prod(x.shape[1:]), 8 * BLOCK)


def _spread(x: np.ndarray, *vectors: np.ndarray) -> list[np.ndarray]:
    """Repeated over a sample, or over a row of a large one: NumPy is slow over a few channels at a time."""
    shape = x.shape[1:] if math.prod(x.shape[1:]) <= BLOCK or x.ndim == 2 else x.shape[-2:]
    return [np.broadcast_to(each, shape).copy() for each in vectors]


def _channel_sums(values: np.ndarray) -> np.ndarray:
    return column_sums(as_matrix(values))


def _products_with_centered(g: np.ndarray | None, x: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Each channel's sum of `g × (x - mean)` or, without `g`, of `(x - mean)²`."""
    (means,), total = _spread(x, mean), np.zeros(x.shape[-1])
    for part in _parts(x):
        centered = x[part] - means
        centered *= centered if g is None else g[part]
        total += _channel_sums(centered)
    return total


@Kernel
def channel_coefficients(
    x: Array, weight: Array, bias: Array, running_mean: Array, running_var: Array, op: "BatchNorm"
) -> Array:
    """In training, from the batch, and the running statistics move towards it."""
    mean, variance = running_mean, running_var
    if op.training:
        count = x.size // x.shape[-1]
        mean = _channel_sums(x) / count
        variance = _products_with_centered(None, x, mean) / count
        if running_mean is not None:
            running_mean += op.momentum * (mean - running_mean)
            running_var += op.momentum * (variance * (count / (count - 1)) - running_var)
    inverse = 1 / np.sqrt(variance + op.eps)
    scale = inverse if weight is None else inverse * weight
    return np.stack([mean, inverse, scale, np.zeros_like(mean) if bias is None else bias]).astype(x.dtype)


@Kernel
def normalize_channels(x: Array, coefficients: Array, residual: Array, op: "FusedBatchNorm") -> tuple[Array, Any]:
    x, winners = _pool_first(x, coefficients[2], op.pool) if op.pool else (x, None)
    result = np.empty(x.shape, x.dtype)
    mean, _, scale, bias, zero = _spread(x, *coefficients, np.zeros_like(coefficients[0]))
    for part in _parts(x):
        values = np.subtract(x[part], mean, out=result[part])
        values *= scale
        values += bias
        if residual is not None:
            values += residual[part]
        if op.relu:
            np.maximum(values, zero, out=values)
        if op.capped:
            np.minimum(values, zero + CAP, out=values)
    return result, (x, result if op.relu else None, winners)


def _pool_first(x: np.ndarray, scale: np.ndarray, pool: Window) -> tuple[np.ndarray, np.ndarray]:
    """The values that will be largest once normalised, and their taps. Only those need normalising."""
    best = np.empty((len(x), *pool.output_size(x.shape[1:3]), x.shape[3]), x.dtype)
    winners, signs = np.empty(best.shape, winner_dtype(pool)), np.where(scale < 0, -1, 1).astype(x.dtype)
    flips = _spread(x, signs) if signs.min() < 0 else None
    for part in _parts(x):
        best[part], winners[part] = max_pool(x[part] * flips[0] if flips else x[part], pool)
    return best * signs if flips else best, winners


@Kernel
def normalize_channels_backward(
    x: Array, terms: tuple[Array, ...], coefficients: Array, kept: Any, op: "FusedBatchNorm"
) -> tuple[Array, Array, Array]:
    """From the `terms` of the result's gradient: those of x, of the residual, and of (weight, bias)."""
    (normalized, result, winners), (mean, inverse, scale, _) = kept, coefficients
    g = terms[0] + terms[1] if len(terms) > 1 else terms[0]
    if op.relu:
        g = g * ((result > 0) & (result < CAP) if op.capped else result > 0)
    sums = np.stack([_products_with_centered(g, normalized, mean) * inverse, _channel_sums(g)]).astype(x.dtype)

    # In training, the batch's statistics depend on x too.
    slope, offset = sums * (scale / max(1, x.size // x.shape[-1]))
    means, slopes, offsets = _spread(x, mean, slope * inverse, offset)
    (scales,), grad_x = _spread(g, scale), np.empty(x.shape, x.dtype)
    for part in _parts(x):
        direct = g[part] * scales
        direct = max_unpool(direct, winners[part], op.pool, x[part].shape) if op.pool else direct
        if op.training:
            indirect = np.subtract(x[part], means, out=grad_x[part])
            indirect *= slopes
            indirect += offsets
            np.subtract(direct, indirect, out=indirect)
        else:
            grad_x[part] = direct
    return grad_x, g, sums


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

    def fused(self, residual: bool = False, relu: bool = False, pool: Window | None = None) -> "FusedBatchNorm":
        return FusedBatchNorm(self.training, self.momentum, self.eps, residual, relu, pool)

    def forward(self, ctx: Context, *inputs: Array) -> Array:
        return self.fused().forward(ctx, *inputs)

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        return self.fused().backward(ctx, g)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), image(3, 8, 2, 3), *per_channel(8))
        yield Case(cls(), (4, 3, 5), None, None, None, None)
        yield Case(cls(training=False), (5, 3), *per_channel(3))


@register
@dataclass(frozen=True)
class FusedBatchNorm(BatchNorm, FusedOp):
    """A `residual` is a sixth input, and a `capped` ReLU is ReLU6. No two of residual, cap and pool go together."""

    name = "fused_batch_norm"
    residual: bool = False
    relu: bool = False
    pool: Window | None = None
    capped: bool = False

    @property
    def gradient_terms(self) -> int:
        return 2 if self.residual else 1  # a block's output feeds the next block's two branches

    def infer(self, x: Spec, *others: Spec | None) -> Spec:
        spec = super().infer(x, *others[:4])
        return pooled_spec(self, spec, self.pool) if self.pool else spec

    def plain(self, *inputs: Tensor) -> Tensor:
        result = apply(BatchNorm(self.training, self.momentum, self.eps), *inputs[:5])
        result = result + inputs[5] if self.residual else result
        if self.relu:
            result = apply(Hardtanh(), result, 0.0, CAP) if self.capped else result.relu()
        return apply(MaxPool2d(self.pool), result) if self.pool else result

    def forward(self, ctx: Context, *inputs: Array) -> Array:
        x, weight, bias, running_mean, running_var = channels_last(inputs[0]), *inputs[1:5]
        residual = channels_last(inputs[5]) if self.residual else None
        coefficients = channel_coefficients(x, weight, bias, running_mean, running_var, self)
        result, kept = normalize_channels(x, coefficients, residual, self)
        ctx.save(x, coefficients, kept)
        return channels_first(result)

    def backward(self, ctx: Context, g: Any) -> tuple[Array, ...]:
        x, coefficients, kept = ctx.saved
        terms = tuple(map(channels_last, g if self.residual else (g,)))
        grad_x, grad_residual, sums = normalize_channels_backward(x, terms, coefficients, kept, self)
        ctx.sum_into(1, sums[0])
        ctx.sum_into(2, sums[1])
        return channels_first(grad_x), *[None] * 4, channels_first(grad_residual) if self.residual else None

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for x in (image(3, 8, 5, 4), image(2, 3, 4, 5)):
            inputs = (x, *per_channel(x.shape[1]))
            yield Case(cls(relu=True), *inputs)
            yield Case(cls(relu=True, capped=True), x, Floats(x.shape[1:2], (3, 6)), *inputs[2:])
            yield Case(cls(residual=True), *inputs, x)
            yield Case(cls(residual=True, relu=True), *inputs, x)
            yield Case(cls(relu=True, pool=Window((2, 2), (2, 2))), *inputs)
            yield Case(cls(relu=True, pool=Window((3, 3), (2, 2), (1, 1))), *inputs)
        yield Case(cls(training=False, residual=True, relu=True), *inputs, x)
        yield Case(cls(training=False, pool=Window((2, 2), (2, 2))), *inputs)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        x = image(128, 256, 56, 56)
        yield Case(cls(relu=True), x, *per_channel(256))
        yield Case(cls(residual=True, relu=True), x, *per_channel(256), x)
        yield Case(cls(relu=True, pool=Window((3, 3), (2, 2), (1, 1))), image(128, 64, 112, 112), *per_channel(64))


def per_channel(channels: int) -> list[Floats]:
    shape = (channels,)
    return [Floats(shape), Floats(shape), Floats(shape, grad=False), Floats(shape, (0.5, 2), grad=False)]
