"""Llama (Touvron et al., 2023): RMSNorm, rotary positions, grouped-query attention and SwiGLU.

Mistral adds a sliding window, Qwen2 biases on queries, keys and values, and Qwen3 a norm on queries and keys.

Parameters have transformers' names, without `model.`. The projections stay apart: q and k are rotated before
attention reads them, so parts of a packed one would each need a gradient of the whole's size.
"""

import math
from dataclasses import replace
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
from fastnn.zoo.architectures.causal import Cache, CausalTransformer, DecoderSettings, KVShape, Past
from fastnn.zoo.architectures.family import Key, Transformers
from fastnn.zoo.config_file import ConfigFile, Values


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


class LlamaSettings(DecoderSettings):
    added_keys = ("qkv_bias", "qk_norm", "window", "window_layers")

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
    qkv_bias: bool = False
    """Whether queries, keys and values have biases, even without `attention_bias`."""
    qk_norm: bool = False
    """Whether each head's queries and keys pass through an RMSNorm."""
    window: Count | None = None
    """How many tokens each one attends to, itself included. The default is all that came before."""
    window_layers: tuple[int, ...] | None = None
    """The blocks that have the window, counted from 0. The default is all."""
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

    def defaults(self, info: DataInfo) -> dict[str, object]:
        if self.head_width is None:
            base.require_divisible(self, "width", "heads")
        return {
            "kv_heads": self.heads,
            "head_width": self.width // self.heads,
            "mlp_width": math.ceil(self.width / 24) * 64,
            "window_layers": tuple(range(self.depth if self.window else 0)),
            "vocabulary": base.vocabulary_size(None, info),
        }

    def build(self, info: DataInfo) -> nn.Module:
        settings = self.filled(info)
        base.require_divisible(settings, "heads", "kv_heads")
        shape = KVShape(settings.depth, settings.kv_heads or 0, settings.head_width or 0)
        if shape.head_width % 2:
            raise UserError(f"rotary positions need an even head width, not {shape.head_width}", ("model", "heads"))
        if self.window_layers and not (self.window and set(self.window_layers) <= set(range(self.depth))):
            raise UserError(f"it needs `window`, and blocks from 0 to {self.depth - 1}", ("model", "window_layers"))
        return Llama(settings, shape, info)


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


def _rows(table: Tensor, positions: Tensor | None, length: int) -> Tensor:
    """A row for each token, in a shape that broadcasts over the heads."""
    if positions is None:
        return table[:length]
    return table.index_select(0, positions.flatten()).reshape(-1, 1, length, table.shape[1])


def _residual_std(settings: LlamaSettings) -> float:
    return 0.02 / (2 * settings.depth) ** 0.5


class Attention(nn.Module):
    def __init__(self, settings: LlamaSettings, shape: KVShape, layer: int) -> None:
        self.layer, self.heads, self.kv_heads = layer, settings.heads, shape.heads
        self.dropout = settings.attention_dropout
        self.window = settings.window if layer in (settings.window_layers or ()) else None
        width, bias = settings.width, settings.attention_bias or settings.qkv_bias
        self.q_proj = normal_linear(width, settings.heads * shape.head_width, bias)
        self.k_proj = normal_linear(width, shape.heads * shape.head_width, bias)
        self.v_proj = normal_linear(width, shape.heads * shape.head_width, bias)
        self.o_proj = normal_linear(
            settings.heads * shape.head_width, width, settings.attention_bias, _residual_std(settings)
        )
        self.q_norm, self.k_norm = (
            nn.RMSNorm(shape.head_width, settings.norm_eps) if settings.qk_norm else nn.Identity() for _ in "qk"
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Past) -> Tensor:
        q = self.q_norm(self.q_proj(x).unflatten(2, (self.heads, -1))).transpose(1, 2)  # (B, heads, T, D)
        q = F.rotary(q, cos, sin)
        k = self.k_norm(self.k_proj(x).unflatten(2, (self.kv_heads, -1))).transpose(1, 2)
        k = F.rotary(k, cos, sin)
        v = base.split_heads(self.v_proj(x), self.kv_heads)
        mixed = past.attend(self.layer, q, k, v, self.dropout if self.training else 0.0, self.window)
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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past: Past) -> Tensor:
        x = x + self.drop(self.self_attn(self.input_layernorm(x), cos, sin, past))
        return x + self.drop(self.mlp(self.post_attention_layernorm(x)))


class Llama(CausalTransformer):
    cos: Tensor
    sin: Tensor

    def __init__(self, settings: LlamaSettings, shape: KVShape, info: DataInfo) -> None:
        self.kv_shape = shape
        angles = _angles(settings, shape.head_width, max(settings.context, *info.input_shape))
        self.register_buffer("cos", tensor(np.cos(angles)), persistent=False)
        self.register_buffer("sin", tensor(np.sin(angles)), persistent=False)
        self.embed_tokens = base.normal_embedding(base.vocabulary_size(settings.vocabulary, info), settings.width)
        self.drop = nn.Dropout(settings.dropout)
        self.layers = nn.ModuleList(Block(settings, shape, layer) for layer in range(settings.depth))
        self.norm = nn.RMSNorm(settings.width, settings.norm_eps)
        self.add_head(self.embed_tokens, settings.tied, info)

    def hidden(
        self, ids: Tensor, cache: Cache | None = None, positions: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        if positions is None and cache is not None:
            positions = cache.positions
        cos, sin = (_rows(table, positions, ids.shape[1]) for table in (self.cos, self.sin))
        x = self.drop(self.embed_tokens(ids))  # (B, T, width)
        for block in self.layers:
            x = block(x, cos, sin, Past(cache, documents))
        return self.norm(x)


def _read_rope(config: ConfigFile) -> Values:
    rope = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # renamed in transformers 5
    kind = f"{rope}.rope_type" if config.get(f"{rope}.rope_type") else f"{rope}.type"
    config.require(kind, "default", "linear", "llama3")
    for name in ("partial_rotary_factor", f"{rope}.partial_rotary_factor"):
        config.require(name, 1)
    values = {"rope_base": config.get(f"{rope}.rope_theta", config.get("rope_theta", 10_000.0))}
    if config.get(kind, "default") != "default":
        scaling = {key: value for key, value in config.get(rope).items() if key in RopeScaling.model_fields}
        values["rope_scaling"] = scaling | {"rope_type": config.get(kind)}
    return values


def _write_rope(settings: LlamaSettings, info: DataInfo) -> Values:
    scaling = settings.rope_scaling
    keys = {"rope_type", "factor"} if scaling and scaling.rope_type == "linear" else None
    return {"rope_theta": settings.rope_base, "rope_scaling": scaling and scaling.model_dump(include=keys)}


def _read_qwen(config: ConfigFile) -> Values:
    window = config.values.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    layers = list(range(config.get("max_window_layers", 28), config.get("num_hidden_layers", 32)))
    if kinds := config.get("layer_types"):
        layers = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    return _read_rope(config) | ({"window": window, "window_layers": layers} if window and layers else {})


def _write_qwen(settings: LlamaSettings, info: DataInfo) -> Values:
    sliding = settings.window_layers or ()
    return _write_rope(settings, info) | {
        "use_sliding_window": bool(sliding),
        "sliding_window": settings.window,
        "max_window_layers": min(sliding, default=settings.depth),
        "layer_types": ["sliding_attention" if each in sliding else "full_attention" for each in range(settings.depth)],
    }


def _keys(context: int, kv_heads: int | None, mlp_width: int, vocabulary: int, **more: Key) -> dict[str, Key]:
    """The families share these names, and differ in their defaults."""
    return {
        "depth": Key("num_hidden_layers", 32),
        "heads": Key("num_attention_heads", 32),
        "width": Key("hidden_size", 4096),
        "context": Key("max_position_embeddings", context),
        "kv_heads": Key("num_key_value_heads", kv_heads),
        "head_width": Key("head_dim"),
        "mlp_width": Key("intermediate_size", mlp_width),
        "attention_dropout": Key("attention_dropout", 0.0),
        "norm_eps": Key("rms_norm_eps", 1e-6),
        "tied": Key("tie_word_embeddings", False),
        "vocabulary": Key("vocab_size", vocabulary),
    } | more


_BIAS = Key("attention_bias", False)
_LLAMA = Transformers(
    model_type="llama",
    stem="Llama",
    language_model="ForCausalLM",
    keys=_keys(2048, None, 11008, 32_000, attention_bias=_BIAS, mlp_bias=Key("mlp_bias", False)),
    requires={"hidden_act": ("silu", "swish"), "rope_interleaved": (False,)},
    read=_read_rope,
    write=_write_rope,
    prefix="model.",
    names={"lm_head": "/lm_head", "score": "/score"},
    ignored=("*.inv_freq", "lm_head.*"),  # old files hold the rotary frequencies
    head=("score",),
)
_MISTRAL = replace(
    _LLAMA,
    model_type="mistral",
    stem="Mistral",
    keys=_keys(131_072, 8, 14336, 32_000, window=Key("sliding_window", 4096)),
)
_QWEN2 = replace(
    _LLAMA,
    model_type="qwen2",
    stem="Qwen2",
    keys=_keys(32_768, 32, 22016, 151_936),
    fixed={"qkv_bias": True},
    read=_read_qwen,
    write=_write_qwen,
)
_QWEN3 = replace(
    _QWEN2,
    model_type="qwen3",
    stem="Qwen3",
    keys={**_QWEN2.keys, "head_width": Key("head_dim", 128), "attention_bias": _BIAS},
    fixed={"qk_norm": True},
)
LlamaSettings.families = (_LLAMA, _MISTRAL, _QWEN2, _QWEN3)
