"""Attention."""

import math
from numbers import Integral

import numpy as np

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
    lead = _leading_axes(query, key, value, enable_gqa)
    has_heads = len(lead) > 1 or (enable_gqa and len(lead) == 1)
    batch, heads = (lead[:-1], lead[-1]) if has_heads else (lead, 1)

    def four_axes(x: Tensor, heads: int | None = None) -> Tensor:
        """With the batch's axes broadcast and merged."""
        x = x if has_heads else x.unsqueeze(-3)
        shape = (*batch, heads or (1, *x.shape)[-3], *x.shape[-2:])
        x = x if x.shape == shape else x.expand(*shape)
        return x if x.ndim == 4 else x.reshape(math.prod(batch), *shape[-3:])

    mask = attn_mask
    if mask is not None and mask.ndim > 2 and len(lead) != 2:
        shared = has_heads and math.prod(mask.shape[:-3]) == 1  # and so not to be repeated
        mask = mask.reshape(mask.shape[-3:]) if shared else four_axes(mask)
    inputs = [four_axes(query, heads), four_axes(key), four_axes(value), mask]
    if documents is not None:
        inputs.append(documents if documents.ndim == 2 else documents.reshape(-1, documents.shape[-1]))
    result = apply(op, *inputs)
    return result if len(lead) == 2 else result.reshape(*lead, *result.shape[2:])


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's, before its length and width."""
    leads = [each.shape[:-2] for each in (query, key, value)]
    if enable_gqa and query.ndim > 2:
        leads[1:] = [(*lead[:-1], 1) for lead in leads[1:]]
    try:
        return np.broadcast_shapes(*leads)
    except ValueError:
        hint = "" if enable_gqa else "; fewer key heads than query heads need enable_gqa"
        shapes = f"queries {query.shape}, keys {key.shape} and values {value.shape}"
        raise ShapeError(f"attention: {shapes} do not broadcast{hint}") from None


def rotary(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each vector's first half against its second, as Llama does. `cos` and `sin` broadcast to one half."""
    return apply(Rotary(), input, cos, sin)
