"""preprocessor.json: what a checkpoint knows of its data."""

import json
from pathlib import Path
from typing import TypeVar

from fastnn.data.base import Preprocessor
from fastnn.errors import UserError
from fastnn.files import JsonObject

NAME = "preprocessor.json"
FORMAT = 1

P = TypeVar("P", bound=Preprocessor)


def files(kind: str, **values: object) -> dict[str, bytes]:
    return {NAME: json.dumps({"format": FORMAT, "kind": kind, **values}, indent=1, allow_nan=False).encode()}


def read(folder: Path) -> tuple[str, JsonObject]:
    """The kind of preprocessor, and its values."""
    path = folder / NAME
    try:
        values = dict(json.loads(path.read_bytes()))
        if (version := values.pop("format")) <= FORMAT:
            return values.pop("kind"), values
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Copy the whole checkpoint folder") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error!r}") from error
    raise UserError(f"{path} has format {version}, and this fastnn reads up to {FORMAT}: upgrade fastnn")


def expected(fitted: Preprocessor | None, kind: type[P]) -> P | None:
    if fitted is None or isinstance(fitted, kind):
        return fitted
    raise UserError("the model was trained on another kind of data than this", ("data", "type"))
