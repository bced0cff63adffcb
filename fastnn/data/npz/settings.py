"""The `data:` block, for NumPy files."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import PositiveInt

from fastnn.config.base import ConfigPath
from fastnn.data.images.settings import ImageSettings
from fastnn.data.settings import BalanceSettings, SupervisedTask


class NpzSettings(ImageSettings, BalanceSettings):
    """NumPy arrays `x_train`, `y_train`, `x_val` and `y_val`, in one file."""

    opener: ClassVar[str] = "fastnn.data.npz.dataset:open_npz"
    preprocessors: ClassVar[Mapping[str, str]] = {"array": "fastnn.data.npz.dataset:ArrayPreprocessor"}

    type: Literal["npz"]
    path: ConfigPath
    """The .npz file."""
    task: SupervisedTask = "auto"
    """`auto` is classification for one integer or name a sample, else regression."""
    standardize_targets: bool = True
    """Train a regression on targets of mean 0 and variance 1. Predictions are in the target's units either way."""
    classes: PositiveInt | None = None
    """How many classes there are. Default: the largest training label, plus 1."""
    layout: Literal["auto", "nchw", "nhwc", "features"] = "auto"
    """The axes of `x_train`. `auto` takes three or four axes as images, with 1 to 4 channels first or last."""
    standardize: bool = True
    """Give each feature or channel mean 0 and variance 1, as measured on `x_train`."""
