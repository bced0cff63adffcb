"""Scaled dot-product attention, explicit (matrix products and our softmax) or fused (one kernel)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, Formula, as_rows, gemm
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.modes import modes
from fastnn.core.op import FusedOp, Op, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.dropout import Dropout
from fastnn.ops.matmul import require_same_floats
from fastnn.ops.shape import broadcasts_to
from fastnn.ops.softmax import softmax_rows, softmax_rows_backward

_HIDE = Formula(lambda score, seen: np.where(seen, score, -np.inf), "seen ? score : -infinity<real>()")


def heads_inside(like: Array, shape: Sequence[int]) -> Array:
    """A new (B, H, T, D) array that is (B, T, H, D) in memory, so that merging its heads is free."""
    return arrays.empty_in_order(like, shape, (0, 2, 1, 3))


@dataclass(frozen=True)
class ExplicitForm:
    """All of q, k, v and the result are (B, H, T, D). Keys and values may have fewer heads than queries."""

    op: "Attention"

    def forward(self, q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, Any]:
        """The result, and what `backward` needs."""
        shape = (*q.shape[:3], k.shape[2])
        q = _grouped(q, k)
        scores = gemm(q, k.swapaxes(2, 3), scale=self.op.scale_for(q)).reshape(shape)
        if mask is not None:
            arrays.pointwise(_HIDE if mask.dtype == dtypes.boolean else arrays.SUM, scores, mask, out=scores)
        causal_rows = shape[2] if self.op.causal else 0
        weights = softmax_rows(as_rows(scores), causal_rows=causal_rows, masked_to_zero=True)
        dropout = self.op.dropout.mask(weights, weights.shape) if self.op.dropout else None
        dropped = (dropout.apply(weights) if dropout else weights).reshape((*q.shape[:3], shape[3]))
        return gemm(dropped, v).reshape((*shape[:3], v.shape[3])), (q, k, v, weights, dropout)

    def backward(self, g: Array, kept: Any, grad_q: Array, grad_k: Array, grad_v: Array) -> Array:
        """Fills the three arrays, and returns the gradient of the scores if this form has it."""
        q, k, v, weights, dropout = kept
        g, shape, scale = _grouped(g, k), (*q.shape[:3], k.shape[2]), self.op.scale_for(q)
        dropped = (dropout.apply(weights) if dropout else weights).reshape(shape)
        gemm(dropped.swapaxes(2, 3), g, out=Destination(grad_v))
        grad_weights = as_rows(gemm(g, v.swapaxes(2, 3)))
        grad_weights = dropout.apply(grad_weights) if dropout else grad_weights
        grad_scores = softmax_rows_backward(grad_weights, weights).reshape(shape)
        arrays.assign(grad_q, gemm(grad_scores, k, scale=scale).reshape(grad_q.shape))
        gemm(grad_scores.swapaxes(2, 3), q, scale=scale, out=Destination(grad_k))
        return grad_scores.reshape((*grad_q.shape[:3], k.shape[2]))


def _grouped(q: Array, k: Array) -> Array:
    """Query heads that share a key head, as one long run of queries."""
    return arrays.reshape(q, (*k.shape[:2], q.shape[1] // k.shape[1] * q.shape[2], q.shape[3]))


@Kernel
def fastest_form(q: Array, k: Array, v: Array, mask: Array, op: "Attention") -> ExplicitForm:
    """The device's best way to attend: an object with the methods of `ExplicitForm`."""
    return ExplicitForm(op)


@register
@dataclass(frozen=True)
class Attention(Op):
    """Inputs: q, k, v and a mask, which is True where a query may look, or is added to the scores."""

    name = "attention"
    autocast = True
    causal: bool = False
    scale: float | None = None
    dropout: Dropout | None = None

    def scale_for(self, q: Spec) -> float:
        return 1 / math.sqrt(q.shape[3]) if self.scale is None else self.scale

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None) -> Spec:
        require_same_floats(self, q, k, v, None if mask is None or mask.dtype == dtypes.boolean else mask)
        self.require(
            q.ndim == k.ndim == v.ndim == 4
            and k.shape[:3] == v.shape[:3]
            and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
            and min(k.shape) > 0
            and q.shape[1] % k.shape[1] == 0,
            f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit as (batch, heads, length, width)",
        )
        scores = (*q.shape[:3], k.shape[2])
        if mask is not None:
            self.require(broadcasts_to(mask.shape, scores), f"a mask of {mask.shape} does not fit {scores}")
        return Spec((*q.shape[:3], v.shape[3]), q.dtype)

    def forward(self, ctx: Context, q: Array, k: Array, v: Array, mask: Array) -> Array:
        form = ExplicitForm(self) if modes.explicit_attention else fastest_form(q, k, v, mask, self)
        result, kept = form.forward(q, k, v, mask)
        ctx.save(form, kept)
        return result

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        form, kept = ctx.saved
        gradients = [heads_inside(g, spec.shape) for spec in ctx.inputs[:3]]
        return *gradients, form.backward(g, kept, *gradients)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        packed = Floats((2, 2, 5, 8), order=(0, 2, 1, 3))
        yield Case(cls(), packed, packed, packed, None)
        yield Case(cls(causal=True, scale=0.2), (1, 4, 6, 8), (1, 2, 6, 8), (1, 2, 6, 8), None)
        yield Case(cls(), (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), Integers((2, 1, 3, 5), 2, bool))
        yield Case(cls(dropout=Dropout(0.3, site=1)), (2, 1, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4), (3, 5))


@register
@dataclass(frozen=True)
class PackedAttention(FusedOp):
    """Attention on one (B, T, (heads + 2 × key_heads) × D) array: nothing is split, moved or joined."""

    name = "packed_attention"
    autocast = True
    attention: Attention
    heads: int
    key_heads: int

    def unpack(self, packed: Any) -> list[Any]:
        """Views of q, k and v, for an array or a tensor."""
        split = packed.reshape((*packed.shape[:2], self.heads + 2 * self.key_heads, -1))
        split = split.transpose(1, 2) if isinstance(packed, Tensor) else split.swapaxes(1, 2)
        values = self.heads + self.key_heads
        return [split[:, : self.heads], split[:, self.heads : values], split[:, values:]]

    def infer(self, packed: Spec, mask: Spec | None) -> Spec:
        parts = self.unpack(np.broadcast_to(False, packed.shape))
        q, k, v = (Spec(part.shape, packed.dtype) for part in parts)
        return self.attention.infer(q, k, v, mask)

    def plain(self, packed: Tensor, mask: Tensor | None) -> Tensor:
        return apply(self.attention, *self.unpack(packed), mask)

    def forward(self, ctx: Context, packed: Array, mask: Array) -> Array:
        q, k, v = self.unpack(arrays.contiguous(packed))
        return self.attention.forward(ctx, q, k, v, mask)

    def backward(self, ctx: Context, g: Array) -> tuple[Array, Array]:
        form, kept = ctx.saved
        grad_packed = arrays.empty(g, ctx.inputs[0].shape)
        return grad_packed, form.backward(g, kept, *self.unpack(grad_packed))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(Attention(causal=True), 2, 2), (2, 6, 48), None)
        yield Case(cls(Attention(), 2, 1), (2, 5, 16), Integers((2, 1, 1, 5), 2, bool))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(Attention(causal=True), 12, 12), (16, 1024, 2304), None)
        yield Case(cls(Attention(), 3, 3), (512, 65, 576), None)
