"""The Vision Transformer (Dosovitskiy et al., 2020). Parameters have timm's names."""

import logging
import math
from collections.abc import Sequence
from itertools import product
from typing import Literal

import numpy as np
from pydantic import Field

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core.tensor import Tensor, tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.ops.shape import cat
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Activation, Count, Depth, Positive, Probability, normal_linear
from fastnn.zoo.architectures.family import ACTIVATIONS, Key, Names, Timm, Transformers
from fastnn.zoo.config_file import ConfigFile, Values

logger = logging.getLogger("fastnn")


class EncoderSettings(base.Architecture):
    """What a stack of pre-norm blocks needs."""

    depth: Depth = 12
    """Blocks."""
    heads: Count = 3
    """Attention heads."""
    width: Count = 192
    """Features of each token."""
    mlp_width: Count | None = None
    """Features inside each block's MLP. The default is 4 × width."""
    activation: Activation = "gelu_tanh"
    """Inside each MLP."""
    dropout: Probability = 0.0
    """On the embeddings, and on what attention and the MLP add."""
    attention_dropout: Probability = 0.0
    """On the attention weights."""
    qkv_bias: bool = True
    """Whether queries, keys and values have a bias."""
    norm_eps: Positive = 1e-5
    """LayerNorm's epsilon."""


class ViTSettings(EncoderSettings):
    added_keys = ("drop_path", "layer_scale", "gated_mlp", "pool", "registers", "class_position", "pre_norm")

    patch: Count = 16
    """The side of each square patch, in pixels."""
    drop_path: Probability = 0.0
    """Stochastic depth: how often the last block's two branches are skipped. Earlier ones are skipped less often."""
    layer_scale: float | None = None
    """Where the learned scale on each branch's features starts. The default is no such scale."""
    gated_mlp: bool = False
    """Whether each MLP is a SwiGLU, in place of `activation`."""
    pool: Literal["token", "mean", "token_and_mean"] = "token"
    """What the head reads: the class token, the mean of the patches, or the two side by side."""
    registers: int = Field(0, ge=0)
    """Further learned tokens, which the head does not read."""
    class_position: bool = True
    """Whether the class token and the registers have rows in the position table."""
    pre_norm: bool = False
    """Whether a LayerNorm comes before the first block, in place of the patches' bias, as in CLIP."""

    def defaults(self, info: DataInfo) -> dict[str, object]:
        return {"mlp_width": 4 * self.width}

    def build(self, info: DataInfo) -> nn.Module:
        channels, height, width = info.input_shape
        if height % self.patch or width % self.patch:
            raise UserError(
                f"patches of {self.patch} do not tile a {height}×{width} image: choose a size that divides both",
                ("model", "patch"),
            )
        return ViT(self, channels, (height // self.patch, width // self.patch), info.outputs)


class Attention(nn.Module):
    def __init__(self, settings: EncoderSettings) -> None:
        base.require_divisible(settings, "width", "heads")
        self.heads, self.dropout = settings.heads, settings.attention_dropout
        self.qkv = normal_linear(settings.width, 3 * settings.width, settings.qkv_bias)
        self.proj = normal_linear(settings.width, settings.width)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (base.split_heads(part, self.heads) for part in self.qkv(x).chunk(3, dim=2))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)
        return self.proj(base.merge_heads(mixed))


class Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.swiglu(*x.chunk(2, dim=-1))


class LayerScale(nn.Module):
    def __init__(self, width: int, start: float) -> None:
        self.gamma = base.constant_parameter(width, start)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(nn.Module):
    def __init__(
        self, settings: EncoderSettings, drop_path: float = 0.0, layer_scale: float | None = None, gated: bool = False
    ) -> None:
        width, inner = settings.width, settings.mlp_width or 4 * settings.width
        self.norm1, self.attn = nn.LayerNorm(width, settings.norm_eps), Attention(settings)
        self.norm2 = nn.LayerNorm(width, settings.norm_eps)
        self.mlp = nn.Sequential(
            {
                "fc1": normal_linear(width, 2 * inner if gated else inner),
                "act": Gate() if gated else base.ACTIVATIONS[settings.activation](),
                "fc2": normal_linear(inner, width),
            }
        )
        self.ls1, self.ls2 = (nn.Identity() if layer_scale is None else LayerScale(width, layer_scale) for _ in "12")
        self.drop, self.drop_path = nn.Dropout(settings.dropout), nn.StochasticDepth(drop_path)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.drop_path(self.ls1(self.drop(self.attn(self.norm1(x), mask))))
        return x + self.drop_path(self.ls2(self.drop(self.mlp(self.norm2(x)))))


class ViT(nn.Module):
    def __init__(self, settings: ViTSettings, channels: int, grid: tuple[int, int], outputs: int) -> None:
        width, self.patch, self.grid, self.pool = settings.width, settings.patch, grid, settings.pool
        self.class_position, self.tokens = settings.class_position, 1 + settings.registers  # before the patches
        self.cls_token = base.normal_parameter(1, 1, width)
        self.reg_token = base.normal_parameter(1, settings.registers, width) if settings.registers else None
        self.pos_embed = base.normal_parameter(1, self.tokens * self.class_position + math.prod(grid), width)
        projection = nn.Conv2d(channels, width, self.patch, self.patch, bias=not settings.pre_norm)
        self.patch_embed = nn.Sequential({"proj": projection})
        self.pos_drop = nn.Dropout(settings.dropout)
        self.norm_pre = nn.LayerNorm(width, settings.norm_eps) if settings.pre_norm else nn.Identity()
        rates = base.drop_path_rates(settings.drop_path, settings.depth)
        self.blocks = nn.Sequential(
            *(Block(settings, rate, settings.layer_scale, settings.gated_mlp) for rate in rates)
        )
        self.norm = nn.LayerNorm(width, settings.norm_eps)
        self.head = normal_linear(2 * width if self.pool == "token_and_mean" else width, outputs)

    def forward(self, x: Tensor) -> Tensor:  # (B, C, H, W)
        x = self.patch_embed(x).permute(0, 2, 3, 1).flatten(1, 2)  # (B, patches, width)
        tokens = [each.expand(len(x), -1, -1) for each in (self.cls_token, self.reg_token) if each is not None]
        x = cat([*tokens, x], dim=1) + self.pos_embed if self.class_position else cat([*tokens, x + self.pos_embed], 1)
        x = self.blocks(self.norm_pre(self.pos_drop(x)))
        if self.pool == "token_and_mean":
            x = self.norm(x)
            return self.head(cat([x[:, 0], x[:, self.tokens :].mean(1)], dim=1))
        return self.head(self.norm(x[:, 0] if self.pool == "token" else x[:, self.tokens :].mean(1)))

    def fitted_positions(self, table: np.ndarray, image_size: Sequence[int], antialias: bool = True) -> np.ndarray:
        """A position table that was learned on images of `image_size`, resampled to this model's grid of patches."""
        grid, tokens = (image_size[0] // self.patch, image_size[1] // self.patch), self.tokens * self.class_position
        if grid == self.grid or table.shape[1] != tokens + math.prod(grid):
            return table
        logger.info("The positions of %d×%d patches are interpolated to %d×%d.", *grid, *self.grid)
        down, across = (_bicubic(old, new, antialias) for old, new in zip(grid, self.grid, strict=True))
        first, patches = np.split(table[0].astype(np.float32), [tokens])
        resampled = np.einsum("yh,xw,hwc->yxc", down, across, patches.reshape(*grid, -1), optimize=True)
        return np.concatenate([first, resampled.reshape(-1, table.shape[2])])[None]


def _bicubic(old: int, new: int, antialias: bool) -> np.ndarray:
    """Resampling as a (new, old) matrix. With antialiasing, PyTorch's filter is Pillow's."""
    from PIL import Image

    identity = np.eye(old, dtype=np.float32)
    if antialias:
        return np.asarray(Image.fromarray(identity).resize((old, new), Image.Resampling.BICUBIC))
    return F.interpolate(tensor(identity)[None, None], (new, old), mode="bicubic").numpy()[0, 0]


def _timm_positions(model: ViT, config: ConfigFile, table: np.ndarray) -> np.ndarray:
    return model.fitted_positions(table, config.pair("pretrained_cfg.input_size", 224))


def _transformers_positions(model: ViT, config: ConfigFile, table: np.ndarray) -> np.ndarray:
    return model.fitted_positions(table, config.pair("image_size", 224), antialias=False)


def _timm_models() -> dict[str, Values]:
    sizes = {"tiny": (192, 12, 3), "small": (384, 12, 6), "medium": (512, 12, 8), "base": (768, 12, 12)}
    sizes |= {"large": (1024, 24, 16), "huge": (1280, 32, 16)}
    kinds: dict[str, Values] = {
        r"(vit|deit)_{}_patch{}_\d+": {},
        r"vit_{}_patch{}_\d+_miil": {"qkv_bias": False},
        r"vit_{}_patch{}_clip_\d+": {"pre_norm": True, "norm_eps": 1e-5},
        r"deit3_{}_patch{}_\d+": {"layer_scale": 1e-6, "class_position": False},
    }
    return {
        name.format(size, patch): {"width": width, "depth": depth, "heads": heads, "patch": patch}
        | TIMM_DEFAULTS
        | more
        for (size, (width, depth, heads)), patch, (name, more) in product(sizes.items(), (8, 14, 16, 32), kinds.items())
    }


def _read_mlp_ratio(config: ConfigFile, values: Values) -> Values:
    inner = int(values["width"] * values.pop("mlp_ratio", 4))
    return values | {"mlp_width": inner // 2 if values.get("gated_mlp") else inner}


TIMM_DEFAULTS = {"activation": "gelu", "norm_eps": 1e-6}
TIMM = Timm(
    models=_timm_models(),
    arguments={
        "patch_size": "patch",
        "embed_dim": "width",
        "depth": "depth",
        "num_heads": "heads",
        "mlp_ratio": "mlp_ratio",
        "qkv_bias": "qkv_bias",
        "init_values": "layer_scale",
        "reg_tokens": "registers",
        "drop_path_rate": "drop_path",
        "attn_drop_rate": "attention_dropout",
    },
    pools={"token": {}, "avg": {"pool": "mean"}},
    read=_read_mlp_ratio,
    names=lambda settings: {"^norm": "fc_norm"} if settings.pool == "mean" else {},
    adapt={"pos_embed": _timm_positions},
    head=("head",),
)
TRANSFORMERS_KEYS = {
    "depth": Key("num_hidden_layers", 12),
    "heads": Key("num_attention_heads", 12),
    "width": Key("hidden_size", 768),
    "activation": Key("hidden_act", "gelu", ACTIVATIONS),
    "dropout": Key("hidden_dropout_prob", 0.0),
    "attention_dropout": Key("attention_probs_dropout_prob", 0.0),
    "qkv_bias": Key("qkv_bias", True),
}
TRANSFORMERS_NAMES: Names = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "attn.qkv": ("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    "attn.proj": "attention.output.dense",
    "norm": "layernorm",
    "head": "/classifier",
}
TRANSFORMERS = Transformers(
    model_type="vit",
    stem="ViT",
    processor="ViT",
    keys={
        **TRANSFORMERS_KEYS,
        "mlp_width": Key("intermediate_size", 3072),
        "norm_eps": Key("layer_norm_eps", 1e-12),
        "patch": Key("patch_size", 16),
    },
    prefix="vit.",
    names={
        **TRANSFORMERS_NAMES,
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    },
    ignored=("pooler.*", "*.mask_token"),
    adapt={"pos_embed": _transformers_positions},
    head=("head",),
)
ViTSettings.families = (TIMM, TRANSFORMERS)
