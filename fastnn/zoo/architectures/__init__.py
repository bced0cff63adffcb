"""The zoo's architectures, one a file. Each is named as its file is."""

from fastnn.zoo.architectures.base import Architecture
from fastnn.zoo.architectures.convnet import ConvNetSettings
from fastnn.zoo.architectures.gpt import GPTSettings
from fastnn.zoo.architectures.mlp import MLPSettings
from fastnn.zoo.architectures.resnet import ResNetSettings
from fastnn.zoo.architectures.vit import ViTSettings

ARCHITECTURES: dict[str, type[Architecture]] = {
    "convnet": ConvNetSettings,
    "gpt": GPTSettings,
    "mlp": MLPSettings,
    "resnet": ResNetSettings,
    "vit": ViTSettings,
}
