"""Llama (Touvron et al., 2023): RMSNorm, rotary positions, grouped-query attention and SwiGLU.

Parameters have transformers' names, without `model.`. The projections stay apart: q and k are rotated before
attention reads them, so parts of a packed one would each need a gradient of the whole's size.
"""

import math
from typing import Literal

import numpy as np

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.config.base import Settings
from fastnn.core.tensor import Tensor, tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Count, Depth, Positive, Probability, normal_linear
from fastnn.zoo.architectures.causal import Cache, CausalTransformer, KVShape


class RopeScaling(Settings):
    rope_type: Literal["linear", "llama3"]
    """`linear` slows every rotation by `factor`. `llama3` slows only the slow ones."""
    factor: Positive
    """How many times longer the context becomes."""
    low_freq_factor: Positive = 1.0
    """For llama3: rotations with fewer turns than this in the original context are slowed in full."""
    high_freq_factor: Positive = 4.0
    """For llama3: rotations with more turns than this in the original context are kept."""
    original_max_position_embeddings: Count = 8192
    """For llama3: the context before scaling."""


class LlamaSettings(base.Architecture):
    input_kinds = ("tokens",)
    tasks = ("language_model",)

    depth: Depth = 6
    """Blocks."""
    heads: Count = 6
    """Query heads."""
    width: Count = 384
    """Features of each token."""
    context: Count = 256
    """Tokens in a training sample, and the most that generation looks back on."""
    kv_heads: Count | None = None
    """Key and value heads, each shared by a group of queries. The default is `heads`."""
    head_width: Count | None = None
    """Features of each head. The default is width / heads."""
    mlp_width: Count | None = None
    """Features inside each block's MLP. The default is 8/3 × width, rounded up to a multiple of 64."""
    dropout: Probability = 0.0
    """On the embeddings, and on what attention and the MLP add."""
    attention_dropout: Probability = 0.0
    """On the attention weights."""
    attention_bias: bool = False
    """Whether attention's four projections have biases."""
    mlp_bias: bool = False
    """Whether the MLP's three projections have biases."""
    norm_eps: Positive = 1e-5
    """RMSNorm's epsilon."""
    rope_base: Positive = 10_000.0
    """The base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Stretches the rotary positions, as some published models do."""
    tied: bool = True
    """Whether the head shares the token embedding's weights."""
    vocabulary: Count | None = None
    """Rows of the token table. The default is the data's vocabulary."""

    def filled(self) -> "LlamaSettings":
        """With the defaults that follow from other keys."""
        if self.head_width is None:
            base.require_divisible(self, "width", "heads")
        defaults = {
            "kv_heads": self.heads,
            "head_width": self.width // self.heads,
            "mlp_width": math.ceil(self.width / 24) * 64,
        }
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})

    def build(self, info: DataInfo) -> nn.Module:
        settings = self.filled()
        base.require_divisible(settings, "heads", "kv_heads")
        shape = KVShape(settings.depth, settings.kv_heads or 0, settings.head_width or 0)
        if shape.head_width % 2:
            raise UserError(f"rotary positions need an even head width, not {shape.head_width}", ("model", "heads"))
        return Llama(settings, shape, base.vocabulary_size(self.vocabulary, info), max(self.context, *info.input_shape))


def _angles(settings: LlamaSettings, head_width: int, length: int) -> np.ndarray:
    """(length, head_width / 2), rounded to float32 where the published models round."""
    speeds = settings.rope_base ** -(np.arange(0, head_width, 2) / head_width)
    if scaling := settings.rope_scaling:
        kept = np.zeros_like(speeds)
        if scaling.rope_type == "llama3":
            turns = scaling.original_max_position_embeddings * speeds / (2 * math.pi)
            kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        speeds = speeds * (kept + (1 - kept) / scaling.factor)
    return np.outer(np.arange(length, dtype=np.float32), speeds.astype(np.float32))


def _residual_std(settings: LlamaSettings) -> float:
    return 0.02 / (2 * settings.depth) ** 0.5


class Attention(nn.Module):
    def __init__(self, settings: LlamaSettings, shape: KVShape, layer: int) -> None:
        self.layer, self.heads, self.kv_heads = layer, settings.heads, shape.heads
        self.dropout = settings.attention_dropout
        width, bias = settings.width, settings.attention_bias
        self.q_proj = normal_linear(width, settings.heads * shape.head_width, bias)
        self.k_proj = normal_linear(width, shape.heads * shape.head_width, bias)
        self.v_proj = normal_linear(width, shape.heads * shape.head_width, bias)
        self.o_proj = normal_linear(settings.heads * shape.head_width, width, bias, _residual_std(settings))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None) -> Tensor:
        q = F.rotary(base.split_heads(self.q_proj(x), self.heads), cos, sin)
        k = F.rotary(base.split_heads(self.k_proj(x), self.kv_heads), cos, sin)
        v = base.split_heads(self.v_proj(x), self.kv_heads)
        if cache is None:
            dropout = self.dropout if self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True)
        else:
            mixed = cache.attend(self.layer, q, k, v)
        return self.o_proj(base.merge_heads(mixed))


class MLP(nn.Module):
    def __init__(self, settings: LlamaSettings) -> None:
        width, inner, bias = settings.width, settings.mlp_width or 0, settings.mlp_bias
        self.gate_proj, self.up_proj = normal_linear(width, inner, bias), normal_linear(width, inner, bias)
        self.down_proj = normal_linear(inner, width, bias, _residual_std(settings))

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.swiglu(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, settings: LlamaSettings, shape: KVShape, layer: int) -> None:
        self.input_layernorm = nn.RMSNorm(settings.width, settings.norm_eps)
        self.self_attn = Attention(settings, shape, layer)
        self.post_attention_layernorm = nn.RMSNorm(settings.width, settings.norm_eps)
        self.mlp = MLP(settings)
        self.drop = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.drop(self.self_attn(self.input_layernorm(x), cos, sin, cache))
        return x + self.drop(self.mlp(self.post_attention_layernorm(x)))


class Llama(CausalTransformer):
    cos: Tensor
    sin: Tensor

    def __init__(self, settings: LlamaSettings, shape: KVShape, vocabulary: int, length: int) -> None:
        self.kv_shape = shape
        angles = _angles(settings, shape.head_width, length)
        self.register_buffer("cos", tensor(np.cos(angles)), persistent=False)
        self.register_buffer("sin", tensor(np.sin(angles)), persistent=False)
        self.embed_tokens = base.normal_embedding(vocabulary, settings.width)
        self.drop = nn.Dropout(settings.dropout)
        self.layers = nn.ModuleList(Block(settings, shape, layer) for layer in range(settings.depth))
        self.norm = nn.RMSNorm(settings.width, settings.norm_eps)
        self.lm_head = base.output_head(self.embed_tokens, settings.tied)

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:  # (B, T)
        tables = (self.cos, self.sin)
        cos, sin = (each[: ids.shape[1]] if cache is None else each.index_select(0, cache.positions) for each in tables)
        x = self.drop(self.embed_tokens(ids))  # (B, T, width)
        for block in self.layers:
            x = block(x, cos, sin, cache)
        return self.norm(x)
