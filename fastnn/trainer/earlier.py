"""`model.pretrained`, where it names a run or a checkpoint of fastnn's."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from fastnn import nn
from fastnn.config import own_code, to_mapping, validate
from fastnn.core.backend import get_backend
from fastnn.data import load_preprocessor
from fastnn.data.base import DataInfo, Preprocessor
from fastnn.errors import UserError
from fastnn.step.options import Compute
from fastnn.trainer.checkpoint import find_checkpoint, read_checkpoint
from fastnn.trainer.source import open_source
from fastnn.zoo import ModelSettings
from fastnn.zoo.architectures.vit import ViT
from fastnn.zoo.head import head_parameters

logger = logging.getLogger("fastnn")

_KEY = ("model", "pretrained")
_OF_THAT_RUN = ("pretrained", "pretrained_run", "freeze", "freeze_statistics", "lora")  # not of its model


class EarlierRun:
    """Its best checkpoint gives the weights, the way that inputs are prepared and, by default, the model itself."""

    def __init__(self, place: Path, trust_code: bool) -> None:
        try:
            self.checkpoint = read_checkpoint(find_checkpoint(place))
        except UserError as error:
            raise UserError(str(error), _KEY) from None
        self.folder, self.trust_code = self.checkpoint.folder, trust_code

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return load_preprocessor(self.folder)

    def completed(self, settings: ModelSettings) -> ModelSettings:
        """With that run's architecture under the keys of `settings`, unless they name another."""
        block = {key: value for key, value in self.checkpoint.config["model"].items() if key not in _OF_THAT_RUN}
        own = to_mapping(settings, defaults=False) | {"pretrained_run": str(self.folder)}
        own = {key: value for key, value in own.items() if value is not None}
        if settings.given(settings.alternatives[0]) and (settings.name is None or settings.name != block.get("name")):
            return validate(ModelSettings, own, ("model",))
        if block.get("object"):
            raise UserError(
                f"{self.folder} holds only the weights of a {block['object']}: name its file and class", _KEY
            )
        if block.get("file") and settings.file is None:
            block["file"] = str(own_code.copy_in(self.folder, "model", Path(block["file"])))
            if not self.trust_code and settings.name is None:
                raise UserError(
                    f"that model is Python code, in {block['file']}. Read it, then pass --trust-code; or name your own "
                    "file and class",
                    _KEY,
                )
            block["file"] = block["file"] if settings.name is None else None
        return validate(ModelSettings, block | own, ("model",))

    def for_outputs(self, settings: ModelSettings, info: DataInfo) -> ModelSettings:
        """A `layers` list spells out the size of its head, which becomes the new data's."""
        before, layers = self.checkpoint.info.outputs, settings.layers
        if not layers or before == info.outputs or layers != self.checkpoint.config["model"].get("layers"):
            return settings
        for index in reversed(range(len(layers))):
            if (resized := _resized(layers[index], before, info.outputs)) != layers[index]:
                return settings.model_copy(update={"layers": [*layers[:index], resized, *layers[index + 1 :]]})
        return settings

    def _stored(self) -> dict[str, np.ndarray]:
        if not self.checkpoint.config["model"].get("lora"):
            return self.checkpoint.weights()
        merged = open_source(self.folder, self.trust_code).load(get_backend("cpu"), Compute(), merged=True)
        return {name: tensor.numpy() for name, tensor in merged.model.state_dict().items()}

    def weights(self, model: nn.Module, info: DataInfo, preprocessor: Preprocessor) -> dict[str, np.ndarray]:
        """Those that `model` has, by name. The head is kept only where it answers the same question."""
        stored, own = self._stored(), model.state_dict()
        if not stored.keys() & own.keys():  # a classifier, as the encoder of a U-Net
            stored = {f"encoder.{name}": values for name, values in stored.items()}
        weights = {name: values for name, values in stored.items() if name in own}
        if not weights:
            raise UserError(f"{self.folder} has no weight that this model has, by name: it is of another model", _KEY)
        if isinstance(model, ViT) and "pos_embed" in weights:
            weights["pos_embed"] = model.fitted_positions(weights["pos_embed"], self.checkpoint.info.input_shape[1:])
        head = set(head_parameters(model, info))
        rows = self._head_rows(info, preprocessor)
        for name in [name for name in weights if own[name] in head]:
            if rows is None:
                del weights[name]
            elif rows != list(range(len(weights[name]))) and preprocessor.class_names:
                weights[name] = weights[name][rows]
        for name, values in weights.items():
            shape = own[name].shape
            is_vocabulary = (values.shape[:1], shape[:1]) == ((self.checkpoint.info.vocabulary,), (info.vocabulary,))
            if is_vocabulary and len(values) < shape[0] and values.shape[1:] == shape[1:]:
                weights[name] = np.concatenate([values, own[name].numpy()[len(values) :]])  # such as an id for padding
            elif values.shape != shape:
                raise UserError(
                    f"{name} has shape {values.shape} in {self.folder} and {shape} in this model: keep that "
                    "run's sizes, and give inputs like its own",
                    _KEY,
                )
        loaded = {own[name] for name in weights}
        fresh = [name for name, parameter in model.named_parameters() if parameter not in loaded]
        logger.info(
            "Starting from %s.%s", self.folder, f" New, for this data or model: {_listed(fresh)}." if fresh else ""
        )
        return weights

    def _head_rows(self, info: DataInfo, preprocessor: Preprocessor) -> list[int] | None:
        """For each output, its row in that run's head."""
        before, theirs, ours = self.checkpoint.info, self.preprocessor, preprocessor
        if before.task != info.task:
            return None
        if ours.class_names:
            row_of = {name: row for row, name in enumerate(theirs.class_names or ())}
            return [row_of[name] for name in ours.class_names] if row_of.keys() >= set(ours.class_names) else None
        is_same = before.outputs == info.outputs and list(theirs.target_names) == list(ours.target_names)
        return list(range(info.outputs)) if is_same else None


def _resized(entry: object, before: int, after: int) -> object:
    """An entry of a `layers` list, with `after` outputs if it had `before`."""
    if not isinstance(entry, dict):
        return entry
    return {
        key: after if key in ("out_features", "out_channels") and value == before else _resized(value, before, after)
        for key, value in entry.items()
    }


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
