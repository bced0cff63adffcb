"""The sum of two batch normalisations: the end of a residual block whose shortcut has one too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastnn.core.arrays import channels_first, channels_last
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, image
from fastnn.core.op import FusedOp, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.batch_norm import (
    BatchNorm,
    FusedBatchNorm,
    channel_coefficients,
    normalize_channels,
    normalize_channels_backward,
    per_channel,
)


@Kernel
def normalize_twins(x: Array, twin: Array, coefficients: Sequence[Array], op: "TwinBatchNorm") -> tuple[Array, Any]:
    residual, twin_kept = normalize_channels(twin, coefficients[1], None, op.twin.fused())
    result, kept = normalize_channels(x, coefficients[0], residual, op.norm)
    return result, (kept, twin_kept)


@Kernel
def normalize_twins_backward(
    x: Array, twin: Array, terms: tuple[Array, ...], coefficients: Sequence[Array], kept: Any, op: "TwinBatchNorm"
) -> list[tuple[Array, Array]]:
    """For each of the two, the gradients of its input and of (weight, bias)."""
    grad_x, g, sums = normalize_channels_backward(x, terms, coefficients[0], kept[0], op.norm)
    grad_twin, _, twin_sums = normalize_channels_backward(twin, (g,), coefficients[1], kept[1], op.twin.fused())
    return [(grad_x, sums), (grad_twin, twin_sums)]


@register
@dataclass(frozen=True)
class TwinBatchNorm(FusedOp):
    """`norm`, with the result of `twin` as its residual. Inputs: the first five of each."""

    name = "twin_batch_norm"
    float32_inputs = (1, 2, 3, 4, 6, 7, 8, 9)
    norm: FusedBatchNorm
    twin: BatchNorm

    @property
    def gradient_terms(self) -> int:
        return self.norm.gradient_terms

    def infer(self, *inputs: Any) -> Spec:
        return self.norm.infer(*inputs[:5], self.twin.infer(*inputs[5:]))

    def plain(self, *inputs: Tensor) -> Tensor:
        return self.norm.plain(*inputs[:5], apply(self.twin, *inputs[5:]))

    def forward(self, ctx: Context, *inputs: Array) -> Array:
        x, twin = channels_last(inputs[0]), channels_last(inputs[5])
        both = [(x, *inputs[1:5], self.norm), (twin, *inputs[6:], self.twin)]
        coefficients = [channel_coefficients(*arguments) for arguments in both]
        result, kept = normalize_twins(x, twin, coefficients, self)
        ctx.save(x, twin, coefficients, kept)
        return channels_first(result)

    def backward(self, ctx: Context, g: tuple[Array, ...]) -> tuple[Array, ...]:
        x, twin, coefficients, kept = ctx.saved
        both = normalize_twins_backward(x, twin, tuple(map(channels_last, g)), coefficients, kept, self)
        for first, (_, sums) in zip((0, 5), both, strict=True):
            ctx.sum_into(first + 1, sums[0])
            ctx.sum_into(first + 2, sums[1])
        return channels_first(both[0][0]), *[None] * 4, channels_first(both[1][0])

    @classmethod
    def cases(cls) -> Iterator[Case]:
        wide, odd = (image(3, 8, 5, 4), *per_channel(8)), (image(2, 3, 4, 5), *per_channel(3))
        yield Case(cls(FusedBatchNorm(residual=True, relu=True), BatchNorm()), *wide, *wide)
        yield Case(cls(FusedBatchNorm(residual=True), BatchNorm(training=False, eps=0.1)), *odd, *odd)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        inputs = (image(128, 256, 56, 56), *per_channel(256))
        yield Case(cls(FusedBatchNorm(residual=True, relu=True), BatchNorm()), *inputs, *inputs)
