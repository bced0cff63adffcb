"""The recipes and zoo cards that ship with fastnn: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path
from typing import Literal

Kind = Literal["configs", "models"]


def folder(kind: Kind) -> Path:
    package = Path(__file__).resolve().parent
    installed = package / "_shipped" / kind
    return installed if installed.is_dir() else package.parent / kind


def files(kind: Kind) -> dict[str, Path]:
    """Each recipe or card, by name."""
    return {path.stem: path for path in sorted(folder(kind).glob("*.yaml"))}
