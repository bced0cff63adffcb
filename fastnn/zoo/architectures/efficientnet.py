"""EfficientNet (Tan and Le, 2019). Parameters have timm's names."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import Field

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Activation, Count, Positive, Probability, he_conv
from fastnn.zoo.architectures.family import ACTIVATIONS, Key, Names, Timm, Transformers
from fastnn.zoo.config_file import ConfigFile, Values

Padding = Literal["symmetric", "same", "end"]


class Stage(NamedTuple):
    expansion: int
    kernel: int
    stride: int
    channels: int
    blocks: int


_B0 = (
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
)


class EfficientNetSettings(base.Architecture):
    width_multiplier: Positive = 1.0
    """Scales the channels of every stage."""
    depth_multiplier: Positive = 1.0
    """Scales the blocks of every stage."""
    stages: tuple[tuple[Count, Count, Count, Count, Count], ...] = Field(_B0, min_length=1)
    """Each stage's expansion, kernel, first stride, channels and blocks, before scaling. The default is B0's."""
    stem: Literal["imagenet", "small"] = "imagenet"
    """`small` leaves out the stem's stride, for 32×32 images."""
    activation: Activation = "silu"
    """After every BatchNorm but a block's last."""
    squeeze_ratio: Positive = 0.25
    """The width of a block's squeeze-and-excitation, as a share of its input's channels."""
    dropout: Probability = 0.2
    """Before the head."""
    drop_path: Probability = 0.0
    """Stochastic depth: how often the last block is skipped. Earlier blocks are skipped less often."""
    norm_eps: Positive = 1e-5
    """BatchNorm's epsilon."""
    padding: Padding = "symmetric"
    """Of convolutions with a stride. `end` pads one less at the start; `same` does so at even sizes, as TensorFlow."""
    symmetric_blocks: tuple[int, ...] = ()
    """Blocks, counted from 0, that pad symmetrically whatever `padding` says."""
    first_residual: bool = True
    """Whether a stage's first block has a residual sum too, where it keeps its input's shape."""

    def channels(self, unscaled: int) -> int:
        return base.rounded_channels(unscaled * self.width_multiplier)

    def scaled_stages(self) -> list[Stage]:
        return [
            Stage(expansion, kernel, stride, self.channels(channels), math.ceil(blocks * self.depth_multiplier))
            for expansion, kernel, stride, channels, blocks in self.stages
        ]

    def build(self, info: DataInfo) -> nn.Module:
        return EfficientNet(self, info.input_shape[0], info.outputs)


def _convolve(conv: nn.Conv2d, x: Tensor, stride: int, padding: Padding) -> Tensor:
    if stride == 1 or padding == "symmetric":
        return conv(x)
    half = conv.kernel_size[0] // 2
    top, left = (half - 1 if padding == "end" or size % 2 == 0 else half for size in x.shape[2:])
    return F.conv2d(F.pad(x, (left, half, top, half)), conv.weight, None, stride, groups=conv.groups)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is worked out from the means of all."""

    def __init__(self, channels: int, inner: int, activation: nn.Module) -> None:
        self.conv_reduce, self.act = nn.Linear(channels, inner), activation
        self.conv_expand = nn.Linear(inner, channels)

    def forward(self, x: Tensor) -> Tensor:
        gates = self.conv_expand(self.act(self.conv_reduce(x.mean((2, 3))))).sigmoid()
        return x * gates[:, :, None, None]


class Block(nn.Module):
    """Widen, filter each channel alone, gate, then narrow with no activation."""

    def __init__(self, settings: EfficientNetSettings, stage: Stage, inputs: int, number: int, drop_path: float | None):
        """With no `drop_path`, it has no residual sum."""
        inner, eps, self.stride = inputs * stage.expansion, settings.norm_eps, stage.stride
        self.padding: Padding = "symmetric" if number in settings.symmetric_blocks else settings.padding
        self.act = base.ACTIVATIONS[settings.activation]()
        self.conv_pw = he_conv(inputs, inner, 1) if stage.expansion > 1 else None
        self.bn1 = nn.BatchNorm2d(inner, eps) if stage.expansion > 1 else None
        self.conv_dw, self.bn2 = he_conv(inner, inner, stage.kernel, stage.stride, inner), nn.BatchNorm2d(inner, eps)
        self.se = SqueezeExcite(inner, max(1, int(inputs * settings.squeeze_ratio)), self.act)
        self.conv_pwl, self.bn3 = he_conv(inner, stage.channels, 1), nn.BatchNorm2d(stage.channels, eps)
        self.drop_path = None if drop_path is None else nn.StochasticDepth(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv_pw(x))) if self.conv_pw and self.bn1 else x
        y = self.act(self.bn2(_convolve(self.conv_dw, y, self.stride, self.padding)))
        y = self.bn3(self.conv_pwl(self.se(y)))
        return y if self.drop_path is None else x + self.drop_path(y)


class EfficientNet(base.Encoder):
    head_layers = ("conv_head", "bn2", "drop", "classifier")

    def __init__(self, settings: EfficientNetSettings, channels: int, outputs: int) -> None:
        width, stages = settings.channels(32), settings.scaled_stages()
        self.stride, self.padding = 1 if settings.stem == "small" else 2, settings.padding
        self.conv_stem, self.bn1 = he_conv(channels, width, 3, self.stride), nn.BatchNorm2d(width, settings.norm_eps)
        self.act = base.ACTIVATIONS[settings.activation]()
        self.blocks = nn.ModuleList()
        rates = enumerate(base.drop_path_rates(settings.drop_path, sum(stage.blocks for stage in stages)))
        for stage in stages:
            blocks = nn.Sequential()
            for index in range(stage.blocks):
                number, rate = next(rates)
                residual = index or (settings.first_residual and stage.stride == 1 and width == stage.channels)
                blocks.append(Block(settings, stage, width, number, rate if residual else None))
                stage, width = stage._replace(stride=1), stage.channels
            self.blocks.append(blocks)
        last = settings.channels(1280)
        self.conv_head, self.bn2 = he_conv(width, last, 1), nn.BatchNorm2d(last, settings.norm_eps)
        self.drop, self.classifier = nn.Dropout(settings.dropout), base.normal_linear(last, outputs, std=0.01)

    def feature_maps(self, x: Tensor) -> Iterator[Tensor]:  # (B, C, H, W)
        x = self.act(self.bn1(_convolve(self.conv_stem, x, self.stride, self.padding)))
        for stage in self.blocks:
            yield (x := stage(x))

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.bn2(self.conv_head(self.last_map(x))))
        return self.classifier(self.drop(x.mean((2, 3))))  # (B, outputs)


def _numbered_blocks(settings: EfficientNetSettings) -> list[tuple[str, Stage]]:
    stages = enumerate(settings.scaled_stages())
    return [(f"blocks.{number}.{index}", stage) for number, stage in stages for index in range(stage.blocks)]


def _timm_names(settings: EfficientNetSettings) -> Names:
    """A block that does not widen has one layer less, and timm numbers the rest from the start."""
    narrow = [block for block, stage in _numbered_blocks(settings) if stage.expansion == 1]
    moved = {"bn2": "bn1", "conv_pwl": "conv_pw", "bn3": "bn2"}
    return {f"{block}.{ours}": f"{block}.{theirs}" for block in narrow for ours, theirs in moved.items()}


def _transformers_names(settings: EfficientNetSettings) -> Names:
    return {
        "conv_stem": "embeddings.convolution",
        "^bn1": "embeddings.batchnorm",
        **{block: f"encoder.blocks.{number}" for number, (block, _) in enumerate(_numbered_blocks(settings))},
        "conv_pw": "expansion.expand_conv",
        "bn1": "expansion.expand_bn",
        "conv_dw": "depthwise_conv.depthwise_conv",
        "bn2": "depthwise_conv.depthwise_norm",
        "se.conv_reduce": "squeeze_excite.reduce",
        "se.conv_expand": "squeeze_excite.expand",
        "conv_pwl": "projection.project_conv",
        "bn3": "projection.project_bn",
        "conv_head": "encoder.top_conv",
        "^bn2": "encoder.top_bn",
        "classifier": "/classifier",
    }


_COLUMNS = ("expand_ratios", "kernel_sizes", "strides", "out_channels", "num_block_repeats")  # as in `Stage`


def _read(config: ConfigFile) -> Values:
    columns = [config.get(name, column) for name, column in zip(_COLUMNS, zip(*_B0, strict=True), strict=True)]
    return {"stages": list(zip(*columns, strict=False))[: len(config.get("in_channels", _B0))]}


def _write(settings: EfficientNetSettings, info: DataInfo) -> Values:
    columns = dict(zip(_COLUMNS, map(list, zip(*settings.stages, strict=True)), strict=True))
    return columns | {"in_channels": [32, *columns["out_channels"][:-1]], "hidden_dim": settings.channels(1280)}


# The width and depth multipliers of B0 to B8.
_SCALES = ((1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1), (2.2, 3.6))

EfficientNetSettings.families = (
    Timm(
        models={
            f"{origin}efficientnet_b{number}": {"width_multiplier": width, "depth_multiplier": depth} | more
            for number, (width, depth) in enumerate(_SCALES)
            for origin, more in {"": {}, "tf_": {"norm_eps": 1e-3, "padding": "same"}}.items()
        },
        arguments={"drop_rate": "dropout", "drop_path_rate": "drop_path", "bn_eps": "norm_eps"},
        names=_timm_names,
        ignored=("conv_head.*", "bn2.*", "classifier.*"),
        head=("classifier",),
    ),
    Transformers(
        model_type="efficientnet",
        stem="EfficientNet",
        processor="EfficientNet",
        keys={
            "width_multiplier": Key("width_coefficient", 2.0),
            "depth_multiplier": Key("depth_coefficient", 3.1),
            "activation": Key("hidden_act", "swish", ACTIVATIONS),
            "squeeze_ratio": Key("squeeze_expansion_ratio", 0.25),
            "dropout": Key("dropout_rate", 0.5),
            "drop_path": Key("drop_connect_rate", 0.2),
            "norm_eps": Key("batch_norm_eps", 1e-3),
            "symmetric_blocks": Key("depthwise_padding", ()),
        },
        fixed={"padding": "end", "first_residual": False},
        requires={"depth_divisor": (8,), "pooling_type": ("mean",)},
        read=_read,
        write=_write,
        prefix="efficientnet.",
        names=_transformers_names,
        pointwise=("conv_reduce.weight", "conv_expand.weight"),
        ignored=("encoder.top_*", "classifier.*"),
        head=("classifier",),
    ),
)
