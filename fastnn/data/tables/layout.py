"""Finding the table in a grid of cells, past all that spreadsheets put around it."""

import logging
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnn.data.labels import listed, plain
from fastnn.data.tables.table import PATH, Note, Table, check_width, is_filled, kept, mask, no_column, spelling
from fastnn.errors import Key, UserError

logger = logging.getLogger("fastnn")
_HEADER_WITHIN = 200  # rows
_FULL_TITLES = 3  # more full rows than this above a header look like a table's own
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal|average:|mean:):?", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def trimmed(self) -> "Row":
        """Without spaces around the cells, or empty cells at the end."""
        cells = [cell.strip() for cell in self.cells]
        while cells and not cells[-1]:
            cells.pop()
        return Row(self.line, cells)


class Grid(NamedTuple):
    """The cells below a header, as text."""

    columns: Sequence[pa.Array]
    lines: np.ndarray
    widths: np.ndarray | None = None  # how many cells each row had, where the format can leave some out


def find_header(
    path: Path, readings: Mapping[str, Iterable[Row]], names: Sequence[str], key: Key
) -> tuple[str, Row, list[str]]:
    """The header is the first row, as wide as the table, that has `names`; `key` is blamed if no row has any.

    `readings` are the file's rows with each delimiter, or on each sheet. Returns the best one's name, its header,
    and the names of the others that have as many of the columns.
    """
    wanted, found, guesses = set(map(spelling, names)), [], []
    for reading, source in readings.items():
        rows = list(islice((row for row in map(Row.trimmed, source) if row.cells), _HEADER_WITHIN))
        if not rows:
            continue
        width = statistics.median_low(len(row.cells) for row in rows[-max(1, len(rows) // 2) :])
        guesses.append(next(row.cells for row in rows if len(row.cells) >= width))
        for row, above in zip(rows, accumulate((row.filled >= width for row in rows), initial=0), strict=False):
            if above > _FULL_TITLES and any(map(_NUMBER.fullmatch, row.cells)):
                continue  # a row of values, even if one of them spells a wanted name
            if hits := len(wanted & set(map(spelling, row.cells))):
                fit = hits, row.filled >= min(width, 2), len(row.cells) >= width
                found.append((fit, reading, row, above))
                if fit == (len(wanted), True, True):
                    break
    if not guesses:
        raise UserError(f"{path} is empty", PATH)
    if not found:
        problem = no_column(path, names[0], [plain(cell)[:40] for cell in max(guesses, key=len)])
        raise UserError(f"{problem}\nIf those are values, put a row of column names above them", key)
    best, reading, header, above = max(found, key=lambda each: (each[0], -each[2].line, len(each[2].cells)))
    check_width(path, len(header.cells))
    if above > _FULL_TITLES:
        logger.warning(
            "%s: row %d is taken as the header, so %d full rows above it are left out.", path, header.line, above
        )
    return reading, header, [other for fit, other, *_ in found if fit == best and other != reading]


def table_of(path: Path, header: Row, grid: Grid, unit: str) -> Table:
    """Leaves out blank rows, repeated headers and columns without a name, each with a line."""
    columns = dict(enumerate(grid.columns))
    filled = sum((is_filled(cells) for cells in grid.columns), np.zeros(len(grid.lines), np.int32))
    repeats = _repeats_of(header, grid)
    wanted = (filled > 0) & ~repeats
    if not wanted.any():
        raise UserError(f"{path} has no rows below its header, which is on {unit} {header.line}", PATH)
    if len(blank := grid.lines[(filled == 0) & (grid.lines < grid.lines[wanted][-1])]):
        logger.info("%s: skipping %d blank %ss inside the table: %s.", path, len(blank), unit, listed(blank, 5))
    if repeats.any():
        logger.info("%s: skipping the header where it comes again: %s.", path, listed(grid.lines[repeats], 5))
    columns, lines, filled = kept(columns, wanted), grid.lines[wanted], filled[wanted]

    names = [plain(name) for name in header.cells]
    for number in range(len(names), len(columns)):
        if (beyond := is_filled(columns[number])).any():
            raise UserError(
                f"{path}, {unit} {lines[beyond.argmax()]}: {number + 1} cells, under a header of {len(names)}. "
                "Name every column and, in a CSV file, put quotes around a cell that holds the delimiter",
                PATH,
            )
    footer = _footer(header, [columns[number] for number in range(len(names))], lines)
    if grid.widths is not None:
        is_short = (grid.widths[wanted] < len(names)) & (filled > 1) & ~np.isin(lines, list(footer))
        if is_short.any():
            short = listed(lines[is_short], 5)
            logger.warning("%s: the last cells of lines %s are absent, and count as missing.", path, short)

    named: dict[str, pa.Array] = {}
    for number, name in enumerate(names):
        if name in named:
            raise UserError(f"{path}, {unit} {header.line}: two columns are called {name!r}. Rename one", PATH)
        if name:
            named[name] = columns[number]
        elif is_filled(columns[number]).any():
            level = logging.WARNING if named else logging.INFO  # one at the front is an index
            logger.log(level, "%s: skipping column %d, which has no name.", path, number + 1)
    return Table(path, named, lines, unit=unit, footer=footer)


def _repeats_of(header: Row, grid: Grid) -> np.ndarray:
    """As in files that were joined. In a single column, the name may as well be a value."""
    same = np.full(len(grid.lines), header.filled > 1)
    for name, cells in zip(header.cells, grid.columns, strict=False):
        if same.any():
            same &= mask(pc.equal(cells, name))
    return same


def _footer(header: Row, columns: Sequence[pa.Array], lines: np.ndarray) -> dict[int, Note]:
    """The rows at the end that look like totals and notes."""
    footer = {}
    for at in range(len(lines) - 1, 0, -1):
        row = Row(int(lines[at]), [cells[at].as_py() for cells in columns]).trimmed()
        column, text = next((number, cell) for number, cell in enumerate(row.cells) if cell)
        is_note = len(row.cells) == 1 and header.filled > 2 and (" " in text or text.startswith("#"))
        is_total = _TOTAL.fullmatch(text) and header.filled > 1 and pc.index(columns[column], text).as_py() == at
        if not (is_note or is_total):
            break
        footer[row.line] = Note(plain(header.cells[column]), text)
    return footer
