"""The `data:` block, for NumPy files."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import PositiveInt

from fastnn.config.base import ConfigPath
from fastnn.data.images.settings import ImageSettings
from fastnn.data.settings import BalanceSettings, SplitSettings


class NpzSettings(ImageSettings, SplitSettings, BalanceSettings):
    """NumPy arrays in one file: `x_train` and `y_train`, and any of `x_val` and `y_val`, `x_test` and `y_test`."""

    opener: ClassVar[str] = "fastnn.data.npz.dataset:open_npz"
    preprocessors: ClassVar[Mapping[str, str]] = {"array": "fastnn.data.npz.preprocessor:ArrayPreprocessor"}

    type: Literal["npz"]
    path: ConfigPath
    """The .npz file."""
    task: Literal["auto", "classification", "multi_label", "regression", "segmentation"] = "auto"
    """`auto` goes by `y_train`: an integer or a name, a row of 0 and 1, a mask, or else amounts."""
    standardize_targets: bool = True
    """Train a regression on targets of mean 0 and variance 1. Predictions are in the target's units either way."""
    classes: PositiveInt | None = None
    """How many classes there are. Default: the largest training label, plus 1."""
    ignore_index: int | None = None
    """The value of a mask's pixels that have no class."""
    group: str | None = None
    """An array with a value for each sample of `x_train`. Samples that share one are never on both sides of a split."""
    layout: Literal["auto", "nchw", "nhwc", "features"] = "auto"
    """The axes of `x_train`. `auto` takes three or four axes as images, with 1 to 4 channels first or last."""
    standardize: bool = True
    """Give each feature or channel mean 0 and variance 1, as measured on `x_train`."""
