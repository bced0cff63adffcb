"""Scaled dot-product attention. Each pass is one kernel, and no matrix of scores is kept between them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.autograd import Context
from fastnn.core.backend import A, Array, Kernel, Shaped
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.modes import modes
from fastnn.core.op import Op, Spec, register
from fastnn.ops import explicit_attention
from fastnn.ops.dropout import Dropout
from fastnn.ops.explicit_attention import Attended, Gradients, Scoring
from fastnn.ops.matmul import require_same_floats
from fastnn.ops.shape import broadcasts_to

_SCORES_IN_CACHE = 1 << 18


def heads_inside(like: A, shape: Sequence[int]) -> A:
    """A new (B, H, T, D) array that is (B, T, H, D) in memory, so that merging its heads is free."""
    return arrays.empty_in_order(like, shape, (0, 2, 1, 3))


@Kernel
def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, scoring: Scoring, out: Attended) -> None:
    """Arrays are (B, H, T, D), with any strides. Keys and values may have fewer heads than queries."""
    explicit_attention.forward(q, k, v, scoring, out, _SCORES_IN_CACHE)


@Kernel
def attend_backward(
    g: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, scoring: Scoring, kept: Attended, out: Gradients
) -> None:
    explicit_attention.backward(g, q, k, v, scoring, out, _SCORES_IN_CACHE)


attend_backward.any_strides = True


@register
@dataclass(frozen=True)
class Attention(Op):
    """Inputs: q, k, v; a mask, which is True where a query may look, or is added to the scores; and optionally
    each position's document. A query sees only its own document, and only keys less than `window` away."""

    name = "attention"
    autocast = True
    causal: bool = False
    scale: float | None = None
    dropout: Dropout | None = None
    window: int | None = None

    def scale_for(self, q: Shaped) -> float:
        return 1 / math.sqrt(q.shape[3]) if self.scale is None else self.scale

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None, documents: Spec | None = None) -> Spec:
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
        if documents is not None:
            self.require(q.shape[2] == k.shape[2], "documents need as many keys as queries: pass a mask instead")
            self.require(
                documents.dtype.kind in "iu" and documents.shape in [(q.shape[0], q.shape[2]), (1, q.shape[2])],
                f"documents must be {(q.shape[0], q.shape[2])} integers, not {documents.shape} of {documents.dtype}",
            )
        return Spec((*q.shape[:3], v.shape[3]), q.dtype)

    def forward(
        self, ctx: Context, q: Array, k: Array, v: Array, mask: Array | None, documents: Array | None = None
    ) -> Array:
        keys = k.shape[2]
        scoring = Scoring(
            self.scale_for(q),
            self.causal,
            self.window if self.window and self.window < max(q.shape[2], keys) else None,
            None if mask is None else mask[(None,) * (4 - mask.ndim)],
            documents,
            self.dropout.mask(q, (*q.shape[:3], keys)) if self.dropout else None,
            modes.explicit_attention,
        )
        logsumexp = arrays.empty(q, (1 if mask is None else 2, *q.shape[:3]), dtypes.float32)
        out = Attended(heads_inside(q, (*q.shape[:3], v.shape[3])), logsumexp)
        attend(q, k, v, scoring, out=out)
        ctx.save(q, k, v, scoring, out)
        return out.result

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, ...]:
        grad_q, grad_k, grad_v = (heads_inside(g, spec.shape) for spec in ctx.inputs[:3])
        q, k, v, scoring, kept = ctx.saved
        grad_mask = None
        if ctx.needs[3]:
            summed = scoring.mask.shape != (*q.shape[:3], k.shape[2])
            grad_mask = arrays.empty(g, scoring.mask.shape, dtypes.accumulator(g.dtype) if summed else g.dtype)
        attend_backward(g, q, k, v, scoring, kept, out=Gradients(grad_q, grad_k, grad_v, grad_mask))
        return grad_q, grad_k, grad_v, None if grad_mask is None else grad_mask.reshape(ctx.inputs[3].shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        packed = Floats((2, 2, 5, 8), order=(0, 2, 1, 3))
        yield Case(cls(), packed, packed, packed, None)
        yield Case(cls(causal=True, scale=0.2), (1, 4, 6, 8), (1, 2, 6, 8), (1, 2, 6, 8), None)
        yield Case(cls(), (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), Integers((2, 1, 3, 5), 2, bool))
        yield Case(cls(dropout=Dropout(0.3, site=1)), (2, 1, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4), (3, 5))
        yield Case(cls(window=3), packed, packed, packed, None, Integers((2, 5), 2))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        def heads(*shape: int) -> list[Floats]:
            return [Floats(shape, order=(0, 2, 1, 3))] * 3

        yield Case(cls(causal=True), *heads(16, 12, 1024, 64), None)
        yield Case(cls(causal=True), *heads(16, 6, 1024, 128), None)
        yield Case(cls(dropout=Dropout(0.1, site=0)), *heads(32, 12, 512, 64), Integers((32, 1, 1, 512), 10, bool))
        yield Case(cls(), *heads(512, 3, 65, 64), None)
        yield Case(cls(), *heads(2048, 6, 49, 32), (6, 49, 49))
