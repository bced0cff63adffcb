"""Sequence layers as a `layers` list needs them: one tensor (batch, length, width) in, and one out.

Layers that read two sequences get the second from `queries` trained vectors, as Perceiver and DETR do.
"""

from collections.abc import Sequence
from typing import Literal

from fastnn.core.tensor import Tensor
from fastnn.nn import init
from fastnn.nn.attention import MultiheadAttention
from fastnn.nn.module import Module, Parameter, blank
from fastnn.nn.recurrent import GRU, LSTM, RNN, _Recurrent
from fastnn.nn.stateless import layer_of
from fastnn.nn.transformer import Transformer, TransformerDecoderLayer, TransformerEncoderLayer

ActivationName = Literal["relu", "gelu", "silu"]


def _trained_queries(count: int, width: int) -> Parameter:
    queries = Parameter(init.normal_(blank((count, width))))
    queries.role = "table"
    return queries


class SelfAttention(MultiheadAttention):
    """Each position attends to all or, if `causal`, to itself and those before it."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        causal: bool = False,
        num_kv_heads: int | None = None,
        rotary: bool = False,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, batch_first=True, num_kv_heads=num_kv_heads, rotary=rotary
        )
        self.causal = causal

    def _invoke(self, x: Tensor) -> Tensor:
        return self.forward(x, x, x, need_weights=False, is_causal=self.causal)[0]


class CrossAttention(MultiheadAttention):
    """`queries` trained vectors attend to the input."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        queries: int = 1,
        dropout: float = 0.0,
        bias: bool = True,
        num_kv_heads: int | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, batch_first=True, num_kv_heads=num_kv_heads)
        self.queries = _trained_queries(queries, embed_dim)

    def _invoke(self, x: Tensor) -> Tensor:
        return self.forward(self.queries.expand(len(x), -1, -1), x, x, need_weights=False)[0]


class EncoderBlock(TransformerEncoderLayer):
    """Self-attention, then a feed-forward network. With `causal` it is a language model's block."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: ActivationName = "relu",
        layer_norm_eps: float = 1e-5,
        norm_first: bool = False,
        bias: bool = True,
        causal: bool = False,
        num_kv_heads: int | None = None,
        rotary: bool = False,
    ) -> None:
        block = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, True, norm_first, bias
        super().__init__(*block, num_kv_heads=num_kv_heads, rotary=rotary)
        self.causal = causal

    def _invoke(self, x: Tensor) -> Tensor:
        return self.forward(x, is_causal=self.causal)


class DecoderBlock(TransformerDecoderLayer):
    """`queries` trained vectors attend to one another, then to the input."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        queries: int = 1,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: ActivationName = "relu",
        norm_first: bool = False,
    ) -> None:
        super().__init__(d_model, nhead, dim_feedforward, dropout, activation, batch_first=True, norm_first=norm_first)
        self.queries = _trained_queries(queries, d_model)

    def _invoke(self, x: Tensor) -> Tensor:
        return self.forward(self.queries.expand(len(x), -1, -1), x)


class EncoderDecoder(Transformer):
    """Encodes the input, and decodes `queries` trained vectors against it."""

    def __init__(
        self,
        d_model: int,
        nhead: int = 8,
        queries: int = 1,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: ActivationName = "relu",
        norm_first: bool = False,
    ) -> None:
        sizes = d_model, nhead, num_encoder_layers, num_decoder_layers, dim_feedforward
        super().__init__(*sizes, dropout, activation, batch_first=True, norm_first=norm_first)
        self.queries = _trained_queries(queries, d_model)

    def _invoke(self, x: Tensor) -> Tensor:
        return self.forward(x, self.queries.expand(len(x), -1, -1))


class _Outputs(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, bias, True, dropout, bidirectional)

    def _invoke(self, x: Tensor) -> Tensor:
        return self.forward(x)[0]


class LSTMOutputs(_Outputs, LSTM):
    """An LSTM's output at every position."""


class GRUOutputs(_Outputs, GRU):
    """A GRU's output at every position."""


class RNNOutputs(RNN):
    """A plain RNN's output at every position."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, nonlinearity, bias, True, dropout, bidirectional)

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward(x)[0]


def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Reorder the dimensions."""
    return x.permute(dims)


def _transpose(x: Tensor, dim0: int = 1, dim1: int = 2) -> Tensor:
    """Swap two dimensions."""
    return x.transpose(dim0, dim1)


def _mean(x: Tensor, dim: int | Sequence[int] = 1) -> Tensor:
    """Average over dimensions."""
    return x.mean(dim)


def _select(x: Tensor, dim: int = 1, index: int = -1) -> Tensor:
    """Keep one position."""
    return x.select(dim, index)


Permute: type[Module] = layer_of(_permute, "Permute")
Transpose: type[Module] = layer_of(_transpose, "Transpose")
Mean: type[Module] = layer_of(_mean, "Mean")
Select: type[Module] = layer_of(_select, "Select")
