"""U-Net (Ronneberger et al., 2015), with any of the zoo's convolutional classifiers as its encoder."""

from dataclasses import replace
from typing import Annotated, cast

from pydantic import BeforeValidator, Field

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.config import validate
from fastnn.core.modes import using
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.ops.shape import cat
from fastnn.zoo.architectures.base import Architecture, Count, Encoder, Probability, he_conv
from fastnn.zoo.config_file import Values
from fastnn.zoo.shapes import dry_run, symbolic_input


def _as_block(given: object) -> Values:
    """`resnet18` stands for `{name: resnet18}`."""
    block = {"name": given} if isinstance(given, str) else given
    if not isinstance(block, dict) or not isinstance(block.get("name"), str):
        raise UserError("name a card, such as resnet18, or write a block with its `name` and keys")
    return block


def _encoder_settings(block: Values) -> tuple[str, Architecture]:
    from fastnn.zoo.architectures import ARCHITECTURES  # which lists this file too
    from fastnn.zoo.cards import read_card

    keys = {key: value for key, value in block.items() if key != "name"}
    card = read_card(block["name"])
    return card.architecture, validate(ARCHITECTURES[card.architecture], card.settings | keys)


def _resolved(given: object) -> Values:
    """With all its keys, so that a checkpoint needs no card."""
    name, settings = _encoder_settings(_as_block(given))
    return {"name": name, **settings.model_dump(mode="json")}


class UNetSettings(Architecture):
    tasks = ("segmentation",)

    encoder: Annotated[Values, BeforeValidator(_resolved, json_schema_input_type=str | Values)] = Field(
        "resnet18", validate_default=True
    )
    """A convolutional card, such as `resnet18`, or a block with its `name` and any of its keys."""
    width: Count = 16
    """The decoder's channels at the image's own size. They double with each halving of it."""
    dropout: Probability = 0.0
    """Of whole channels, before the head."""

    @staticmethod
    def over(architecture: str, values: Values, options: Values) -> Values:
        """`options`, with a published model as the encoder. A card named there yields to it, but keys do not."""
        block = _as_block(options.get("encoder", architecture))
        if _encoder_settings({"name": block["name"]})[0] != architecture:
            raise UserError(
                f"the published model is a {architecture}, and {block['name']} is not: leave `encoder` out",
                ("model", "encoder"),
            )
        return options | {"encoder": values | block | {"name": architecture}}

    def build(self, info: DataInfo) -> nn.Module:
        name, settings = _encoder_settings(self.encoder)
        classes = replace(info, task="classification")
        with using(shapes_only=True):
            probe = settings.build(classes) if name != "unet" and "image" in settings.input_kinds else None
        if not isinstance(probe, Encoder):
            raise UserError(f"a U-Net needs a convolutional encoder, and {name} is not one", ("model", "encoder"))
        probe.forward = lambda x: _one_of_each_size(probe, x)
        maps = dry_run(probe, symbolic_input(info))
        encoder = cast(Encoder, settings.build(classes))
        for layer in probe.head_layers:
            delattr(encoder, layer)
        return UNet(self, encoder, [each.shape[1:] for each in maps], info)


def _one_of_each_size(encoder: Encoder, x: Tensor) -> list[Tensor]:
    """The last feature map of each size, from the largest to the smallest."""
    return list({each.shape[2:]: each for each in encoder.feature_maps(x)}.values())


def _unit(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(he_conv(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, settings: UNetSettings, encoder: Encoder, maps: list[tuple[int, ...]], info: DataInfo) -> None:
        self.encoder = encoder
        channels = [each[0] for each in maps]
        # Most encoders shrink the image at once. Sharp edges need a look at its own pixels.
        self.detail = None if maps[0][1:] == info.input_shape[1:] else _unit(info.input_shape[0], settings.width)
        *skips, inputs = channels if self.detail is None else [settings.width, *channels]
        self.decoder = nn.ModuleList()
        for level, skip in reversed(list(enumerate(skips))):
            width = settings.width << level
            self.decoder.append(nn.Sequential(_unit(inputs + skip, width), _unit(width, width)))
            inputs = width
        self.drop, self.head = nn.Dropout2d(settings.dropout), nn.Conv2d(inputs, info.outputs, 1)

    def forward(self, image: Tensor) -> Tensor:  # (B, C, H, W)
        *skips, x = ([] if self.detail is None else [self.detail(image)]) + _one_of_each_size(self.encoder, image)
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            x = block(cat([F.interpolate(x, skip.shape[2:]), skip], dim=1))
        return self.head(self.drop(x))  # (B, classes, H, W)
