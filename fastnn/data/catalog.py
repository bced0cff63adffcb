"""The types of data, which are found in the `settings.py` of each package here, and the ways in to them."""

import functools
import importlib
import operator
import pkgutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from fastnn.data import stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor
from fastnn.data.settings import DataType
from fastnn.errors import UserError


def _declared_types() -> Iterator[type[DataType]]:
    for path in sorted(Path(__file__).parent.glob("*/settings.py")):
        module = importlib.import_module(f"{__package__}.{path.parent.name}.settings")
        for each in vars(module).values():
            is_own = isinstance(each, type) and issubclass(each, DataType) and each.__module__ == module.__name__
            if is_own and hasattr(each, "opener"):
                yield each


TYPES = list(_declared_types())
_PREPROCESSORS = {kind: name for each in TYPES for kind, name in each.preprocessors.items()}

if TYPE_CHECKING:
    DataSettings = DataType
else:
    DataSettings = Annotated[functools.reduce(operator.or_, TYPES), Field(discriminator="type")]


def open_dataset(settings: DataSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None = None) -> Dataset:
    """Read and check the data. With `fitted`, a checkpoint's preprocessor, nothing is learned from the data again:
    classes, vocabulary and scaling stay those that the model was trained with."""
    if fitted is None and getattr(settings, "val_fraction", None) == 1:
        raise UserError("holding out everything leaves nothing to train on: 1 is for `eval`", ("data", "val_fraction"))
    try:
        return pkgutil.resolve_name(settings.opener)(settings, needs, seed, fitted)
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileNotFoundError) as error:
        raise UserError(f"cannot open {error.filename}: {error.strerror}", ("data", "path")) from error


def load_preprocessor(checkpoint_folder: Path | str) -> Preprocessor:
    folder = Path(checkpoint_folder)
    kind, values = stored.read(folder)
    try:
        return pkgutil.resolve_name(_PREPROCESSORS[kind]).load(folder, values)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / stored.NAME} is damaged: {error!r}") from error


def published_preprocessor(
    folder: Path | str, needs: ModelNeeds, class_names: Sequence[str] | None = None
) -> Preprocessor:
    """For a Hugging Face model that was not trained here."""
    if needs.image:
        return pkgutil.resolve_name(_PREPROCESSORS["image"]).published(needs.image, class_names)
    return pkgutil.resolve_name(_PREPROCESSORS["text"]).published(Path(folder), needs.context, class_names)
