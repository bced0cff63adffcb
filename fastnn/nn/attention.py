"""Multi-head attention: self, cross and grouped-query."""

import math

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn import functional as F
from fastnn.nn import init
from fastnn.nn.arguments import refuse
from fastnn.nn.linear import Linear
from fastnn.nn.module import Module, Parameter, blank
from fastnn.nn.positions import RotaryPositions
from fastnn.ops.attention import Attention
from fastnn.ops.constructors import arange, zeros
from fastnn.ops.dropout import dropout_op


def _projection(rows: int, columns: int) -> Parameter:
    return Parameter(init.xavier_uniform_(blank((rows, columns))))


class MultiheadAttention(Module):
    """With `num_kv_heads`, groups of query heads share one key and value head. `rotary` adds rotary positions.

    Masks are True where a query may not look, or are added to the scores. A query that may look nowhere gets
    zeros. `need_weights=False` saves computing the matrix of weights.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        num_kv_heads: int | None = None,
        rotary: bool = False,
    ) -> None:
        refuse("MultiheadAttention", add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_heads < 1 or embed_dim % num_heads:
            raise ShapeError(f"a width of {embed_dim} cannot be split into {num_heads} heads")
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise ShapeError(f"{num_heads} heads cannot be shared among {num_kv_heads} key and value heads")
        self.embed_dim, self.num_heads, self.num_kv_heads = embed_dim, num_heads, num_kv_heads
        self.head_dim, self.dropout, self.batch_first = embed_dim // num_heads, dropout, batch_first
        self._widths = [embed_dim, num_kv_heads * self.head_dim, num_kv_heads * self.head_dim]
        self.in_proj_weight: Parameter | None = None
        if {kdim, vdim} <= {None, embed_dim}:
            self.in_proj_weight = _projection(sum(self._widths), embed_dim)
        else:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = map(
                _projection, self._widths, (embed_dim, kdim or embed_dim, vdim or embed_dim)
            )
        self.in_proj_bias = Parameter(init.zeros_(blank((sum(self._widths),)))) if bias else None
        self.rotary = RotaryPositions() if rotary else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`is_causal` needs no `attn_mask`. As in PyTorch, it vouches that one which is given is the causal mask."""
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            raise ShapeError(f"attention needs sequences of vectors, and got {query.shape}, {key.shape}, {value.shape}")
        q, k, v = (self._as_heads(each) for each in self._project(query, key, value))
        q, k = (self.rotary(q), self.rotary(k)) if self.rotary else (q, k)
        mask = self._merged(None if is_causal else attn_mask, key_padding_mask, q, k)
        dropout, weights = dropout_op(self.dropout, self.training), None
        mixed = apply(Attention(is_causal, dropout=dropout), q, k, v, mask)
        if need_weights:  # apart from the result, so that a compiled step drops them where nothing reads them
            weights = _weights(q, _for_each_head(k, q), mask, is_causal)
            weights = apply(dropout, weights) if dropout else weights
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights.squeeze(0) if query.ndim == 2 else weights
        mixed = mixed.transpose(1, 2) if self.batch_first else mixed.permute(2, 0, 1, 3)
        return self.out_proj(mixed.reshape(query.shape)), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            weights: tuple[Tensor, ...] = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key is value:
            return F.linear(query, self.in_proj_weight, self.in_proj_bias).split(self._widths, -1)
        else:
            weights = self.in_proj_weight.split(self._widths)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.split(self._widths)
        return tuple(map(F.linear, (query, key, value), weights, biases))

    def _as_heads(self, x: Tensor) -> Tensor:
        """(batch, heads, length, width)."""
        x = x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.reshape(*x.shape[:2], -1, self.head_dim).transpose(1, 2)

    def _merged(self, mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
        """Both masks as the one that the attention op takes."""
        (batch, heads, queries, _), keys, masks = q.shape, k.shape[2], []
        if mask is not None:
            if mask.shape not in (shapes := [(queries, keys), (batch * heads, queries, keys)]):
                raise ShapeError(f"attn_mask must have shape {shapes[0]} or {shapes[1]}, not {mask.shape}")
            masks.append(mask.reshape(batch, heads, queries, keys) if mask.ndim == 3 else mask)
        if padding is not None:
            if padding.shape != (batch, keys) and (1, *padding.shape) != (batch, keys):
                raise ShapeError(f"key_padding_mask must have shape {(batch, keys)}, not {padding.shape}")
            masks.append(padding.reshape(batch, 1, 1, keys))
        if not masks:
            return None
        if all(each.dtype == dtypes.boolean for each in masks):
            return ~(masks[0] | masks[1] if len(masks) == 2 else masks[0])
        added = [_additive(each, q) for each in masks]
        return sum(added[1:], added[0])


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype == dtypes.boolean:
        return zeros((), dtype=like.dtype, device=like.device).masked_fill(mask, -math.inf)
    if not dtypes.is_float(mask.dtype):
        raise ShapeError(f"an attention mask must hold booleans or floats, not {mask.dtype}")
    return mask.to(like.dtype)


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared.unsqueeze(2).expand(-1, -1, q.shape[1] // shared.shape[1], -1, -1).flatten(1, 2)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    scores = (q / math.sqrt(q.shape[3])) @ k.mT
    if causal:
        queries, keys = (arange(length, device=q.device) for length in scores.shape[2:])
        scores = scores.masked_fill(keys > queries.unsqueeze(1), -math.inf)
    if mask is None:
        return scores.softmax(-1)
    scores = scores.where(mask, -math.inf) if mask.dtype == dtypes.boolean else scores + mask
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf
    return scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0)
