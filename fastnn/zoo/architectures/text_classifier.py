"""A transformer encoder over tokens, whose mean over the text feeds a linear head. Padding is never seen."""

from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.vit import Block, EncoderSettings


class TextClassifierSettings(EncoderSettings):
    input_kinds = ("tokens",)

    context: base.Count = 128
    """Tokens in a sample. A longer text is cut."""

    def build(self, info: DataInfo) -> nn.Module:
        return TextClassifier(self, info)


class TextClassifier(nn.Module):
    def __init__(self, settings: TextClassifierSettings, info: DataInfo) -> None:
        self.pad_id = -1 if info.pad_id is None else info.pad_id
        self.embedding = base.normal_embedding(info.vocabulary or 0, settings.width)
        self.positions = base.normal_parameter(info.input_shape[0], settings.width)
        self.drop = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.depth))
        self.norm = nn.LayerNorm(settings.width, settings.norm_eps)
        self.head = base.normal_linear(settings.width, info.outputs)

    def forward(self, ids: Tensor) -> Tensor:  # (B, T)
        present = (ids != self.pad_id)[:, None]  # (B, 1, T)
        x = self.drop(self.embedding(ids) + self.positions[: ids.shape[1]])  # (B, T, width)
        for block in self.blocks:
            x = block(x, present[:, None])
        shares = present.to(self.positions.dtype)
        mean = (shares / shares.sum(2, keepdim=True).clamp(min=1)) @ self.norm(x)  # (B, 1, width)
        return self.head(mean.flatten(1))
