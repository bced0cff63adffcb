"""ConvNeXt (Liu et al., 2022). Parameters have timm's names."""

from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures import base
from fastnn.zoo.architectures.base import Activation, Count, Depth, Positive, Probability, normal_linear
from fastnn.zoo.architectures.family import ACTIVATIONS, Key, Timm, Transformers
from fastnn.zoo.config_file import ConfigFile, Values


class ConvNeXtSettings(base.Architecture):
    depths: tuple[Depth, ...] = Field((3, 3, 9, 3), min_length=1, max_length=8)
    """Blocks in each stage. Each stage after the first halves the image."""
    widths: tuple[Count, ...] = (96, 192, 384, 768)
    """Channels of each stage."""
    patch: Count = 4
    """The side of the stem's square patches, in pixels. Use 1 or 2 for 32×32 images."""
    activation: Activation = "gelu"
    """Inside each block's MLP."""
    layer_scale: float | None = 1e-6
    """Where the learned scale on each block's channels starts. Null leaves it out."""
    drop_path: Probability = 0.0
    """Stochastic depth: how often the last block is skipped. Earlier blocks are skipped less often."""
    dropout: Probability = 0.0
    """Before the head."""
    norm_eps: Positive = 1e-6
    """LayerNorm's epsilon, in the stem and the stages."""
    head_norm_eps: Positive = 1e-6
    """LayerNorm's epsilon, in the head."""

    @model_validator(mode="after")
    def _a_width_for_each_stage(self) -> Self:
        if len(self.widths) != len(self.depths):
            raise UserError(f"give a width for each of the {len(self.depths)} stages", ("widths",))
        return self

    def build(self, info: DataInfo) -> nn.Module:
        channels, height, width = info.input_shape
        if min(height, width) < (least := self.patch << (len(self.depths) - 1)):
            raise UserError(
                f"this model needs images of {least}×{least} or more, not {height}×{width}: use a smaller patch",
                ("model", "patch"),
            )
        return ConvNeXt(self, channels, info.outputs)


class LayerNorm2d(nn.LayerNorm):
    """Over the channels. They are last in memory, so the permutations move nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _conv(inputs: int, outputs: int, kernel: int, stride: int, padding: int = 0, groups: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups)
    nn.init.normal_(layer.weight, std=0.02)
    layer.bias = base.constant_parameter(outputs, 0.0)
    return layer


class Block(nn.Module):
    def __init__(self, settings: ConvNeXtSettings, width: int, drop_path: float) -> None:
        self.gamma = None if settings.layer_scale is None else base.constant_parameter(width, settings.layer_scale)
        self.conv_dw = _conv(width, width, 7, 1, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, settings.norm_eps)
        activation = base.ACTIVATIONS[settings.activation]()
        self.mlp = nn.Sequential(
            {"fc1": normal_linear(width, 4 * width), "act": activation, "fc2": normal_linear(4 * width, width)}
        )
        self.drop_path = nn.StochasticDepth(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = self.mlp(self.norm(self.conv_dw(x).permute(0, 2, 3, 1)))  # (B, H, W, C)
        return x + self.drop_path(y if self.gamma is None else y * self.gamma).permute(0, 3, 1, 2)


class ConvNeXt(base.Encoder):
    head_layers = ("head",)

    def __init__(self, settings: ConvNeXtSettings, channels: int, outputs: int) -> None:
        width, eps = settings.widths[0], settings.norm_eps
        self.stem = nn.Sequential(_conv(channels, width, settings.patch, settings.patch), LayerNorm2d(width, eps))
        self.stages, rates = nn.ModuleList(), base.drop_path_rates(settings.drop_path, sum(settings.depths))
        for number, (depth, wider) in enumerate(zip(settings.depths, settings.widths, strict=True)):
            halve = nn.Sequential(LayerNorm2d(width, eps), _conv(width, wider, 2, 2)) if number else nn.Identity()
            blocks = nn.Sequential(*(Block(settings, wider, next(rates)) for _ in range(depth)))
            self.stages.append(nn.Sequential({"downsample": halve, "blocks": blocks}))
            width = wider
        self.head = nn.Sequential(
            {
                "global_pool": nn.AdaptiveAvgPool2d(1),
                "flatten": nn.Flatten(),
                "norm": nn.LayerNorm(width, settings.head_norm_eps),
                "drop": nn.Dropout(settings.dropout),
                "fc": normal_linear(width, outputs),
            }
        )

    def feature_maps(self, x: Tensor) -> Iterator[Tensor]:  # (B, C, H, W)
        x = self.stem(x)
        for stage in self.stages:
            yield (x := stage(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.last_map(x))  # (B, outputs)


def _read(config: ConfigFile) -> Values:
    stages, scale = config.get("num_stages", 4), config.get("layer_scale_init_value", 1e-6)
    return {
        "depths": config.get("depths", [3, 3, 9, 3])[:stages],
        "widths": config.get("hidden_sizes", [96, 192, 384, 768])[:stages],
        "layer_scale": scale if scale > 0 else None,
    }


def _write(settings: ConvNeXtSettings, info: DataInfo) -> Values:
    return {
        "num_stages": len(settings.depths),
        "depths": list(settings.depths),
        "hidden_sizes": list(settings.widths),
        "layer_scale_init_value": settings.layer_scale or 0.0,
    }


_TIMM_SIZES = {  # the first stage's channels, and the depths
    "atto": (40, [2, 2, 6, 2]),
    "femto": (48, [2, 2, 6, 2]),
    "pico": (64, [2, 2, 6, 2]),
    "nano": (80, [2, 2, 8, 2]),
    "tiny": (96, [3, 3, 9, 3]),
    "small": (96, [3, 3, 27, 3]),
    "base": (128, [3, 3, 27, 3]),
    "large": (192, [3, 3, 27, 3]),
    "xlarge": (256, [3, 3, 27, 3]),
}

ConvNeXtSettings.families = (
    Timm(
        models={
            f"convnext_{size}": {"depths": depths, "widths": [width << stage for stage in range(4)]}
            for size, (width, depths) in _TIMM_SIZES.items()
        },
        arguments={
            "depths": "depths",
            "dims": "widths",
            "patch_size": "patch",
            "ls_init_value": "layer_scale",
            "drop_rate": "dropout",
            "drop_path_rate": "drop_path",
        },
        ignored=("head.*",),
        head=("head.fc",),
    ),
    Transformers(
        model_type="convnext",
        stem="ConvNext",
        processor="ConvNext",
        keys={
            "patch": Key("patch_size", 4),
            "activation": Key("hidden_act", "gelu", ACTIVATIONS),
            "drop_path": Key("drop_path_rate", 0.0),
            "head_norm_eps": Key("layer_norm_eps", 1e-12),
        },
        read=_read,
        write=_write,
        prefix="convnext.",
        names={
            "stem.0": "embeddings.patch_embeddings",
            "stem.1": "embeddings.layernorm",
            "stages": "encoder.stages",
            "downsample": "downsampling_layer",
            "blocks": "layers",
            "gamma": "layer_scale_parameter",
            "conv_dw": "dwconv",
            "norm": "layernorm",
            "mlp.fc1": "pwconv1",
            "mlp.fc2": "pwconv2",
            "head.norm": "layernorm",
            "head.fc": "/classifier",
        },
        ignored=("layernorm.*", "classifier.*"),
        head=("head.fc",),
    ),
)
