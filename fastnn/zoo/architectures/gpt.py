"""GPT-2 (Radford et al., 2019). Parameters have the published names, with weights as (out, in)."""

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Activation, Count, Depth, Positive, Probability, normal_linear
from fastnn.zoo.architectures.causal import Cache, CausalTransformer, KVShape


class GPTSettings(base.Architecture):
    input_kinds = ("tokens",)
    tasks = ("language_model",)

    depth: Depth = 6
    """Blocks."""
    heads: Count = 6
    """Attention heads."""
    width: Count = 384
    """Features of each token."""
    context: Count = 256
    """Tokens in a training sample, and the most that generation looks back on."""
    dropout: Probability = 0.0
    """On the embeddings, the attention weights, and what attention and the MLP add."""
    bias: bool = True
    """Whether linear layers and norms have biases."""
    mlp_width: Count | None = None
    """Features inside each block's MLP. The default is 4 × width."""
    activation: Activation = "gelu_tanh"
    """Inside each MLP."""
    norm_eps: Positive = 1e-5
    """LayerNorm's epsilon."""
    tied: bool = True
    """Whether the head shares the token embedding's weights."""
    positions: Count | None = None
    """Rows of the position table. The default is `context`."""
    vocabulary: Count | None = None
    """Rows of the token table. The default is the data's vocabulary."""

    def build(self, info: DataInfo) -> nn.Module:
        base.require_divisible(self, "width", "heads")
        positions = self.positions or self.context
        if (length := max(self.context, info.input_shape[0])) > positions:
            raise UserError(f"a context of {length} is over the model's {positions} positions", ("model", "context"))
        return GPT(self, base.vocabulary_size(self.vocabulary, info), positions)


def _into_residual(settings: GPTSettings, inputs: int) -> nn.Linear:
    """Scaled down by the number of terms that the residual stream sums."""
    return normal_linear(inputs, settings.width, settings.bias, std=0.02 / (2 * settings.depth) ** 0.5)


def _norm(settings: GPTSettings) -> nn.LayerNorm:
    return nn.LayerNorm(settings.width, settings.norm_eps, bias=settings.bias)


class Attention(nn.Module):
    def __init__(self, settings: GPTSettings, layer: int) -> None:
        self.layer, self.heads, self.dropout = layer, settings.heads, settings.dropout
        self.c_attn = normal_linear(settings.width, 3 * settings.width, settings.bias)
        self.c_proj = _into_residual(settings, settings.width)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        q, k, v = (base.split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, dim=2))
        if cache is None:
            dropout = self.dropout if self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        else:
            mixed = cache.attend(self.layer, q, k, v)
        return self.c_proj(base.merge_heads(mixed))


class Block(nn.Module):
    def __init__(self, settings: GPTSettings, layer: int) -> None:
        inner = settings.mlp_width or 4 * settings.width
        self.ln_1, self.attn = _norm(settings), Attention(settings, layer)
        self.ln_2 = _norm(settings)
        self.mlp = nn.Sequential(
            {
                "c_fc": normal_linear(settings.width, inner, settings.bias),
                "act": base.ACTIVATIONS[settings.activation](),
                "c_proj": _into_residual(settings, inner),
            }
        )
        self.drop = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(CausalTransformer):
    def __init__(self, settings: GPTSettings, vocabulary: int, positions: int) -> None:
        self.kv_shape = KVShape(settings.depth, settings.heads, settings.width // settings.heads)
        self.wte = base.normal_embedding(vocabulary, settings.width)
        self.wpe = base.normal_embedding(positions, settings.width)
        self.drop = nn.Dropout(settings.dropout)
        self.h = nn.ModuleList(Block(settings, layer) for layer in range(settings.depth))
        self.ln_f = _norm(settings)
        self.lm_head = base.output_head(self.wte, settings.tied)

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:  # (B, T)
        positions = self.wpe.weight[: ids.shape[1]] if cache is None else self.wpe(cache.positions)
        x = self.drop(self.wte(ids) + positions)  # (B, T, width)
        for block in self.h:
            x = block(x, cache)
        return self.ln_f(x)
