"""The `model` block of a config."""

import os
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, model_validator

from fastnn.config import ConfigPath, NameOrPath, Settings, validate
from fastnn.errors import UserError
from fastnn.zoo.architectures import ARCHITECTURES
from fastnn.zoo.cards import read_card
from fastnn.zoo.layers import ContextOption, parse_layers
from fastnn.zoo.lora import LoraSettings

_MARKS_OF_A_RUN = ("checkpoints", "state.json", "metrics.jsonl", "env.json")


class ModelSettings(Settings):
    """A `layers` list, a zoo card (`name`), or your own class (`file` and `class`).

    Any other key overrides the card's value, or is passed to the class.
    """

    model_config = ConfigDict(extra="allow")
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (("name", "layers", "class", "object"),)

    name: str | None = None
    """A card or an architecture of the zoo. `fastnn models` lists them."""
    layers: list[Any] | None = None
    """Layers in order, with PyTorch's names in snake case. Input sizes are inferred from the data."""
    file: ConfigPath | None = None
    """A Python file to run first. It may register layers, losses and ops, and `class` names a module in it."""
    pretrained: NameOrPath | None = None
    """Weights to start from: a run, a checkpoint, `hf:OWNER/NAME`, or a folder with config.json and safetensors."""
    pretrained_run: ConfigPath | None = None
    """Where `pretrained` goes if it names a run or a checkpoint."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parameters that are not trained: names of parameters or of layers, in which `*` matches anything."""
    freeze_statistics: bool | list[str] = False
    """BatchNorm layers keep their running statistics, and use them in training: all, or those that match."""
    lora: LoraSettings | None = None
    """Freeze the model, and train a low-rank adapter on each linear layer."""
    object: str | None = None
    """The class of a module that was given to `fastnn.train`, which fills this in."""

    @model_validator(mode="before")
    @classmethod
    def _tell_runs_apart(cls, keys: Any) -> Any:
        """A run may be gone by the time that this config is read again, and must still be known as one."""
        place = keys.get("pretrained") if isinstance(keys, dict) else None
        if isinstance(place, str) and any(os.path.exists(os.path.join(place, each)) for each in _MARKS_OF_A_RUN):
            return {**keys, "pretrained": None, "pretrained_run": place}
        return keys if place is None else {**keys, "pretrained_run": None}

    @model_validator(mode="after")
    def _check_what_needs_no_data(self) -> Self:
        """It runs no file and fetches nothing."""
        given = self.given(self.alternatives[0])
        if not given and self.pretrained is None and self.pretrained_run is None:
            raise UserError(
                "a model needs `name` (see `fastnn models`), `layers`, `file` with `class`, or `pretrained`"
            )
        if self.pretrained is not None and given not in ([], ["name"]):
            if not (self.pretrained.startswith("hf:") or os.path.exists(self.pretrained)):
                raise UserError(f"{self.pretrained} does not exist", ("pretrained",))
            raise UserError(f"published weights fit the zoo's architectures: drop `{given[0]}` or `pretrained`")
        if given == ["class"] and self.file is None:
            raise UserError("name the Python file that holds this class, as `file`", ("class",))
        if given == ["layers"]:
            validate(ContextOption, self.options)
            if self.file is None:
                parse_layers(self.layers, ("layers",))
        if self.is_resolved:
            validate(ARCHITECTURES[str(self.name)], self.options)
        elif given == ["name"]:
            card = read_card(str(self.name))
            validate(ARCHITECTURES[card.architecture], card.settings | self.options)
        return self

    @property
    def own_class(self) -> Any:
        return self.options.get("class")

    @property
    def from_zoo(self) -> bool:
        return self.layers is None and self.own_class is None and self.object is None

    @property
    def has_base(self) -> bool:
        """Its checkpoints hold only what trains."""
        return self.lora is not None and self.pretrained is not None

    @property
    def is_resolved(self) -> bool:
        """It names an architecture and gives all its keys, so it needs no card and no network."""
        return self.name in ARCHITECTURES and ARCHITECTURES[self.name].is_complete(self.options)

    @property
    def options(self) -> dict[str, Any]:
        """The keys that belong to the card or the class."""
        return dict(self.model_extra or {})
