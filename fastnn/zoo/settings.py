"""The `model` block of a config."""

from typing import Any, ClassVar, Self

from pydantic import ConfigDict, model_validator

from fastnn.config.base import ConfigPath, NameOrPath, Settings


class ModelSettings(Settings):
    """A `layers` list, a zoo card (`name`), or your own class (`file` and `class`).

    Any other key overrides the card's value, or is passed to the class.
    """

    model_config = ConfigDict(extra="allow")
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (("name", "layers", "file"),)

    name: str | None = None
    """A card or an architecture of the zoo. `fastnn models` lists them."""
    layers: list[Any] | None = None
    """Layers in order, with PyTorch's names in snake case. Input sizes are inferred from the data."""
    file: ConfigPath | None = None
    """A Python file. The key `class` names the `fastnn.nn.Module` in it."""
    pretrained: NameOrPath | None = None
    """Published weights to start from: `hf:OWNER/NAME`, or a folder with config.json and safetensors files."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parameters that are not trained: names of parameters or of layers, in which `*` matches anything."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = self.given(self.alternatives[0])
        if not given and self.pretrained is None:
            raise ValueError("a model needs `name` (see `fastnn models`), `layers`, `file` or `pretrained`")
        if self.pretrained is not None and given not in ([], ["name"]):
            raise ValueError(f"published weights fit the zoo's architectures: drop `{given[0]}` or `pretrained`")
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The keys that belong to the card or the class."""
        return dict(self.model_extra or {})
