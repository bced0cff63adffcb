"""Adapters as PEFT stores them, in both directions."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fastnn import nn
from fastnn.config import validate
from fastnn.core.modes import using
from fastnn.data import hub
from fastnn.data.base import TARGET_FORMS, DataInfo
from fastnn.errors import UserError
from fastnn.zoo import base_model
from fastnn.zoo.architectures.base import Architecture
from fastnn.zoo.build import architecture_of, resolve_model
from fastnn.zoo.config_file import ConfigFile, Values
from fastnn.zoo.lora import LoraSettings, adapted_layers
from fastnn.zoo.published import Published, open_published
from fastnn.zoo.published.files import Weights, mapped_tensors
from fastnn.zoo.settings import ModelSettings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD = "classifier.json"  # ours: PEFT does not store what a classifier's outputs mean
_PREFIX = "base_model.model."
_PARTS = (".lora_A.weight", ".lora_B.weight")
_OFF = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "target_parameters",
)
_TASKS = {name: name for name, form in TARGET_FORMS.items() if form.per == "sample"}
_SAME_MODEL = ("context", "dropout", "drop_path")  # endings of keys that change no output in evaluation


@dataclass(frozen=True)
class Adapter:
    base: Published
    settings: ModelSettings
    info: DataInfo
    class_names: list[str] | None
    weights: Weights  # by our names


def is_adapter(source: str) -> bool:
    if not source.startswith("hf:"):
        return Path(source, CONFIG).exists() and not Path(source, "config.json").exists()
    folder = hub.resolve(source, [CONFIG, "config.json"])
    return (folder / CONFIG).exists() and not (folder / "config.json").exists()


def open_adapter(source: str, base: str | None = None) -> Adapter:
    folder = hub.resolve(source, [CONFIG, WEIGHTS, HEAD, base_model.FILE])
    config = ConfigFile.read(source, folder / CONFIG)
    config.require("peft_type", "LORA")
    config.require("task_type", "CAUSAL_LM", "SEQ_CLS")
    config.require("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # the others change the base
    for name in _OFF:
        config.require(name, False, {}, [])
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{source} has no {WEIGHTS}. Pickled weights (.bin) are never read: save it again with PEFT")
    stored = {
        name.removeprefix(_PREFIX).replace(".base_layer.", "."): each
        for name, each in mapped_tensors(folder / WEIGHTS).items()
    }

    settings = ModelSettings(pretrained=base or _base_named_in(config), lora=LoraSettings())
    if (folder / base_model.FILE).exists():
        settings = base_model.with_its_base(settings, folder)
    try:
        published = open_published(str(settings.pretrained))
    except UserError as error:
        raise UserError(
            f"{source} holds only an adapter, and its base model is missing: {error}\nName it with --base"
        ) from None
    architecture = architecture_of(settings)[1]
    info, class_names = _outputs(config, published, architecture, stored)
    weights = _by_our_names(stored, published, architecture, info, source)
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    targets = [name.removesuffix(_PARTS[0]) for name in weights if name.endswith(_PARTS[0])]
    lora = {"rank": rank, "alpha": alpha * math.sqrt(rank) if config.get("use_rslora") else alpha, "targets": targets}
    settings = settings.model_copy(update={"lora": validate(LoraSettings, lora, (CONFIG,))})
    return Adapter(published, resolve_model(settings, info), info, class_names, weights)


def _base_named_in(config: ConfigFile) -> str:
    if not (name := config.get("base_model_name_or_path")):
        raise UserError(f"{config.path} names no base model: give it with --base")
    if Path(name).exists() or Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1:
        return name
    return f"hf:{name}@{config.get('revision')}" if config.get("revision") else f"hf:{name}"


def _outputs(
    config: ConfigFile, base: Published, architecture: Architecture, stored: Weights
) -> tuple[DataInfo, list[str] | None]:
    """A classifier's adapter may bring a head of its own."""
    head = _their_name(base, architecture, f"{base.head[-1]}.weight")
    if head not in stored:
        return base.info, base.class_names
    outputs, ours = len(stored[head]), config.beside(HEAD)
    keeps = base.info.target.per != "token" and base.info.outputs == outputs
    task = ours.choose("task", _TASKS, base.info.task if keeps else "regression" if outputs == 1 else "classification")
    names = ours.get("class_names", base.class_names if keeps else [f"LABEL_{each}" for each in range(outputs)])
    pad_id = ours.get("pad_id", base.config.get("pad_token_id"))
    info = replace(base.info, task=task, outputs=outputs, pad_id=pad_id)
    return info, None if info.target.holds == "amounts" else names


def _their_name(base: Published, architecture: Architecture, name: str) -> str | None:
    """None where one of our layers stacks several of theirs."""
    names = base.family.their_names(architecture, name)
    return names[0] if len(names) == 1 else None


def _by_our_names(stored: Weights, base: Published, architecture: Architecture, info: DataInfo, source: str) -> Weights:
    with using(shapes_only=True):
        state = architecture.build(info).state_dict()
    stored, weights = dict(stored), {}
    for name in state:
        if (theirs := _their_name(base, architecture, name)) is None:
            continue
        if theirs in stored:
            weights[name] = stored.pop(theirs).T if name.endswith(base.family.transposed) else stored.pop(theirs)
        for part in _PARTS if name.endswith(".weight") else ():
            if (key := theirs.removesuffix(".weight") + part) in stored:
                weights[name.removesuffix(".weight") + part] = stored.pop(key)
    if stored:
        raise UserError(f"{source} adapts {next(iter(stored))}, which is no linear layer or weight of {base.source}")
    first: dict[object, str] = {}
    for name in (name for name in state if name in weights):
        if (twin := first.setdefault(state[name], name)) != name and not np.array_equal(weights[twin], weights[name]):
            raise UserError(f"{source} trains {twin} and {name} apart, and {base.source} ties them: merge it in PEFT")
    return weights


def to_peft(
    model: nn.Module, settings: ModelSettings, info: DataInfo, weights: Mapping[str, np.ndarray]
) -> tuple[Values, Weights]:
    """adapter_config.json, and `weights`, those that train, by PEFT's names."""
    assert settings.lora and settings.pretrained
    base, architecture = open_published(settings.pretrained), architecture_of(settings)[1]
    _require_the_bases(architecture, base, info)

    def theirs(layer: str) -> str:
        if (name := _their_name(base, architecture, f"{layer}.weight")) is None:
            raise UserError(f"{layer} is several layers in transformers, so it has no PEFT form: use --format hf")
        return name.removesuffix(".weight")

    renamed, whole = {}, []
    for name, values in weights.items():
        if part := next((part for part in _PARTS if name.endswith(part)), None):
            renamed[_PREFIX + theirs(name.removesuffix(part)) + part] = values
            continue
        layer, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias") or f"{layer}{_PARTS[0]}" in weights:
            raise UserError(f"{name} trains in full, which PEFT cannot hold beside the adapters: use --format hf")
        renamed[f"{_PREFIX}{theirs(layer)}.{kind}"] = values.T if name.endswith(base.family.transposed) else values
        whole.append("classifier" if theirs(layer).startswith("classifier.") else theirs(layer))

    adapted = [name for name, _ in adapted_layers(model)]
    others = [name for name, layer in model.named_modules() if type(layer) is nn.Linear and ".lora_" not in name]
    unadapted = [each for name in others for each in base.family.their_names(architecture, name)]
    identity = base_model.Base.at(settings.pretrained)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if info.target.per == "token" else "SEQ_CLS" if info.input_kind == "tokens" else None,
        "base_model_name_or_path": identity.source.removeprefix("hf:").partition("@")[0]
        if identity.revision
        else identity.source,
        "revision": identity.revision,
        "r": settings.lora.rank,
        "lora_alpha": _plainest(settings.lora.alpha or settings.lora.scale * settings.lora.rank),
        "lora_dropout": settings.lora.dropout,
        "target_modules": _shortest([theirs(name) for name in adapted], unadapted),
        "modules_to_save": list(dict.fromkeys(whole)) or None,
        "fan_in_fan_out": f"{adapted[0]}.weight".endswith(base.family.transposed),
        "bias": "none",
        "inference_mode": True,
    }
    return config, renamed


def head_file(info: DataInfo, class_names: Collection[str] | None) -> dict[str, bytes]:
    values = {"task": info.task, "class_names": class_names and list(class_names), "pad_id": info.pad_id}
    return {} if info.target.per == "token" else {HEAD: json.dumps(values, indent=1).encode()}


def _require_the_bases(architecture: Architecture, base: Published, info: DataInfo) -> None:
    own, theirs = architecture.filled(info), architecture_of(ModelSettings(pretrained=base.source))[1].filled(info)
    if differing := [key for key, value in own if value != getattr(theirs, key) and not key.endswith(_SAME_MODEL)]:
        raise UserError(
            f"the run changed the base model's `{differing[0]}`, which an adapter cannot say: use --format hf"
        )


def _plainest(number: float) -> float:
    """Some servers take only an integer."""
    return int(number) if number == int(number) else number


def _shortest(adapted: list[str], others: list[str]) -> list[str]:
    """Servers know layers by their last names, which will do if they match no other layer."""
    last, taken = ([name.rpartition(".")[2] for name in names] for names in (adapted, others))
    return adapted if set(last) & set(taken) else list(dict.fromkeys(last))
