"""Attention."""

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.arguments import refuse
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
) -> Tensor:
    """Inputs are (batch, heads, length, width). A query that may look nowhere gives zeros."""
    refuse("scaled_dot_product_attention", query=query.ndim > 4)
    op = Attention(is_causal, scale, dropout_op(dropout_p))
    if query.ndim < 4:
        lead = (*query.shape[:-2], 1, 1)[:2]
        inputs = [each.reshape(*lead, *each.shape[-2:]) for each in (query, key, value)]
        mask = attn_mask.unsqueeze(1) if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
        return apply(op, *inputs, mask).reshape(*query.shape[:-1], value.shape[-1])
    if key.ndim == 4 and key.shape[1] not in (1, query.shape[1]) and not enable_gqa:
        raise ShapeError(f"attention: {query.shape[1]} query heads and {key.shape[1]} key heads need enable_gqa")
    return apply(op, query, key, value, attn_mask)


def rotary(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each vector's first half against its second, as Llama does. `cos` and `sin` broadcast to one half."""
    return apply(Rotary(), input, cos, sin)
