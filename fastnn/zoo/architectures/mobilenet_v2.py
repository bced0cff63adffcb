"""MobileNetV2 (Sandler et al., 2018)."""

from typing import Literal

from fastnn import nn
from fastnn.data.base import DataInfo
from fastnn.zoo.architectures.base import (
    Architecture,
    Positive,
    Probability,
    StagedSequential,
    he_conv,
    normal_linear,
    rounded_channels,
)

# Each stage's expansion, channels, blocks and first stride.
STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


class MobileNetV2Settings(Architecture):
    width_multiplier: Positive = 1.0
    """Scales the channels of every stage."""
    stem: Literal["imagenet", "small"] = "imagenet"
    """`small` leaves out the first two strides, for 32×32 images."""
    dropout: Probability = 0.2
    """Before the head."""

    def build(self, info: DataInfo) -> nn.Module:
        early_stride = 1 if self.stem == "small" else 2
        inputs = rounded_channels(32 * self.width_multiplier)
        features = nn.Sequential(_unit(info.input_shape[0], inputs, 3, early_stride))
        for number, (expansion, channels, blocks, stride) in enumerate(STAGES):
            outputs = rounded_channels(channels * self.width_multiplier)
            for each in [early_stride if number == 1 else stride] + [1] * (blocks - 1):
                features.append(_inverted_residual(inputs, inputs * expansion, outputs, each))
                inputs = outputs
        last = rounded_channels(1280 * max(1.0, self.width_multiplier))
        features.append(_unit(inputs, last, 1))
        pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        classifier = nn.Sequential(nn.Dropout(self.dropout), normal_linear(last, info.outputs, std=0.01))
        return StagedSequential({"features": features, "pool": pool, "classifier": classifier})


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(he_conv(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs), nn.ReLU6())


def _inverted_residual(inputs: int, inner: int, outputs: int, stride: int) -> nn.Module:
    """Widen, filter each channel alone, then narrow with no activation."""
    block = nn.Residual() if stride == 1 and inputs == outputs else nn.Sequential()
    if inner != inputs:
        block.append(_unit(inputs, inner, 1))
    return block.extend([_unit(inner, inner, 3, stride, inner), he_conv(inner, outputs, 1), nn.BatchNorm2d(outputs)])
