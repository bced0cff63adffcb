"""What the `data:` blocks of all types share. Each type declares its own, in its package's `settings.py`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from fastnn.config.base import Settings

Probability = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]  # 1 is for `eval`
SupervisedTask = Literal["auto", "classification", "regression"]


class DataType(Settings):
    """A subclass that has an `opener` and a `type` field is a type of data.

    Its code is named as `module:name`, and imported only when it is used, to keep the start quick.
    """

    if TYPE_CHECKING:
        type: str

    opener: ClassVar[str]  # (settings, needs, seed, fitted) -> Dataset
    preprocessors: ClassVar[Mapping[str, str]] = {}  # by the `kind` in preprocessor.json


class SplitSettings(Settings):
    val_fraction: Fraction = 0.1
    """The share of the samples, and of each class, that is held out for validation. For `eval`, 1 is all."""
    split_seed: NonNegativeInt | None = None
    """Decides which samples are held out. Default: the run's `seed`."""


class BalanceSettings(Settings):
    balance: Literal["none", "weights", "sampling"] = "none"
    """Make rare classes count as much as common ones: by `weights` in the loss, or by `sampling` them more often."""
