"""Named columns in Arrow's memory, each row with its place in the user's file."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnn.config import likely
from fastnn.data.labels import listed, plain
from fastnn.errors import Key, UserError

PATH = ("data", "path")
MAX_BYTES, MAX_COLUMNS = 1 << 30, 20_000
K = TypeVar("K")


class Note(NamedTuple):
    """The first filled cell of a row that looks like a total or a remark."""

    column: str
    text: str


@dataclass(frozen=True)
class Table:
    path: Path
    columns: Mapping[str, pa.Array]
    lines: np.ndarray  # of each row: its line in a text file, else its row number
    delimiter: str | None = None  # of a CSV file
    unit: str = "line"
    footer: Mapping[int, Note] = field(default_factory=dict)  # by line. Whether they are data depends on their use.
    typed_numbers: frozenset[str] = frozenset()  # columns of text that we wrote from numbers, with a decimal point
    nested: frozenset[str] = frozenset()  # columns of lists or objects

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str, key: Key) -> str:
        """The column called `name`, or else the only one that differs from it in case and spacing alone."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if spelling(column) == spelling(name)]
        if len(alike) == 1:
            return alike[0]
        raise UserError(no_column(self.path, name, list(self.columns)), key)

    def cells(self, column: str, rows: slice = slice(None)) -> pa.Array:
        """As text, with "" where a cell is empty."""
        cells = self.columns[column][rows]
        if pa.types.is_nested(cells.type):
            return pa.array([as_text(cell) for cell in cells.to_pylist()], pa.string())
        try:
            text = cells.cast(pa.string())
        except pa.ArrowException as error:
            problem = f"the column {column!r} of {self.path} holds {cells.type}, not text, numbers or dates"
            raise UserError(f"{problem}: list it in data.ignore", PATH) from error
        return text.fill_null("") if text.null_count else text

    def texts(self, column: str) -> list[str]:
        return self.cells(column).to_pylist()

    def distinct(self, column: str) -> tuple[list[str], np.ndarray]:
        """The different cells, and which of them each row has."""
        encoded = self.cells(column).dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def cell(self, column: str, row: int) -> str:
        return self.cells(column, slice(row, row + 1))[0].as_py()

    def place(self, column: str, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}, column {column!r}"

    def row_names(self, file: str | None = None, rows: np.ndarray | slice = slice(None)) -> list[str]:
        file = file or self.path.name
        return [f"{file}:{line}" for line in self.lines[rows].tolist()]

    def keep(self, wanted: np.ndarray) -> "Table":
        """The rows where `wanted` is true."""
        if wanted.all():
            return self
        return replace(self, columns=kept(self.columns, wanted), lines=self.lines[wanted])

    def emptied(self, spellings: Sequence[str]) -> "Table":
        """With an empty cell in place of each that is spelled so."""
        if not spellings:
            return self
        columns, wanted = dict(self.columns), pa.array([each + end for each in spellings for end in ("", ".0")])
        for name, cells in self.columns.items():
            if pa.types.is_string(cells.type) or pa.types.is_primitive(cells.type):
                columns[name] = nulled(cells, pc.is_in(self.cells(name), wanted))
        return replace(self, columns=columns)


def kept(columns: Mapping[K, pa.Array], wanted: np.ndarray) -> dict[K, pa.Array]:
    rows = np.flatnonzero(wanted)
    if len(rows) and rows[-1] - rows[0] + 1 == len(rows):  # a slice copies nothing
        return {name: cells.slice(rows[0], len(rows)) for name, cells in columns.items()}
    return {name: cells.take(rows) for name, cells in columns.items()}


def as_text(value: object) -> str:
    """A cell of a workbook or a field of JSON, as a CSV file would have it."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).strip().encode(errors="backslashreplace").decode()  # JSON can hold half of an emoji


def mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


def nulled(cells: pa.Array, where: pa.Array) -> pa.Array:
    """Not by `pc.if_else`, which garbles a slice of a string array in older releases of Arrow."""
    if where.false_count == len(cells):
        return cells
    return cells.take(pa.array(np.arange(len(cells)), mask=mask(where.fill_null(True))))


def is_filled(cells: pa.Array) -> np.ndarray:
    return pc.binary_length(cells).to_numpy() > 0


def may_hold(cells: pa.Array, characters: str) -> bool:
    """A test on the column's raw bytes, which saves a pass over its cells where it says no."""
    data = bytes(cells.buffers()[2] or b"")
    return not data.isascii() or any(each in data for each in characters.encode())


def spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "", plain(name)).casefold()


def no_column(path: Path, name: str, columns: Sequence[str]) -> str:
    guess = likely(name, columns)
    return f"{path} has no column {name!r}.{f' Did you mean {guess!r}?' if guess else ''} It has: {listed(columns, 40)}"


def too_large(path: Path) -> UserError:
    return UserError(f"{path} unpacks past the limit of {MAX_BYTES >> 30} GiB for a table: use data.type npz", PATH)


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"{path} has {columns:,} columns, past the limit of {MAX_COLUMNS:,}", PATH)
