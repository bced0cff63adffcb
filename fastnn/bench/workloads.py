"""The named workloads: ordinary configs, each with the shape of the random data that it trains on."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastnn.data.base import DataInfo, ModelNeeds
from fastnn.files import JsonObject


class Workload(NamedTuple):
    config: JsonObject
    info: DataInfo

    def info_for(self, needs: ModelNeeds) -> DataInfo:
        """An override of the model's context changes the samples' length."""
        return replace(self.info, input_shape=(needs.context,)) if needs.context else self.info


def _workload(
    model: JsonObject, info: DataInfo, batch_size: int, optimizer: JsonObject, clip_norm: float | None = None
) -> Workload:
    train = {"batch_size": batch_size, "clip_norm": clip_norm}
    # A config must name some data. It is never opened: random samples of `info`'s shape take its place.
    return Workload({"model": model, "data": {"type": "digits"}, "optimizer": optimizer, "train": train}, info)


def _images(channels: int, side: int, classes: int) -> DataInfo:
    return DataInfo("classification", "image", (channels, side, side), classes)


def _text(model: JsonObject, vocabulary: int, batch_size: int, context: int) -> Workload:
    info = DataInfo("language_model", "tokens", (context,), vocabulary, vocabulary)
    return _workload({**model, "context": context}, info, batch_size, _ADAMW, clip_norm=1.0)


def _gpt(vocabulary: int, batch_size: int, context: int, **options: object) -> Workload:
    return _text({"name": "gpt", **options}, vocabulary, batch_size, context)


def _llama(batch_size: int, context: int, **options: object) -> Workload:
    return _text({"name": "llama", **options}, 50257, batch_size, context)


def _user_model(file: str, name: str) -> JsonObject:
    return {"file": str(Path(__file__).parent / "user_models" / f"{file}.py"), "class": name}


_ADAMW = {"type": "adamw", "lr": 3e-4, "weight_decay": 0.1}
_SGD = {"type": "sgd", "lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
_CONVNET = {"name": "convnet", "channels": [32, 64], "hidden": 128, "dropout": 0.25}

WORKLOADS = {
    "cnn-small": _workload(_CONVNET, _images(1, 28, 10), 128, _ADAMW),
    "resnet18-32": _workload({"name": "resnet18", "stem": "small"}, _images(3, 32, 10), 512, _SGD),
    "resnet50-224": _workload({"name": "resnet50"}, _images(3, 224, 1000), 256, _SGD),
    "vit-tiny-32": _workload({"name": "vit-tiny", "patch": 4}, _images(3, 32, 10), 512, _ADAMW, clip_norm=1.0),
    "gpt-char": _gpt(65, 64, 256, depth=6, heads=6, width=384, bias=False, dropout=0.2),
    "gpt2-124m": _gpt(50257, 16, 1024, depth=12, heads=12, width=768),
    "gpt-mini": _gpt(65, 12, 64, depth=4, heads=4, width=128),
    "llama-135m": _llama(16, 1024, depth=30, width=576, heads=9, kv_heads=3, mlp_width=1536),
    "llama-1b": _llama(4, 2048, depth=16, width=2048, heads=32, kv_heads=8, mlp_width=8192),
    "vit-base-224": _workload({"name": "vit-base"}, _images(3, 224, 1000), 128, _ADAMW, clip_norm=1.0),
    "mobilenet-224": _workload({"name": "mobilenet-v2"}, _images(3, 224, 1000), 256, _SGD),
    "lstm-512": _text({"name": "lstm", "depth": 2, "width": 512}, 65, 64, 256),
    "own-speedrun": _text(_user_model("text", "Speedrun"), 50304, 16, 1024),
    "own-masked": _text(_user_model("text", "MaskedEncoder"), 50304, 32, 512),
    "own-convnext": _workload(_user_model("images", "ConvNeXt"), _images(3, 224, 1000), 128, _SGD),
    "own-efficientnet": _workload(_user_model("images", "EfficientNet"), _images(3, 224, 1000), 128, _SGD),
    "own-unet": _workload(_user_model("images", "UNet"), _images(3, 32, 10), 256, _SGD),
    "own-textbook": _text(_user_model("text", "Textbook"), 50304, 32, 512),
    "own-gated": _text(_user_model("text", "Gated"), 32000, 16, 1024),
    "own-swin": _workload(_user_model("images", "Swin"), _images(3, 224, 1000), 128, _ADAMW, clip_norm=1.0),
    "own-mixer": _workload(_user_model("images", "Mixer"), _images(3, 224, 1000), 256, _ADAMW, clip_norm=1.0),
    "own-densenet": _workload(_user_model("images", "DenseNet"), _images(3, 32, 10), 256, _SGD),
}

DEFAULTS = {
    "cpu": ["cnn-small", "gpt-mini"],
    "cuda": [name for name in WORKLOADS if name != "gpt-mini"],
}
