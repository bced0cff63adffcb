"""The `data:` block, for a class of the user's own."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from fastnn.config.base import ConfigPath
from fastnn.data.base import IGNORED
from fastnn.data.settings import BalanceSettings, DataType


class PythonSettings(DataType, BalanceSettings):
    """A class with `__len__` and `__getitem__`. It gets `split`, and any other key, as arguments."""

    model_config = ConfigDict(extra="allow")
    opener: ClassVar[str] = "fastnn.data.python.dataset:open_class"
    preprocessors: ClassVar[Mapping[str, str]] = {"python": "fastnn.data.python.preprocessor:PythonPreprocessor"}
    implied_by: ClassVar[str] = "file"

    type: Literal["python"] = "python"
    file: ConfigPath | None = None
    """The Python file that holds the class. None for objects that were given to `fastnn.train`."""
    class_name: str = Field(alias="class")
    """The class."""
    task: Literal["auto", "classification", "multi_label", "regression", "segmentation", "language_model"] = "auto"
    """`auto` goes by the targets' shape and type."""
    classes: PositiveInt | tuple[str, ...] | None = None
    """Their names or their number. Default: the data set's `classes`, else found by reading every sample."""
    ignore_index: int = IGNORED
    """A class target of this value does not count."""
    vocab_size: PositiveInt | None = None
    """For inputs that are token ids. Default: the data set's `vocab_size`, else found by reading every sample."""
    workers: NonNegativeInt | None = None
    """Processes that call `__getitem__`; 0 calls it in the training process. Default: one for each core, up to 8."""
