"""A model as a folder that transformers loads, or its adapters as one that PEFT loads."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fastnn import nn
from fastnn.core.modes import using
from fastnn.core.tensor import Tensor
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.text.companions import TOKEN_IDS
from fastnn.errors import RunError, UserError
from fastnn.files import atomic
from fastnn.infer.tokenizer_export import json_file, tokenizer_files
from fastnn.trainer.source import Trained
from fastnn.zoo import base_model, peft
from fastnn.zoo.build import architecture_of
from fastnn.zoo.lora import LoraLinear, adapted_layers, head_layers
from fastnn.zoo.published import preprocessing
from fastnn.zoo.published.export import image_processor, to_transformers

logger = logging.getLogger("fastnn")

_POSITIONS = "max_position_embeddings"
_NO_SETTINGS = ("training", "scale", "frozen_statistics")  # attributes that may differ from a fresh model's


def export_hf(trained: Trained, out: Path | str) -> None:
    """Adapters are merged into the weights."""
    out, model, info = _free_folder(out), trained.model, trained.info
    _require_as_built(trained)
    state = {name: tensor for name, tensor in model.state_dict().items() if ".lora_" not in name}
    state |= {f"{name}.weight": layer.merged_weight() for name, layer in adapted_layers(model)}
    architecture = architecture_of(trained.settings)[1]
    if getattr(architecture, "tied", False) and len(set(state.values())) == len(state):  # its head had an adapter
        architecture = architecture.model_copy(update={"tied": False})
    beside = getattr(trained.preprocessor.tokenizer, "companions", None)
    original = beside.model if beside and trained.settings.pretrained else {}
    weights = _in_the_targets_units(trained, _on_host(state))
    config, weights = to_transformers(
        architecture, weights, info, trained.preprocessor.class_names, original.get("model_type")
    )

    if info.target.per == "token":
        ends = list(trained.end_of_text)
        config |= {"bos_token_id": None, "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None)}
    config |= {key: original[key] for key in TOKEN_IDS if original.get(key) is not None}
    config |= {} if info.pad_id is None else {"pad_token_id": info.pad_id}
    if _POSITIONS in config:
        config[_POSITIONS] = max(config[_POSITIONS], original.get(_POSITIONS, 0))
    files = {"config.json": json_file(config | {"dtype": "float32"})}
    if isinstance(trained.preprocessor, ImagePreprocessor):
        files[preprocessing.FILE] = json_file(image_processor(trained.preprocessor))
    _write(
        out, files | tokenizer_files(trained, config.get(_POSITIONS, info.input_shape[0])), "model.safetensors", weights
    )


def export_peft(trained: Trained, out: Path | str) -> None:
    out, model, settings = _free_folder(out), trained.model, trained.settings
    if not settings.has_base or not any(adapted_layers(model)):
        raise UserError(
            "an adapter needs a run with model.lora on a published model, or on an exported folder: use --format hf"
        )
    _require_as_built(trained)
    weights = _in_the_targets_units(trained, _on_host(base_model.own_state(model)))
    config, weights = peft.to_peft(model, settings, trained.info, weights)
    files = {peft.CONFIG: json_file(config)} | base_model.files(settings)
    files |= peft.head_file(trained.info, trained.preprocessor.class_names)
    _write(out, files | tokenizer_files(trained, trained.info.input_shape[0]), peft.WEIGHTS, weights)


def _free_folder(out: Path | str) -> Path:
    out = Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists, and is not an empty folder: choose another --out")
    return out


def _on_host(state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: np.asarray(each.numpy() if each.is_cuda else each.array, np.float32) for name, each in state.items()}


def _require_as_built(trained: Trained) -> None:
    """The folder names an architecture, so it computes what a fresh model of that one would."""
    if not trained.settings.from_zoo:
        raise UserError(
            "only the zoo's models have a Hugging Face form, and this one is not from the zoo: use --format onnx"
        )
    with using(shapes_only=True):
        fresh = _outline(architecture_of(trained.settings)[1].build(trained.info))
    own = _outline(trained.model)
    patched = [name for name, layer in trained.model.named_modules() if not _runs_our_code(layer)]
    if changed := patched + [name for name in own | fresh if own.get(name) != fresh.get(name)]:
        raise UserError(
            f"{f'the layer {changed[0]}' if changed[0] else 'the model'} was wrapped, replaced or changed, so "
            "transformers would compute something else: use --format onnx"
        )


def _runs_our_code(layer: nn.Module) -> bool:
    forward = getattr(layer, "forward", None)
    return forward is None or (forward.__module__.startswith("fastnn.") and not hasattr(forward, "__wrapped__"))


def _outline(model: nn.Module) -> dict[str, tuple[type, dict[str, object]]]:
    """Each layer's class, settings and shapes, as they are without adapters."""

    def settings(layer: nn.Module) -> dict[str, object]:
        held = {name: value.shape if isinstance(value, Tensor) else value for name, value in vars(layer).items()}
        return {
            name: each
            for name, each in held.items()
            if each and not isinstance(each, nn.Module) and name not in _NO_SETTINGS
        }

    layers = ((name, layer) for name, layer in model.named_modules(remove_duplicate=False) if ".lora_" not in name)
    return {name: (nn.Linear if type(layer) is LoraLinear else type(layer), settings(layer)) for name, layer in layers}


def _in_the_targets_units(trained: Trained, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A regression trains on standardized targets. Its head takes in the scaling, to give what `predict` does."""
    shift, one = trained.preprocessor.target_values(np.repeat([[0.0], [1.0]], trained.info.outputs, axis=1))
    if not shift.any() and (one == 1).all():
        return weights
    weight, bias = (f"{head_layers(trained.model, from_zoo=True)[-1]}.{kind}" for kind in ("weight", "bias"))
    if bias not in weights:
        logger.warning(
            "The head has no bias, so its outputs stay standardized: multiply by %s, then add %s.", one - shift, shift
        )
        return weights
    scaled = {weight: weights[weight] * (one - shift)[:, None], bias: weights[bias] * (one - shift) + shift}
    return weights | {name: values.astype(np.float32) for name, values in scaled.items()}


def _write(out: Path, files: Mapping[str, bytes], weights_name: str, weights: Mapping[str, np.ndarray]) -> None:
    with atomic(out) as folder:
        folder.mkdir()
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
        try:  # safetensors writes memory as it lies, whatever the strides say
            row_major = {name: np.asarray(array, order="C") for name, array in weights.items()}
            save_file(row_major, folder / weights_name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"cannot write {out}: {error}") from error
