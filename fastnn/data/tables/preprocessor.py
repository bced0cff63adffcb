"""How a table's row becomes a model's input."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.data import paths, stored
from fastnn.data.base import DataInfo, Preprocessor
from fastnn.data.charsets import read_text
from fastnn.data.labels import listed
from fastnn.data.tables.cells import Interpreter, Kind
from fastnn.data.tables.reading import DELIMITERS, PATH, Table, read_table
from fastnn.data.text import tokenizers
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
MAX_VALUES = 1 << 31  # rows times inputs
_FAR = 20  # standard deviations, as when an id is an input, or the unit has changed
_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_FILE_SUFFIXES = (".txt", ".md", ".xlsx", ".xls")  # one word that ends so is a file's name, even if it is mistyped


@dataclass(frozen=True)
class Column:
    """A number or a date is standardised, and 0 where missing. A category is one-hot, and all 0 where unknown."""

    name: str
    kind: Kind
    mean: float = 0.0
    std: float = 1.0
    flags_missing: bool = False  # a second input is 1 where the cell is missing
    categories: Sequence[str] = ()

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "category" else 1 + self.flags_missing

    def encode(self, values: Any, out: np.ndarray) -> None:
        """Fill the zeroed `out` from names, or from numbers."""
        if self.kind == "category":
            numbers = {name: number for number, name in enumerate(self.categories)}
            ids = np.array([numbers.get(name, -1) for name in values])
            out[ids >= 0, ids[ids >= 0]] = 1
            return
        out[:, 0] = np.where(np.isnan(values), 0, (values - self.mean) / self.std)
        if self.flags_missing:
            out[:, 1] = np.isnan(values)


@dataclass
class Dialect:
    """How the training table was written, which settles what a later one leaves open."""

    delimiter: str = ","
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str | None = None

    def usual(self, table: Table) -> tuple[str | None, bool | None]:
        """The decimal mark and the order of dates to fall back on. Another delimiter means another locale."""
        return (self.decimal, self.day_first) if table.delimiter == self.delimiter else (None, None)


@dataclass
class TablePreprocessor(Preprocessor):
    """The inputs are `columns` or else the tokens of the column `text`, cut or padded to `length`."""

    dialect: Dialect
    target: Column
    columns: Sequence[Column] = ()
    text: str | None = None
    length: int = 0
    pad_id: int = 0
    tokenizer: Any = None

    def __post_init__(self) -> None:
        self.class_names = self.target.categories or None

    @classmethod
    def load(cls, folder: Path, values: dict[str, Any]) -> TablePreprocessor:
        columns = [Column(**column) for column in values["columns"]]
        tokenizer = tokenizers.load(folder, values["tokenizer"]) if values["text"] else None
        parts = values["text"], values["length"], values["pad_id"], tokenizer
        return cls(Dialect(**values["dialect"]), Column(**values["target"]), columns, *parts)

    def files(self) -> dict[str, bytes]:
        values: dict[str, Any] = {"dialect": asdict(self.dialect), "target": asdict(self.target)}
        values |= {"columns": [asdict(column) for column in self.columns]}
        values |= {"text": self.text, "length": self.length, "pad_id": self.pad_id}
        if self.text is None:
            return stored.files("table", **values)
        return stored.files("table", **values, tokenizer=self.tokenizer.describe()) | self.tokenizer.files()

    def info(self) -> DataInfo:
        task = "classification" if self.class_names else "regression"
        outputs = len(self.target.categories) or 1
        if self.text is None:
            return DataInfo(task, "features", (sum(column.width for column in self.columns),), outputs)
        return DataInfo(task, "tokens", (self.length,), outputs, max(self.tokenizer.size, self.pad_id + 1), self.pad_id)

    def target_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.float64(self.target.std) + self.target.mean

    def features(self, values: Sequence[Any]) -> np.ndarray:
        """From what `column_values` gives for each column."""
        rows, width = len(values[0]), self.info().input_shape[0]
        if rows * width > MAX_VALUES:
            raise UserError(
                f"{rows:,} rows of {width:,} inputs are past the limit of {MAX_VALUES:,} values: "
                "list the columns with the most categories in data.ignore",
                PATH,
            )
        out, start = np.zeros((rows, width), np.float32), 0
        for column, each in zip(self.columns, values, strict=True):
            column.encode(each, out[:, start : start + column.width])
            start += column.width
        return out

    def padded(self, encoded: Sequence[np.ndarray]) -> np.ndarray:
        out = np.full((len(encoded), self.length), self.pad_id, np.int32)
        for row, ids in zip(out, encoded, strict=True):
            row[: len(ids)] = ids[: self.length]
        if cut := sum(len(ids) > self.length for ids in encoded):
            logger.info("%d of %d texts are cut to their first %d tokens.", cut, len(encoded), self.length)
        return out

    def encode(self, cells: Interpreter) -> np.ndarray:
        if self.text is not None:
            return self.padded(self.tokenizer.encode_each(cells.table.columns[cells.table.find(self.text, PATH)]))
        values = [column_values(cells, cells.table.find(column.name, PATH), column.kind) for column in self.columns]
        for column, each in zip(self.columns, values, strict=True):
            if column.kind == "category" and (unknown := sorted(set(each) - {"", *column.categories})):
                logger.warning("The model knows no %s called %s, and goes without.", column.name, listed(unknown, 5))
            elif (
                column.kind != "category" and (far := np.flatnonzero(abs(each - column.mean) > _FAR * column.std)).size
            ):
                logger.warning(
                    "%s: %r is far from the values of training, so the answer may be far off%s.",
                    cells.table.place(column.name, far[0]),
                    cells.table.columns[cells.table.find(column.name, PATH)][far[0]],
                    f" (and likewise in {len(far) - 1:,} more rows)" if len(far) > 1 else "",
                )
        return self.features(values)

    def read(self, inputs: Sequence[str], batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
        """Rows are named FILE:LINE. A model of texts also takes a text, a file that holds one, or a folder of them."""
        names, parts = [], []
        for name in (each for given in inputs for each in self._files_in(given)):
            if self.text is not None and not name.lower().endswith(_TABLE_SUFFIXES):
                is_file = os.path.isfile(name) or (name.lower().endswith(_FILE_SUFFIXES) and " " not in name)
                text = read_text(Path(name)) if is_file else name
                names.append(name)
                parts.append(self.padded(self.tokenizer.encode_each([text.strip()])))
            else:
                cells = self._interpreter(Path(name))
                names += [f"{name}:{line}" for line in cells.table.lines]
                parts.append(self.encode(cells))
        rows = np.concatenate(parts, dtype=np.float32 if self.text is None else np.int64)
        for start in range(0, len(rows), batch_size):
            yield names[start : start + batch_size], rows[start : start + batch_size]

    def _files_in(self, name: str) -> list[str]:
        return list(map(str, paths.matching(Path(name)))) if self.text is not None and os.path.isdir(name) else [name]

    def _interpreter(self, path: Path) -> Interpreter:
        wanted, dialect = [self.text] if self.text else [column.name for column in self.columns], self.dialect
        delimiters = dialect.delimiter + DELIMITERS
        try:
            table = read_table(path, wanted, PATH, delimiters, dialect.encoding and "utf-8")
        except UserError:
            if not dialect.encoding:
                raise
            table = read_table(path, wanted, PATH, delimiters, dialect.encoding)
        return Interpreter(table, None, None, *dialect.usual(table))


def column_values(cells: Interpreter, name: str, kind: Kind) -> Any:
    return cells.categories(name) if kind == "category" else cells.values(name, kind)
