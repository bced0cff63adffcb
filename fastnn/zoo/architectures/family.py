"""How a publisher names an architecture's settings and weights. Each architecture's file ends with such tables."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from fastnn.config.base import Settings
from fastnn.data.base import DataInfo
from fastnn.zoo.config_file import ConfigFile, Values

# Parts of our parameters' names, and theirs for each. `^` stands for the name's start. Where they have several
# layers for one of ours, as for `qkv`, ours is theirs stacked.
Names = Mapping[str, str | tuple[str, ...]]

# Their names for activations, and ours. The three tanh forms are one formula.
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


class Key(NamedTuple):
    """One of their settings."""

    name: str
    default: object = None
    choices: Mapping[str, object] | None = None  # their values, and ours for each

    def read(self, config: ConfigFile) -> object:
        if self.choices:
            return config.choose(self.name, self.choices, self.default)
        return config.values.get(self.name, self.default)  # null is a value here: `sliding_window: null` is none

    def written(self, value: object) -> object:
        return next(name for name, ours in self.choices.items() if ours == value) if self.choices else value


@dataclass(frozen=True, kw_only=True)
class Family:
    head: tuple[str, ...]  # our layers that only a classifier has; the last has a row for each class
    names: Names | Callable[[Any], Names] = field(default_factory=dict)  # or a function of our settings
    prefix: str = ""  # before all their names but those that `names` starts with `/`; a bare model's files lack it
    transposed: tuple[str, ...] = ()  # endings of our names
    pointwise: tuple[str, ...] = ()  # endings of our names: linear layers that are their 1×1 convolutions
    ignored: tuple[str, ...] = ()  # patterns of their names, for what we leave out on purpose
    # For parameters that depend on the data's shape: functions of our model, their config and their values.
    adapt: Mapping[str, Callable[[Any, ConfigFile, np.ndarray], np.ndarray]] = field(default_factory=dict)

    def their_names(self, settings: Settings, name: str) -> tuple[str, ...]:
        table = self.names(settings) if callable(self.names) else self.names
        found, rest = [""], f"^{name}."
        while rest:
            text = rest.removeprefix("^")
            fitting = [key for key in table if rest.startswith(f"{key}.") or text.startswith(f"{key}.")]
            ours = max(fitting, key=len, default=text.partition(".")[0])
            theirs = table.get(ours, ours)
            found = [f"{start}{part}." for start in found for part in ([theirs] if isinstance(theirs, str) else theirs)]
            rest = text[len(ours.removeprefix("^")) + 1 :]
        return tuple(each[1:-1] if each.startswith("/") else self.prefix + each[:-1] for each in found)

    def ignores(self, name: str) -> bool:
        """BatchNorm's count of batches serves only a cumulative average, which we do not offer."""
        return any(fnmatchcase(name, pattern) for pattern in (*self.ignored, "*.num_batches_tracked"))


@dataclass(frozen=True, kw_only=True)
class Transformers(Family):
    """A model type of transformers. The table serves import and export alike."""

    model_type: str
    stem: str  # how its classes' names start: `Bert` for BertModel and BertForSequenceClassification
    language_model: str | None = None  # how the name of its causal language model's class ends
    processor: str | None = None  # how the name of its usual image processor's class starts
    keys: Mapping[str, Key]  # by our names
    fixed: Values = field(default_factory=dict)  # our keys that have one value throughout the family
    requires: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # their keys, and the values we can do
    read: Callable[[ConfigFile], Values] = lambda config: {}  # our keys that take working out
    write: Callable[[Any, DataInfo], Values] = lambda settings, info: {}  # and theirs, from our settings

    def values(self, config: ConfigFile) -> Values:
        """For the architecture's keys."""
        for name, supported in self.requires.items():
            config.require(name, *supported)
        return {ours: key.read(config) for ours, key in self.keys.items()} | self.fixed | self.read(config)

    def config(self, settings: Settings, info: DataInfo) -> Values:
        ours = settings.model_dump(mode="json")
        theirs = {key.name: key.written(ours[name]) for name, key in self.keys.items()}
        return {"model_type": self.model_type} | theirs | self.write(settings, info)


@dataclass(frozen=True, kw_only=True)
class Timm(Family):
    """Models of timm, whose config.json gives only a name, and any arguments that its maker was called with."""

    models: Mapping[str, Values]  # by their names, as regular expressions: values for the architecture's keys
    arguments: Mapping[str, str] = field(default_factory=dict)  # their `model_args`, and our key for each
    pools: Mapping[str, Values] = field(default_factory=lambda: {"avg": {}})  # by `global_pool`; the default is first
    read: Callable[[ConfigFile, Values], Values] = lambda config, values: values  # any last working out

    def model(self, name: str) -> Values | None:
        return next((values for pattern, values in self.models.items() if re.fullmatch(pattern, name)), None)

    def values(self, config: ConfigFile) -> Values:
        values = dict(self.model(config.get("architecture")) or {})
        for name, value in config.get("model_args", {}).items():
            if name in self.arguments:
                values[self.arguments[name]] = value
            elif name not in ("num_classes", "in_chans", "img_size", "global_pool"):  # the file says these again
                config.refuse(f"model_args.{name}", ", ".join(self.arguments))
        pool = "model_args.global_pool" if config.get("model_args.global_pool") else "global_pool"
        return self.read(config, values | config.choose(pool, self.pools, next(iter(self.pools))))
