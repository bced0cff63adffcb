"""The zoo's cards: YAML files in models/, each a set of values for one architecture."""

import functools
from typing import Any, NamedTuple

import yaml

from fastnn import shipped
from fastnn.config.arguments import did_you_mean
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.files import JsonObject
from fastnn.zoo.architectures import ARCHITECTURES


class Card(NamedTuple):
    description: str
    architecture: str
    settings: JsonObject
    counted_for: JsonObject  # the input_shape and outputs that its parameter count is quoted for

    def typical_data(self) -> DataInfo:
        kind: Any = ARCHITECTURES[self.architecture].input_kinds[0]
        task = ARCHITECTURES[self.architecture].tasks[0]
        shape, outputs = tuple(self.counted_for["input_shape"]), self.counted_for["outputs"]
        vocabulary = self.counted_for.get("vocabulary", outputs) if kind == "tokens" else None
        return DataInfo(task, kind, shape, outputs, vocabulary)


@functools.cache
def read_card(name: str) -> Card:
    """An architecture's own name stands for its defaults."""
    files = shipped.files("models")
    if name in files:
        return Card(**yaml.safe_load(files[name].read_text("utf-8")))
    if name in ARCHITECTURES:
        return Card("", name, {}, {})
    hint = did_you_mean(name, files)
    raise UserError(f"the zoo has no model `{name}`.{hint} `fastnn models` lists them all", ("name",))
