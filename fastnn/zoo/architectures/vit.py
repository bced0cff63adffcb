"""The Vision Transformer (Dosovitskiy et al., 2020). Parameters have timm's names."""

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.ops.shape import cat
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Activation, Count, Depth, Positive, Probability, normal_linear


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
    patch: Count = 16
    """The side of each square patch, in pixels."""

    def build(self, info: DataInfo) -> nn.Module:
        height, width = info.input_shape[1:]
        if height % self.patch or width % self.patch:
            raise UserError(
                f"patches of {self.patch} do not tile a {height}×{width} image: choose a size that divides both",
                ("model", "patch"),
            )
        return ViT(self, info.input_shape[0], height * width // self.patch**2, info.outputs)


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


class Block(nn.Module):
    def __init__(self, settings: EncoderSettings) -> None:
        width, inner = settings.width, settings.mlp_width or 4 * settings.width
        self.norm1, self.attn = nn.LayerNorm(width, settings.norm_eps), Attention(settings)
        self.norm2 = nn.LayerNorm(width, settings.norm_eps)
        activation = base.ACTIVATIONS[settings.activation]()
        self.mlp = nn.Sequential(
            {"fc1": normal_linear(width, inner), "act": activation, "fc2": normal_linear(inner, width)}
        )
        self.drop = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.drop(self.attn(self.norm1(x), mask))
        return x + self.drop(self.mlp(self.norm2(x)))


class ViT(nn.Module):
    def __init__(self, settings: ViTSettings, channels: int, patches: int, outputs: int) -> None:
        width = settings.width
        self.cls_token = base.normal_parameter(1, 1, width)
        self.pos_embed = base.normal_parameter(1, 1 + patches, width)
        self.patch_embed = nn.Sequential({"proj": nn.Conv2d(channels, width, settings.patch, settings.patch)})
        self.pos_drop = nn.Dropout(settings.dropout)
        self.blocks = nn.Sequential(*(Block(settings) for _ in range(settings.depth)))
        self.norm = nn.LayerNorm(width, settings.norm_eps)
        self.head = normal_linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:  # (B, C, H, W)
        x = self.patch_embed(x).permute(0, 2, 3, 1).flatten(1, 2)  # (B, patches, width)
        x = cat([self.cls_token.expand(len(x), -1, -1), x], dim=1) + self.pos_embed
        x = self.blocks(self.pos_drop(x))
        return self.head(self.norm(x[:, 0]))  # only the class token is read, so only it is normalised
