"""The ways in. Each type of data is imported only when it is used, to keep the start quick."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastnn.data import stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor
from fastnn.errors import UserError

if TYPE_CHECKING:
    from fastnn.data.settings import DataSettings

_OPENERS = {
    "digits": "images.published.open_digits",
    "mnist": "images.published.open_published",
    "fashion_mnist": "images.published.open_published",
    "cifar10": "images.published.open_published",
    "cifar100": "images.published.open_published",
    "image_folder": "images.folder.open_image_folder",
    "csv": "tables.dataset.open_csv",
    "npz": "npz.open_npz",
    "text": "text.corpus.open_text",
    "tokens": "text.shards.open_tokens",
}
_PREPROCESSORS = {
    "image": "images.preprocessor.ImagePreprocessor",
    "text": "text.preprocessor.TextPreprocessor",
    "table": "tables.preprocessor.TablePreprocessor",
    "array": "npz.ArrayPreprocessor",
}


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"fastnn.data.{module}"), name)


def open_dataset(settings: DataSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None = None) -> Dataset:
    """Read and check the data. With `fitted`, a checkpoint's preprocessor, nothing is learned from the data again:
    classes, vocabulary and scaling stay those that the model was trained with."""
    if fitted is None and getattr(settings, "val_fraction", None) == 1:
        raise UserError("holding out everything leaves nothing to train on: 1 is for `eval`", ("data", "val_fraction"))
    try:
        return _imported(_OPENERS[settings.type])(settings, needs, seed, fitted)
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileNotFoundError) as error:
        raise UserError(f"cannot open {error.filename}: {error.strerror}", ("data", "path")) from error


def load_preprocessor(checkpoint_folder: Path | str) -> Preprocessor:
    folder = Path(checkpoint_folder)
    kind, values = stored.read(folder)
    try:
        return _imported(_PREPROCESSORS[kind]).load(folder, values)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / stored.NAME} is damaged: {error!r}") from error


def published_preprocessor(
    folder: Path | str, needs: ModelNeeds, class_names: Sequence[str] | None = None
) -> Preprocessor:
    """For a Hugging Face model that was not trained here."""
    if needs.image:
        return _imported(_PREPROCESSORS["image"]).published(needs.image, class_names)
    return _imported(_PREPROCESSORS["text"]).published(Path(folder), needs.context, class_names)
