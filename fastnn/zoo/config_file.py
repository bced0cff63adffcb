"""A published model's JSON files of settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from fastnn.errors import UserError

KEY = ("model", "pretrained")

Values = dict[str, Any]  # of JSON
T = TypeVar("T")


@dataclass(frozen=True)
class ConfigFile:
    """Its errors name the model, the file and the setting."""

    source: str
    path: Path
    values: Values

    @classmethod
    def read(cls, source: str, path: Path) -> "ConfigFile":
        try:
            values = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise UserError(f"{source} has no {path.name}, so it is not a whole Hugging Face model", KEY) from None
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {path}: {error}", KEY) from None
        if not isinstance(values, dict):
            raise UserError(f"{path} does not hold a JSON object", KEY)
        return cls(source, path, values)

    def beside(self, name: str) -> "ConfigFile":
        """Another file of the same model. One that is not there has no settings."""
        path = self.path.with_name(name)
        return self.read(self.source, path) if path.exists() else ConfigFile(self.source, path, {})

    def get(self, name: str, default: object = None) -> Any:
        """A dotted name reaches into blocks. Null counts as absent."""
        value: object = self.values
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def refuse(self, name: str, supported: object) -> NoReturn:
        raise UserError(
            f"{self.source}: `{name}: {self.get(name)}` in its {self.path.name} is not supported (only: {supported})",
            KEY,
        )

    def require(self, name: str, *supported: object) -> None:
        """The setting must be absent, or one of these."""
        if self.get(name, supported[0]) not in supported:
            self.refuse(name, ", ".join(map(str, supported)))

    def choose(self, name: str, choices: Mapping[Any, T], default: object = None) -> T:
        value = self.get(name, default)
        if not isinstance(value, str | int) or value not in choices:
            self.refuse(name, ", ".join(map(str, choices)))
        return choices[value]

    def pair(self, name: str, default: int) -> tuple[int, int]:
        """A height and a width, which one number may give."""
        size = self.get(name, default)
        if not isinstance(size, int | list):
            self.refuse(name, "a whole number, or a list of them")
        return (size, size) if isinstance(size, int) else (size[-2], size[-1])
