"""The zoo's architectures, one a file."""

from fastnn.zoo.architectures.base import Architecture
from fastnn.zoo.architectures.bert import BertSettings
from fastnn.zoo.architectures.convnet import ConvNetSettings
from fastnn.zoo.architectures.convnext import ConvNeXtSettings
from fastnn.zoo.architectures.dinov2 import DINOv2Settings
from fastnn.zoo.architectures.efficientnet import EfficientNetSettings
from fastnn.zoo.architectures.gpt import GPTSettings
from fastnn.zoo.architectures.llama import LlamaSettings
from fastnn.zoo.architectures.lstm import LSTMSettings
from fastnn.zoo.architectures.mlp import MLPSettings
from fastnn.zoo.architectures.mobilenet_v2 import MobileNetV2Settings
from fastnn.zoo.architectures.resnet import ResNetSettings
from fastnn.zoo.architectures.text_classifier import TextClassifierSettings
from fastnn.zoo.architectures.unet import UNetSettings
from fastnn.zoo.architectures.vit import ViTSettings

ARCHITECTURES: dict[str, type[Architecture]] = {
    "bert": BertSettings,
    "convnet": ConvNetSettings,
    "convnext": ConvNeXtSettings,
    "dinov2": DINOv2Settings,
    "efficientnet": EfficientNetSettings,
    "gpt": GPTSettings,
    "llama": LlamaSettings,
    "lstm": LSTMSettings,
    "mlp": MLPSettings,
    "mobilenet-v2": MobileNetV2Settings,
    "resnet": ResNetSettings,
    "text-classifier": TextClassifierSettings,
    "unet": UNetSettings,
    "vit": ViTSettings,
}
