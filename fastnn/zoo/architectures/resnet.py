"""ResNet v1.5 (He et al., 2015, with the stride on the 3×3 convolution). Parameters have timm's names."""

from typing import Literal

from pydantic import Field

from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.zoo.architectures.base import Architecture, Count, Depth, Probability, he_conv


class ResNetSettings(Architecture):
    block: Literal["basic", "bottleneck"] = "basic"
    """Two 3×3 convolutions, or 1×1, 3×3 and 1×1 with four times the channels."""
    depths: tuple[Depth, ...] = Field((2, 2, 2, 2), min_length=1, max_length=8)
    """Blocks in each stage. Each stage after the first halves the image and doubles the channels."""
    width: Count = 64
    """Channels of the stem and the first stage."""
    stem: Literal["imagenet", "small"] = "imagenet"
    """`imagenet`: 7×7 with stride 2, then a max-pool. `small`: 3×3 with no stride or pool, for 32×32 images."""
    dropout: Probability = 0.0
    """Before the head."""
    zero_init_residual: bool = False
    """Start each block as the identity, which helps at high learning rates."""

    def build(self, info: DataInfo) -> nn.Module:
        return ResNet(self, info.input_shape[0], info.outputs)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(he_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, zero_init: bool) -> None:
        self.conv1, self.bn1 = he_conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = he_conv(width, width, 3), _last_norm(width, zero_init)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, zero_init: bool) -> None:
        self.conv1, self.bn1 = he_conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = he_conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = he_conv(width, 4 * width, 1), _last_norm(4 * width, zero_init)
        self.downsample = _shortcut(inputs, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


def _last_norm(channels: int, zero_init: bool) -> nn.Module:
    norm = nn.BatchNorm2d(channels)
    if zero_init and norm.weight is not None:
        nn.init.zeros_(norm.weight)
    return norm


class ResNet(nn.Module):
    def __init__(self, settings: ResNetSettings, channels: int, outputs: int) -> None:
        small, width = settings.stem == "small", settings.width
        self.conv1 = he_conv(channels, width, 3) if small else he_conv(channels, width, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, 2, 1)
        block = BasicBlock if settings.block == "basic" else Bottleneck
        self.stages = [f"layer{number + 1}" for number in range(len(settings.depths))]
        for number, depth in enumerate(settings.depths):
            stage, inner = nn.Sequential(), settings.width << number
            for index in range(depth):
                stage.append(block(width, inner, 2 if number and not index else 1, settings.zero_init_residual))
                width = inner * block.expansion
            self.add_module(self.stages[number], stage)
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.drop = nn.Dropout(settings.dropout)
        self.fc = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:  # (B, C, H, W)
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        for stage in self.stages:
            x = getattr(self, stage)(x)
        return self.fc(self.drop(self.global_pool(x).flatten(1)))  # (B, outputs)
