"""What the PyTorch peer needs to do the same work as an assembled step. It refuses what it would not match."""

import inspect
import re
from dataclasses import asdict
from typing import NoReturn

from fastnn import nn
from fastnn.errors import UserError
from fastnn.files import JsonObject
from fastnn.trainer.assemble import TrainSetup
from fastnn.zoo import ModelSettings
from fastnn.zoo.published.files import weight_files

_ARCHITECTURES = ("convnet", "gpt", "llama", "lstm", "mobilenet-v2", "resnet", "vit")
_LLAMA_EXTRAS = (
    "dropout",
    "attention_dropout",
    "attention_bias",
    "qkv_bias",
    "qk_norm",
    "window",
    "mlp_bias",
    "rope_scaling",
)
_OPTIMIZERS = ("sgd", "adam", "adamw")
# Those that `torch.nn` has under the same name, with the same arguments.
_LAYERS = re.compile(
    r"Linear|Conv2d|BatchNorm[12]d|LayerNorm|GroupNorm|(Max|Avg|AdaptiveAvg)Pool2d|Dropout(2d)?|Flatten|Identity"
    r"|(Leaky)?ReLU|GELU|SiLU|Sigmoid|Tanh"
)


def _refuse(what: str, *key: str) -> NoReturn:
    raise UserError(f"--against torch has no equal of {what}: change that, or drop --against", key)


def _describe_layer(layer: nn.Module) -> JsonObject:
    kind = type(layer).__name__
    if type(layer) in (nn.Sequential, nn.Residual):
        return {"kind": kind, "layers": [_describe_layer(child) for child in layer.children()]}
    if not _LAYERS.fullmatch(kind) or type(layer) is not getattr(nn, kind):
        _refuse(f"the layer {kind}", "model", "layers")
    state = vars(layer)
    switches = {
        "bias": "bias",
        "affine": "weight",
        "elementwise_affine": "weight",
        "track_running_stats": "running_mean",
    }
    names = inspect.signature(type(layer)).parameters
    arguments = {name: state.get(switches[name]) is not None if name in switches else state[name] for name in names}
    return {"kind": kind, "arguments": arguments}


def describe_model(settings: ModelSettings, model: nn.Module, task: str) -> JsonObject:
    if lora := settings.lora:
        if not settings.pretrained or task != "language_model" or lora.also_train:
            _refuse("LoRA on anything but a pretrained language model, or with `also_train`", "model", "lora")
        adapters = {"r": lora.rank, "lora_alpha": lora.scale * lora.rank, "lora_dropout": lora.dropout}
        folder = weight_files(settings.pretrained)[0].parent
        return {"folder": str(folder), "lora": adapters | {"target_modules": lora.targets or "all-linear"}}
    if settings.layers:
        return {"name": "layers", **_describe_layer(model)}
    if settings.file:
        return {"name": "file", "file": str(settings.file), "options": settings.options}
    if settings.name == "llama" and (extras := [key for key in _LLAMA_EXTRAS if settings.options.get(key)]):
        _refuse(f"Llama with `{extras[0]}`", "model", extras[0])
    if settings.name not in _ARCHITECTURES:
        _refuse(f"this model (it has `layers` lists, your own file, and {', '.join(_ARCHITECTURES)})", "model")
    return {"name": settings.name, **settings.options}


def describe_for_peer(setup: TrainSetup) -> JsonObject:
    """Plain values, since they go to another process."""
    config, info = setup.config, setup.dataset.info
    # Whatever the peer is not told must be at its default, so that a key added later cannot pass unnoticed.
    told = {"optimizer": {"type", *config.optimizer.arguments()}, "loss": {"type", "label_smoothing"}}
    unmatched: dict[tuple[str, ...], object] = {
        ("model", "freeze"): config.model.freeze,
        ("model", "freeze_statistics"): config.model.freeze_statistics,
        ("task",): config.task,
        ("distill",): config.distill,
        ("data", "balance"): getattr(config.data, "balance", None) not in (None, "none"),
        ("loss", "type"): info.task not in ("classification", "language_model")
        or config.loss.type not in ("auto", "cross_entropy"),
        ("optimizer", "type"): config.optimizer.type not in _OPTIMIZERS,
        ("train", "accumulate"): config.train.accumulate > 1,
        ("train", "ema_decay"): config.train.ema_decay,
        **{
            (block, name): name not in names
            for block, names in told.items()
            for name in getattr(config, block).model_dump(exclude_defaults=True)
        },
    }
    for key, differs in unmatched.items():
        if differs:
            _refuse(f"this `{'.'.join(key)}`", *key)
    return {
        "model": describe_model(config.model, setup.model, info.task),
        "info": asdict(info),
        "optimizer": {"type": config.optimizer.type, **config.optimizer.arguments()},
        "batch_size": config.train.batch_size,
        "clip_norm": config.train.clip_norm,
        "label_smoothing": config.loss.label_smoothing,
        "device": setup.backend.device,
        "precision": "bf16" if setup.compute.precision == "fp8" else setup.compute.precision,
    }
