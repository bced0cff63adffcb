"""Attention."""

import math
from numbers import Integral

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.ops.attention import Attention
from fastnn.ops.dropout import dropout_op
from fastnn.ops.rotary import Rotary


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """Inputs are (batch, heads, length, width). A query that may look nowhere gives zeros.

    With `window`, a query sees only keys less than that many positions away: with `is_causal`, the last `window`,
    itself included. With `documents`, (batch, length) integers, it sees only keys that have its own number.
    """
    if window is not None and (not isinstance(window, Integral) or window < 1):
        raise ValueError(f"attention: window must be a whole number of positions, 1 or more, not {window!r}")
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ShapeError(f"attention needs sequences of vectors, and got {query.shape}, {key.shape}, {value.shape}")
    op = Attention(is_causal, scale, dropout_op(dropout_p), window and int(window))
    if query.ndim >= 4 and key.ndim >= 3 and key.shape[-3] not in (1, query.shape[-3]) and not enable_gqa:
        raise ShapeError(f"attention: {query.shape[-3]} query heads and {key.shape[-3]} key heads need enable_gqa")
    shape, inputs = (*query.shape[:-1], value.shape[-1]), [query, key, value, attn_mask]
    if query.ndim < 4:  # no axis of heads
        inputs = [each.unsqueeze(-3) if each is not None and each.ndim >= 2 else each for each in inputs]
    q, k, v = (_with_one_batch_axis(each, inputs[0]) for each in inputs[:3])
    mask = inputs[3]
    if mask is not None and query.ndim > 4 and mask.ndim > 3:
        mask = mask.reshape(mask.shape[-3:]) if max(mask.shape[:-3]) == 1 else _with_one_batch_axis(mask, query)
    if documents is None:
        result = apply(op, q, k, v, mask)
    else:
        result = apply(op, q, k, v, mask, documents if documents.ndim == 2 else documents.reshape(-1, q.shape[2]))
    return result if query.ndim == 4 else result.reshape(shape)


def _with_one_batch_axis(x: Tensor, query: Tensor) -> Tensor:
    """Broadcast to the query's axes before the heads, and merge those."""
    batch, inner = query.shape[:-3], (1, *x.shape)[-3:]
    x = x if x.shape == (*batch, *inner) else x.expand(*batch, *inner)
    return x if x.ndim == 4 else x.reshape(math.prod(batch), *inner)


def rotary(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each vector's first half against its second, as Llama does. `cos` and `sin` broadcast to one half."""
    return apply(Rotary(), input, cos, sin)
