"""The `data:` block, for tables."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from fastnn.config.base import ConfigPath, Settings
from fastnn.data.settings import BalanceSettings, SplitSettings
from fastnn.data.text.settings import TokenizedSettings


def _one_character(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in ("\\t", "tab") else delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("give one character, such as `;`, or the word `tab`")
    return delimiter


class ReadingSettings(Settings):
    """How a table is written. `predict` takes these keys too."""

    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """What separates the cells: a character, or `tab`. Default: found from the file."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: found from the file."""
    encoding: str | None = None
    """The file's encoding. Default: UTF-8 or UTF-16, else Windows-1252."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February. Default: found from the file."""
    first_year: Annotated[int, Field(ge=1000, le=9000)] | None = None
    """The earliest year that two digits can stand for. Default: 1940, so that 39 is 2039."""
    missing: tuple[str, ...] = ()
    """Cells that count as empty in every column, such as `NA` or `-999`."""
    sheet: str | None = None
    """The sheet of a workbook. Default: the one that has the columns."""


class LabelledTableSettings(ReadingSettings, SplitSettings, BalanceSettings):
    path: ConfigPath
    """The table: CSV, TSV, Parquet, .xlsx or JSON Lines."""
    val_path: ConfigPath | None = None
    """A second table, for validation, in place of `val_fraction`."""
    test_path: ConfigPath | None = None
    """A table that only `eval --split test` scores."""
    target: str | Annotated[tuple[str, ...], Field(min_length=1)]
    """The column to predict.

    Several columns, of numbers or of yes and no, go in a list."""
    task: Literal["auto", "classification", "multi_label", "regression"] = "auto"
    """`auto` is classification for words and for up to 20 different whole numbers, else regression."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the labels in a cell of the target. It implies `multi_label`."""
    standardize_targets: bool = True
    """Train a regression on targets of mean 0 and variance 1. Predictions are in the target's units either way."""
    group: str | None = None
    """A column, such as a patient's id. Rows that share its value are never on both sides of a split."""

    @property
    def target_columns(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target


class CsvSettings(TokenizedSettings, LabelledTableSettings):
    """A table with a header row. `table` and `csv` are two names for it, whatever the file's format."""

    opener: ClassVar[str] = "fastnn.data.tables.dataset:open_table"
    preprocessors: ClassVar[Mapping[str, str]] = {"table": "fastnn.data.tables.preprocessor:TablePreprocessor"}

    type: Literal["csv", "table"]
    text: str | Annotated[tuple[str, ...], Field(min_length=1, max_length=2)] | None = None
    """A column to tokenize, or a pair of them. It is then the model's only input."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out, such as ids."""
    categorical: tuple[str, ...] = ()
    """Columns whose cells are names, even where they look like numbers."""

    @property
    def text_columns(self) -> tuple[str, ...]:
        return (self.text,) if isinstance(self.text, str) else self.text or ()
