"""ResNet v1.5 (He et al., 2015, with the stride on the 3×3 convolution). Parameters have timm's names."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures.base import Architecture, Count, Depth, Encoder, Probability, drop_path_rates, he_conv
from fastnn.zoo.architectures.family import Key, Timm, Transformers


class ResNetSettings(Architecture):
    added_keys = ("stage_widths", "first_stage_stride", "stride_in_1x1", "drop_path")

    block: Literal["basic", "bottleneck"] = "basic"
    """Two 3×3 convolutions, or 1×1, 3×3 and 1×1 with four times the channels."""
    depths: tuple[Depth, ...] = Field((2, 2, 2, 2), min_length=1, max_length=8)
    """Blocks in each stage. Each stage after the first halves the image and doubles the channels."""
    width: Count = 64
    """Channels of the stem and the first stage."""
    stage_widths: tuple[Count, ...] | None = None
    """The channels that each stage gives, in place of those that follow from `width`."""
    first_stage_stride: bool = False
    """Whether the first stage halves the image too."""
    stride_in_1x1: bool = False
    """Whether a bottleneck has its stride on its first convolution, as in the paper."""
    stem: Literal["imagenet", "small"] = "imagenet"
    """`imagenet`: 7×7 with stride 2, then a max-pool. `small`: 3×3 with no stride or pool, for 32×32 images."""
    dropout: Probability = 0.0
    """Before the head."""
    drop_path: Probability = 0.0
    """Stochastic depth: how often the last block is skipped. Earlier blocks are skipped less often."""
    zero_init_residual: bool = False
    """Start each block as the identity, which helps at high learning rates."""

    def defaults(self, info: DataInfo) -> dict[str, object]:
        first = self.width * (4 if self.block == "bottleneck" else 1)
        return {"stage_widths": tuple(first << stage for stage in range(len(self.depths)))}

    def build(self, info: DataInfo) -> nn.Module:
        if self.stage_widths is not None and len(self.stage_widths) != len(self.depths):
            raise UserError(f"give a width for each of the {len(self.depths)} stages", ("model", "stage_widths"))
        return ResNet(self.filled(info), info.input_shape[0], info.outputs)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(he_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, settings: ResNetSettings, inputs: int, outputs: int, stride: int, drop_path: float) -> None:
        self.conv1, self.bn1 = he_conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = he_conv(outputs, outputs, 3), _last_norm(outputs, settings.zero_init_residual)
        self.drop_path = nn.StochasticDepth(drop_path)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.drop_path(self.bn2(self.conv2(y))) + self.downsample(x)).relu()


class Bottleneck(nn.Module):
    def __init__(self, settings: ResNetSettings, inputs: int, outputs: int, stride: int, drop_path: float) -> None:
        width = outputs // 4
        first, second = (stride, 1) if settings.stride_in_1x1 else (1, stride)
        self.conv1, self.bn1 = he_conv(inputs, width, 1, first), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = he_conv(width, width, 3, second), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = he_conv(width, outputs, 1), _last_norm(outputs, settings.zero_init_residual)
        self.drop_path = nn.StochasticDepth(drop_path)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return (self.drop_path(self.bn3(self.conv3(y))) + self.downsample(x)).relu()


def _last_norm(channels: int, zero_init: bool) -> nn.Module:
    norm = nn.BatchNorm2d(channels)
    if zero_init and norm.weight is not None:
        nn.init.zeros_(norm.weight)
    return norm


class ResNet(Encoder):
    head_layers = ("global_pool", "drop", "fc")

    def __init__(self, settings: ResNetSettings, channels: int, outputs: int) -> None:
        small, width = settings.stem == "small", settings.width
        self.conv1 = he_conv(channels, width, 3) if small else he_conv(channels, width, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, 2, 1)
        block = BasicBlock if settings.block == "basic" else Bottleneck
        self.stages = [f"layer{number + 1}" for number in range(len(settings.depths))]
        rates = drop_path_rates(settings.drop_path, sum(settings.depths))
        for number, (depth, wider) in enumerate(zip(settings.depths, settings.stage_widths or (), strict=True)):
            stage = nn.Sequential()
            for stride in [2 if number or settings.first_stage_stride else 1] + [1] * (depth - 1):
                stage.append(block(settings, width, wider, stride, next(rates)))
                width = wider
            self.add_module(self.stages[number], stage)
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.drop = nn.Dropout(settings.dropout)
        self.fc = nn.Linear(width, outputs)

    def feature_maps(self, x: Tensor) -> Iterator[Tensor]:  # (B, C, H, W)
        yield (x := self.bn1(self.conv1(x)).relu())
        x = self.maxpool(x)
        for stage in self.stages:
            yield (x := getattr(self, stage)(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.drop(self.global_pool(self.last_map(x)).flatten(1)))  # (B, outputs)


ResNetSettings.families = (
    Timm(
        models={
            "resnet18": {"block": "basic", "depths": [2, 2, 2, 2]},
            "resnet26": {"block": "bottleneck", "depths": [2, 2, 2, 2]},
            "resnet34": {"block": "basic", "depths": [3, 4, 6, 3]},
            "resnet50": {"block": "bottleneck", "depths": [3, 4, 6, 3]},
            "resnet101": {"block": "bottleneck", "depths": [3, 4, 23, 3]},
            "resnet152": {"block": "bottleneck", "depths": [3, 8, 36, 3]},
        },
        arguments={"layers": "depths", "drop_rate": "dropout", "drop_path_rate": "drop_path"},
        ignored=("fc.*",),
        head=("fc",),
    ),
    Transformers(
        model_type="resnet",
        stem="ResNet",
        processor="ConvNext",
        keys={
            "block": Key("layer_type", "bottleneck"),
            "depths": Key("depths", [3, 4, 6, 3]),
            "width": Key("embedding_size", 64),
            "stage_widths": Key("hidden_sizes", [256, 512, 1024, 2048]),
            "first_stage_stride": Key("downsample_in_first_stage", False),
            "stride_in_1x1": Key("downsample_in_bottleneck", False),
        },
        requires={"hidden_act": ("relu",)},
        prefix="resnet.",
        names={
            "^conv1": "embedder.embedder.convolution",
            "^bn1": "embedder.embedder.normalization",
            **{f"layer{stage + 1}": f"encoder.stages.{stage}.layers" for stage in range(8)},
            **{f"conv{layer + 1}": f"layer.{layer}.convolution" for layer in range(3)},
            **{f"bn{layer + 1}": f"layer.{layer}.normalization" for layer in range(3)},
            "downsample.0": "shortcut.convolution",
            "downsample.1": "shortcut.normalization",
            "fc": "/classifier.1",
        },
        ignored=("classifier.*",),
        head=("fc",),
    ),
)
