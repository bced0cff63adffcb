"""The named workloads: ordinary configs, each with the shape of the random data that it trains on."""

from dataclasses import replace
from typing import Any, NamedTuple

from fastnn.data.base import DataInfo, ModelNeeds


class Workload(NamedTuple):
    config: dict[str, Any]
    info: DataInfo

    def info_for(self, needs: ModelNeeds) -> DataInfo:
        """An override of the model's context changes the samples' length."""
        return replace(self.info, input_shape=(needs.context,)) if needs.context else self.info


def _workload(
    model: dict[str, Any], info: DataInfo, batch_size: int, optimizer: dict[str, Any], clip_norm: float | None = None
) -> Workload:
    train = {"batch_size": batch_size, "clip_norm": clip_norm}
    # A config must name some data. It is never opened: random samples of `info`'s shape take its place.
    return Workload({"model": model, "data": {"type": "digits"}, "optimizer": optimizer, "train": train}, info)


def _images(channels: int, side: int, classes: int) -> DataInfo:
    return DataInfo("classification", "image", (channels, side, side), classes)


def _gpt(vocabulary: int, batch_size: int, context: int, **options: Any) -> Workload:
    info = DataInfo("language_model", "tokens", (context,), vocabulary, vocabulary)
    return _workload({"name": "gpt", "context": context, **options}, info, batch_size, _ADAMW, clip_norm=1.0)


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
}

DEFAULTS = {
    "cpu": ["cnn-small", "gpt-mini"],
    "cuda": ["cnn-small", "resnet18-32", "resnet50-224", "vit-tiny-32", "gpt-char", "gpt2-124m"],
}
