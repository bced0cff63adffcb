"""What is known of a published model, and how its config.json is read."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from fastnn.data.base import DataInfo
from fastnn.errors import UserError

KEY = ("model", "pretrained")
Weights = dict[str, np.ndarray]

# transformers' names for activations, and ours. The three tanh forms are one formula.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


@dataclass(frozen=True)
class Published:
    source: str
    architecture: str
    values: dict[str, Any]  # for the architecture's keys
    info: DataInfo  # of the data that it was trained on
    convert: Callable[[Weights], Weights]  # from its names and layouts to ours
    head: str | None = None  # the layer that depends on the classes
    class_names: list[str] | None = None
    image: dict[str, Any] = field(default_factory=dict)  # as `ModelNeeds.image`
    end_of_text: tuple[int, ...] = ()


class ConfigFile:
    """A JSON file of settings, whose errors name the model and the setting."""

    def __init__(self, source: str, path: Path) -> None:
        self.source, self.path = source, path
        try:
            self.values = json.loads(path.read_text("utf-8"))
        except FileNotFoundError:
            raise UserError(f"{source} has no {path.name}, so it is not a whole Hugging Face model", KEY) from None
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {path}: {error}", KEY) from None
        if not isinstance(self.values, dict):
            raise UserError(f"{path} does not hold a JSON object", KEY)

    def beside(self, name: str) -> "ConfigFile":
        return ConfigFile(self.source, self.path.with_name(name))

    def get(self, name: str, default: Any = None) -> Any:
        """A dotted name reaches into blocks. Null counts as absent."""
        value = self.values
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def refuse(self, name: str, supported: object) -> NoReturn:
        raise UserError(
            f"{self.source}: `{name}: {self.get(name)}` in its {self.path.name} is not supported (only: {supported})",
            KEY,
        )

    def require(self, name: str, *supported: Any) -> None:
        """The setting must be absent, or one of these."""
        if self.get(name, supported[0]) not in supported:
            self.refuse(name, ", ".join(map(str, supported)))

    def choose(self, name: str, choices: Mapping[Any, Any], default: Any = None) -> Any:
        value = self.get(name, default)
        if not isinstance(value, str | int) or value not in choices:
            self.refuse(name, ", ".join(map(str, choices)))
        return choices[value]

    def end_of_text(self) -> tuple[int, ...]:
        ids = self.get("eos_token_id", [])
        if self.path.with_name("generation_config.json").exists():
            ids = self.beside("generation_config.json").get("eos_token_id", ids)
        return tuple(ids) if isinstance(ids, list) else (ids,)


def pack(weights: Weights, parts: list[str], whole: str) -> None:
    """Join layers that read the same input, such as `a.q`, `a.k` and `a.v`, into one, wherever all are there."""
    for name in [name for name in weights if f".{parts[0]}." in name]:
        names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
        if all(each in weights for each in names):
            weights[name.replace(f".{parts[0]}.", f".{whole}.")] = np.concatenate([weights.pop(each) for each in names])
