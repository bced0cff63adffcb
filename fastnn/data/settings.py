"""What the `data:` blocks of all types share. Each type declares its own, in its package's `settings.py`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from fastnn.config.base import Settings
from fastnn.errors import UserError

Probability = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]  # 1 is for `eval`


class DataType(Settings):
    """A subclass that has an `opener` and a `type` field is a type of data.

    Its code is named as `module:name`, and imported only when it is used, to keep the start quick.
    """

    if TYPE_CHECKING:
        type: str

    opener: ClassVar[str]  # (settings, needs, seed, fitted) -> Dataset
    preprocessors: ClassVar[Mapping[str, str]] = {}  # by the `kind` in preprocessor.json

    @property
    def decodes_on_gpu(self) -> bool:
        """Whether it may ask for nvJPEG."""
        return False


class SplitSettings(Settings):
    val_fraction: Fraction = 0.1
    """The share of the samples, and of each class, that is held out for validation. For `eval`, 1 is all."""
    split_seed: NonNegativeInt | None = None
    """Decides which samples are held out. Default: the run's `seed`."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Divide the samples into this many parts, and hold out one, in place of `val_fraction`."""
    fold: NonNegativeInt | None = None
    """Which of the `folds` is held out, counted from 0. Default: 0."""

    @property
    def has_own_fraction(self) -> bool:
        """A run's config.yaml spells the default out, so the key's presence says nothing."""
        return self.val_fraction not in (SplitSettings.model_fields["val_fraction"].default, 1)

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold is not None and self.folds is None:
            raise UserError("fold picks one of several parts: set folds to their number", ("fold",))
        if self.fold is not None and self.folds is not None and self.fold >= self.folds:
            raise UserError(f"{self.folds} folds are numbered 0 to {self.folds - 1}", ("fold",))
        if self.folds is not None and self.has_own_fraction:
            raise UserError("folds and val_fraction replace one another: keep only one", ("val_fraction",))
        return self


class BalanceSettings(Settings):
    balance: Literal["none", "weights", "sampling"] = "none"
    """Make rare classes count as much as common ones: by `weights` in the loss, or by `sampling` them more often."""
