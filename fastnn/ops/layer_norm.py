"""Layer and RMS normalisation over the last axis, alone or fused with the residual sum before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnn.core import dtypes
from fastnn.core.arrays import as_rows, zeros
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.blocks import row_sums
from fastnn.core.cases import Case
from fastnn.core.op import FusedOp, Op, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.dropout import Dropout, Mask
from fastnn.ops.matmul import require_same_floats


class Branch(NamedTuple):
    """What is added to the rows before they are normalised: `mask(values + bias)`."""

    values: Array
    bias: Array
    mask: Mask | None


class RowGradients(NamedTuple):
    """The last three are rows that add up to a gradient."""

    x: Array
    branch: Array
    weight: Array
    bias: Array
    branch_bias: Array


def _row_means(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.vecdot(a, b)[:, None] / a.shape[1]


@Kernel
def normalize_rows(
    x: Array, weight: Array, bias: Array, branch: Branch | None, op: "LayerNorm"
) -> tuple[Array, Array, Any]:
    """The result, the rows with the branch added, and what the backward kernel needs."""
    if branch:
        values = branch.values if branch.bias is None else branch.values + branch.bias
        values = branch.mask.apply(values) if branch.mask else values
        x = np.add(x, values, out=None if values is branch.values else values)
    centered = x - row_sums(x) / x.shape[1] if op.centered else x
    inverse = 1 / np.sqrt(_row_means(centered, centered) + op.eps)
    normal = np.multiply(centered, inverse, out=centered if op.centered else None)
    result = normal.copy() if weight is None else (normal * weight).astype(x.dtype, copy=False)
    if bias is not None:
        result += bias
    return result, x, (normal, inverse)


@Kernel
def normalize_rows_backward(
    g: Array, g_total: Array, weight: Array, kept: Any, mask: Mask | None, op: "LayerNorm", summed: list[bool]
) -> RowGradients:
    """`g_total` is the sum's own gradient. `summed` says which of the last three results are wanted."""
    normal, inverse = kept
    scaled = g if weight is None else (g * weight).astype(g.dtype, copy=False)
    grad_x = normal * -_row_means(scaled, normal)
    grad_x += scaled
    if op.centered:
        grad_x -= row_sums(scaled) / g.shape[1]
    grad_x *= inverse
    if g_total is not None:
        grad_x += g_total
    grad_branch = mask.apply(grad_x) if mask else grad_x
    return RowGradients(grad_x, grad_branch, g * normal if summed[0] else None, g, grad_branch)


@register
@dataclass(frozen=True)
class LayerNorm(Op):
    """Inputs: x, weight and bias. Without `centered` it is RMS normalisation."""

    name = "layer_norm"
    float32_inputs = (1, 2)
    eps: float = 1e-5
    centered: bool = True

    def infer(self, x: Spec, *per_feature: Spec | None) -> Spec:
        require_same_floats(self, x)
        self.require(x.ndim > 0, "it needs at least one dimension")
        for each in per_feature:
            if each is not None:
                self.require(each.shape == x.shape[-1:], f"it has {each.size} features, and got shape {x.shape}")
                self.require(dtypes.is_float(each.dtype), "its weights must be floats")
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, weight: Array, bias: Array) -> Array:
        result, _, kept = normalize_rows(as_rows(x), weight, bias, None, self)
        ctx.save(weight, kept)
        return result.reshape(x.shape)

    def backward(self, ctx: Context, g: Array) -> Array:
        weight, kept = ctx.saved
        gradients = normalize_rows_backward(as_rows(g), None, weight, kept, None, self, [*ctx.needs[1:], False])
        ctx.sum_into(1, gradients.weight)
        ctx.sum_into(2, gradients.bias)
        return gradients.x.reshape(g.shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (2, 3, 24), (24,), (24,))
        yield Case(cls(), (3, 33), None, None)
        yield Case(cls(centered=False), (5, 16), (16,), None)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), (65536, 768), (768,), (768,))


@register
@dataclass(frozen=True)
class ResidualLayerNorm(FusedOp):
    """`total = x + dropout(branch + branch_bias)`, and its norm. Returns (norm, total).

    `branch_bias` is taken over from the linear layer that made the branch: its gradient is then summed by a
    kernel that has the values in registers anyway.
    """

    name = "residual_layer_norm"
    float32_inputs = (1, 2, 3)
    differentiable_outputs = 2
    norm: LayerNorm
    dropout: Dropout | None = None

    def infer(self, x: Spec, weight: Any, bias: Any, branch_bias: Any, branch: Spec) -> tuple[Spec, Spec]:
        require_same_floats(self, x, branch)
        self.require(x.shape == branch.shape, f"the shapes {x.shape} and {branch.shape} differ")
        spec = self.norm.infer(x, weight, bias, branch_bias)
        return spec, spec

    def plain(self, x: Tensor, weight: Any, bias: Any, branch_bias: Any, branch: Tensor) -> tuple[Tensor, Tensor]:
        branch = branch if branch_bias is None else branch + branch_bias
        total = x + (apply(self.dropout, branch) if self.dropout else branch)
        return apply(self.norm, total, weight, bias), total

    def forward(
        self, ctx: Context, x: Array, weight: Array, bias: Array, branch_bias: Array, branch: Array
    ) -> tuple[Array, Array]:
        rows = as_rows(x)
        mask = self.dropout.mask(rows, rows.shape) if self.dropout else None
        added = Branch(as_rows(branch), branch_bias, mask)
        result, total, kept = normalize_rows(rows, weight, bias, added, self.norm)
        ctx.save(weight, kept, mask)
        return result.reshape(x.shape), total.reshape(x.shape)

    def backward(self, ctx: Context, g: Array, g_total: Array) -> tuple[Array, ...]:
        weight, kept, mask = ctx.saved
        shape = ctx.inputs[0].shape
        g_total = None if g_total is None else as_rows(g_total)
        g = zeros(g_total, g_total.shape) if g is None else as_rows(g)
        gradients = normalize_rows_backward(g, g_total, weight, kept, mask, self.norm, ctx.needs[1:4])
        for position, terms in enumerate(gradients[2:], 1):
            ctx.sum_into(position, terms)
        return gradients.x.reshape(shape), None, None, None, gradients.branch.reshape(shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(LayerNorm()), (2, 3, 24), (24,), (24,), (24,), (2, 3, 24))
        yield Case(cls(LayerNorm(), Dropout(0.3, site=1)), (2, 3, 16), (16,), None, (16,), (2, 3, 16))
        yield Case(cls(LayerNorm(centered=False), Dropout(0.5, site=2)), (3, 7), (7,), None, None, (3, 7))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(LayerNorm()), (65536, 768), (768,), (768,), (768,), (65536, 768))
        yield Case(cls(LayerNorm(), Dropout(0.2, site=0)), (131072, 384), (384,), None, None, (131072, 384))
