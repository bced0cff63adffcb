"""From a CSV or TSV file to named columns of text, past all that spreadsheets put around a table."""

import csv
import io
import itertools
import logging
import re
import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastnn.config import likely
from fastnn.data.charsets import read_text
from fastnn.data.labels import listed
from fastnn.errors import Key, UserError

logger = logging.getLogger("fastnn")
MAX_BYTES, MAX_COLUMNS, MAX_FIELD = 1 << 30, 20_000, 1 << 24
PATH = ("data", "path")
DELIMITERS = ",;\t|"
_HEADER_WITHIN = 200  # rows
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_FULL_WIDTH = {point + 0xFEE0: point for point in range(0x21, 0x7F)}
_LOOKALIKES = _INVISIBLE | _FULL_WIDTH
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal|average:|mean:):?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and without the empty ones at the end

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def tidy(cell: str) -> str:
    """As it looks: no invisible characters, one kind of space and of letter, and accents joined to letters."""
    return " ".join((cell if cell.isascii() else unicodedata.normalize("NFC", cell).translate(_LOOKALIKES)).split())


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "", tidy(name)).casefold()


@dataclass
class Table:
    path: Path
    delimiter: str
    columns: dict[str, Sequence[str]]
    lines: Sequence[int]

    def find(self, name: str, key: Key) -> str:
        """The column called `name`, or else the only one that differs from it in case and spacing alone."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if _spelling(column) == _spelling(name)]
        if len(alike) == 1:
            return alike[0]
        raise UserError(_no_column(self.path, name, list(self.columns)), key)

    def place(self, column: str, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}, column {column!r}"

    def keep(self, wanted: Sequence[bool]) -> "Table":
        columns = {name: list(itertools.compress(cells, wanted)) for name, cells in self.columns.items()}
        return Table(self.path, self.delimiter, dict(columns), list(itertools.compress(self.lines, wanted)))


def _no_column(path: Path, name: str, columns: list[str]) -> str:
    guess = likely(name, columns)
    return f"{path} has no column {name!r}.{f' Did you mean {guess!r}?' if guess else ''} It has: {listed(columns, 40)}"


def read_table(path: Path, names: Sequence[str], key: Key, delimiters: str, encoding: str | None) -> Table:
    """The header is the first row, as wide as the table, that has one of `names`. `key` is blamed if none has."""
    if not path.is_file():
        raise UserError(f"{path} {'is a folder: give one table' if path.is_dir() else 'does not exist'}", PATH)
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is past the limit of {MAX_BYTES >> 30} GiB for a table: use data.type npz", PATH)
    text = read_text(path, encoding).replace("\0", "").removesuffix("\x1a")  # left by databases, and by DOS
    if hint := re.match(r'"?sep=(.)"?[,;]*\n', text):  # Excel's; the line stays, so that line numbers hold
        delimiters, text = hint[1], text[hint.end() - 1 :]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    delimiter, header = _find_header(path, text, names, key, delimiters)
    if len(header.cells) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(header.cells):,} columns, past the limit of {MAX_COLUMNS:,}", PATH)
    records = _body(path, text, delimiter, header)
    rows = [row for row in _trimmed(records) if row.line > header.line and row.cells != header.cells]
    rows = _without_footer(path, rows, header)
    if not rows:
        raise UserError(f"{path} has no rows below its header, which is on line {header.line}", PATH)
    _warn_of_short_rows(path, [row for row in records if row.line <= rows[-1].line], header)
    return Table(path, delimiter, _columns(path, header, rows), [row.line for row in rows])


def _records(path: Path, text: str, delimiter: str, strict: bool, quoting: int = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    source = io.StringIO(text)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)  # type: ignore[arg-type]
    line = 1
    try:
        for record in reader:
            yield Row(line, record)
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f"a cell is past the limit of {MAX_FIELD:,} characters" if "limit" in str(error) else error
        raise UserError(f'{path}, line {line}: {problem}. Is a quote (") left open, or not doubled?', PATH) from error


def _trimmed(records: Iterator[Row] | list[Row]) -> Iterator[Row]:
    for line, record in records:
        cells = list(map(str.strip, record))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)


def _find_header(path: Path, text: str, names: Sequence[str], key: Key, delimiters: str) -> tuple[str, Row]:
    wanted, found, guesses = set(map(_spelling, names)), [], []
    for delimiter in delimiters:
        rows = list(itertools.islice(_trimmed(_records(path, text[:MAX_FIELD], delimiter, False)), _HEADER_WITHIN))
        if not rows:
            continue
        width = statistics.median_low(len(row.cells) for row in rows[-max(1, len(rows) // 2) :])
        guesses.append((width, next(row for row in rows if len(row.cells) >= width).cells))
        for row in rows:
            if hits := len(wanted & set(map(_spelling, row.cells))):
                found.append(((hits, row.filled >= min(width, 2), len(row.cells) >= width, -row.line), delimiter, row))
                if hits == len(wanted) and len(row.cells) >= width and row.filled >= min(width, 2):
                    break
    if not guesses:
        raise UserError(f"{path} is empty", PATH)
    if not found:
        problem = _no_column(path, names[0], [tidy(cell)[:40] for cell in max(guesses, key=lambda g: g[0])[1]])
        raise UserError(f"{problem}\nIf those are values, put a row of column names above them", key)
    return max(found, key=lambda each: (each[0], len(each[2].cells)))[1:]


def _body(path: Path, text: str, delimiter: str, header: Row) -> list[Row]:
    text = "\n" * (header.line - 1) + text.split("\n", header.line - 1)[-1]  # a title may hold a stray quote
    tabs = {line.count("\t") for line in text.split("\n") if line} if delimiter == "\t" and '"' in text else set()
    try:
        records = list(_records(path, text, delimiter, True))
    except UserError:  # perhaps only for spaces after a closing quote
        spaces = rf'" +(?=[{re.escape(delimiter)}\n])'
        records = [] if len(tabs) == 1 else list(_records(path, re.sub(spaces, '"', text), delimiter, True))
    # Many TSV files use no quoting. Then every line has as many tabs, and a quote in a cell is only a quote.
    if len(tabs) == 1 and len(records) < text.rstrip("\n").count("\n") + 1:
        records = list(_records(path, text, delimiter, True, csv.QUOTE_NONE))
    return records


def _warn_of_short_rows(path: Path, records: list[Row], header: Row) -> None:
    if short := [row.line for row in records if 1 < len(row.cells) < len(header.cells) and row.filled > 1]:
        logger.warning("%s: the last cells of lines %s are absent, and count as missing.", path, listed(short, 5))


def _without_footer(path: Path, rows: list[Row], header: Row) -> list[Row]:
    """Totals and notes below the table."""
    end = len(rows)
    while end > 1:
        row = rows[end - 1]
        column, word = next((at, cell) for at, cell in enumerate(row.cells) if cell)
        is_note = len(row.cells) == 1 and header.filled > 2 and (" " in word or word.startswith("#"))
        is_total = _TOTAL.fullmatch(word) and all(
            other.cells[column : column + 1] != [word] for other in rows[: end - 1]
        )
        if not is_note and not (is_total and header.filled > 1):
            break
        logger.info("%s: skipping line %d (%r), as a note or a total below the table.", path, row.line, word[:40])
        end -= 1
    return rows[:end]


def _columns(path: Path, header: Row, rows: list[Row]) -> dict[str, Sequence[str]]:
    width = len(header.cells)
    for row in rows:
        if len(row.cells) > width:
            raise UserError(
                f"{path}, line {row.line}: {len(row.cells)} cells, under a header of {width}. "
                "Put quotes around a cell that holds the delimiter, and name every column",
                PATH,
            )
        row.cells.extend([""] * (width - len(row.cells)))
    columns: dict[str, Sequence[str]] = {}
    for number, (name, *cells) in enumerate(zip(header.cells, *(row.cells for row in rows), strict=True), 1):
        if (name := tidy(name)) in columns:
            raise UserError(f"{path}, line {header.line}: two columns are called {name!r}. Rename one", PATH)
        if name:
            columns[name] = cells
        elif any(cells):
            level = logging.WARNING if columns else logging.INFO  # one at the front is an index
            logger.log(level, "%s: skipping column %d, which has no name.", path, number)
    return columns
