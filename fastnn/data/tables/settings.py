"""The `data:` block, for tables."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator

from fastnn.config.base import ConfigPath
from fastnn.data.settings import BalanceSettings, SplitSettings, SupervisedTask
from fastnn.data.text.settings import TokenizedSettings


def _one_character(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("\\t", "tab") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("give one character, such as `;`, or the word `tab`")
    return delimiter


class CsvSettings(TokenizedSettings, SplitSettings, BalanceSettings):
    """A table with a header row, as CSV or TSV."""

    opener: ClassVar[str] = "fastnn.data.tables.dataset:open_csv"
    preprocessors: ClassVar[Mapping[str, str]] = {"table": "fastnn.data.tables.preprocessor:TablePreprocessor"}

    type: Literal["csv"]
    path: ConfigPath
    """The table."""
    val_path: ConfigPath | None = None
    """A second table, for validation, in place of `val_fraction`."""
    target: str
    """The column to predict."""
    task: SupervisedTask = "auto"
    """`auto` is classification for words and for up to 20 different whole numbers, else regression."""
    standardize_targets: bool = True
    """Train a regression on targets of mean 0 and variance 1. Predictions are in the target's units either way."""
    text: str | None = None
    """A column to tokenize. It is then the model's only input."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out, such as ids."""
    categorical: tuple[str, ...] = ()
    """Columns whose cells are names, even where they look like numbers."""
    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """What separates the cells: a character, or `tab`. Default: found from the file."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: found from the file."""
    encoding: str | None = None
    """The file's encoding. Default: UTF-8 or UTF-16, else Windows-1252."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February. Default: found from the file."""
