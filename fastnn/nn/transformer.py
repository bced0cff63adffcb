"""Encoder and decoder blocks, their stacks, and the Transformer that joins the two."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

from fastnn.core.dtypes import DTypeLike
from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.nn import init
from fastnn.nn.arguments import refuse
from fastnn.nn.attention import MultiheadAttention
from fastnn.nn.containers import ModuleList
from fastnn.nn.linear import Linear
from fastnn.nn.module import Module
from fastnn.nn.norm import LayerNorm
from fastnn.ops.constructors import full

Activation = str | Callable[[Tensor], Tensor]
Mask = Tensor | None
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}


class _Block(Module):
    crosses: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        num_kv_heads: int | None = None,
        rotary: bool = False,
    ) -> None:
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}")
        shared: dict[str, Any] = {"batch_first": batch_first, "num_kv_heads": num_kv_heads}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, rotary=rotary, **shared)
        if self.crosses:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, bias, **shared)
        self.linear1, self.linear2 = Linear(d_model, dim_feedforward, bias), Linear(dim_feedforward, d_model, bias)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        if self.crosses:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
        self.dropout_p, self.norm_first = dropout, norm_first

    def _residual(self, x: Tensor, norm: Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        x = x + F.dropout(branch(norm(x) if self.norm_first else x), self.dropout_p, self.training)
        return x if self.norm_first else norm(x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(F.dropout(self.activation(self.linear1(x)), self.dropout_p, self.training))


def _attend(attention: Module, x: Tensor, memory: Tensor, mask: Mask, padding: Mask, causal: bool | None) -> Tensor:
    return attention(x, memory, memory, padding, need_weights=False, attn_mask=mask, is_causal=bool(causal))[0]


class TransformerEncoderLayer(_Block):
    crosses = False

    def forward(
        self, src: Tensor, src_mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool = False
    ) -> Tensor:
        masks = src_mask, src_key_padding_mask, is_causal
        x = self._residual(src, self.norm1, lambda x: _attend(self.self_attn, x, x, *masks))
        return self._residual(x, self.norm2, self._feed_forward)


class TransformerDecoderLayer(_Block):
    crosses = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        other = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(tgt, self.norm1, lambda x: _attend(self.self_attn, x, x, *own))
        x = self._residual(x, self.norm2, lambda x: _attend(self.multihead_attn, x, memory, *other))
        return self._residual(x, self.norm3, self._feed_forward)


class _Stack(Module):
    """As in PyTorch, every layer starts as a copy of the one given."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Tensor, *rest: object, **named: object) -> Tensor:
        for layer in self.layers:
            x = layer(x, *rest, **named)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    def __init__(
        self, encoder_layer: Module, num_layers: int, norm: Module | None = None, enable_nested_tensor: bool = False
    ) -> None:
        refuse("TransformerEncoder", enable_nested_tensor=enable_nested_tensor)
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Tensor, mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool | None = None
    ) -> Tensor:
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: Tensor, memory: Tensor, *masks: object, **named_masks: object) -> Tensor:
        """It takes the masks of `TransformerDecoderLayer`."""
        return self._through(tgt, memory, *masks, **named_masks)


class Transformer(Module):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        block = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        norms = [LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2)]
        self.encoder = custom_encoder or TransformerEncoder(
            TransformerEncoderLayer(*block), num_encoder_layers, norms[0]
        )
        self.decoder = custom_decoder or TransformerDecoder(
            TransformerDecoderLayer(*block), num_decoder_layers, norms[1]
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        padding = tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, tgt_mask, memory_mask, *padding, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: str = "cpu", dtype: DTypeLike = None) -> Tensor:
        return full((sz, sz), -math.inf, dtype=dtype, device=device).triu(1)
