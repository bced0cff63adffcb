"""Excel workbooks, parsed by openpyxl."""

import logging
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime, time
from itertools import islice, zip_longest
from pathlib import Path
from xml.etree.ElementTree import ParseError

import numpy as np
import openpyxl
import pyarrow as pa
from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from fastnn.data.labels import listed, plain
from fastnn.data.tables.layout import Grid, Row, find_header, table_of
from fastnn.data.tables.table import MAX_BYTES, PATH, Table, as_text, too_large
from fastnn.errors import Key, UserError

logger = logging.getLogger("fastnn")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, TypeError, ValueError, ParseError)
_BLOCK = 4096  # rows that are held as Python objects at once


def read_workbook(path: Path, names: Sequence[str], key: Key, sheet: str | None) -> Table:
    """The sheet called `sheet`, or else the one whose header has `names`."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that openpyxl lacks
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
                raise too_large(path)
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                return _table(path, {each.title: each for each in book.worksheets}, names, key, sheet)
    except (UserError, PermissionError):
        raise
    except _DAMAGE as error:
        raise UserError(
            f"{path} is not a whole .xlsx workbook ({error}). If it is another archive, unpack it, or save it as CSV",
            PATH,
        ) from error


def _table(
    path: Path, sheets: dict[str, ReadOnlyWorksheet], names: Sequence[str], key: Key, title: str | None
) -> Table:
    if title is not None and title not in sheets:
        raise UserError(f"{path} has no sheet {title!r}. It has: {listed(list(sheets))}", ("data", "sheet"))
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some programs state them wrongly
    readings = {name: _rows(sheet) for name, sheet in sheets.items() if title in (None, name)}
    title, header, others = find_header(path, readings, names, key)
    if others:
        logger.warning("%s: reading the sheet %r, and not %s. To choose, set data.sheet.", path, title, listed(others))
    grid, with_fractions = _grid(path, sheets[title], header)
    typed_numbers = frozenset(plain(name) for number, name in enumerate(header.cells) if number in with_fractions)
    return replace(table_of(path, header, grid, "row"), typed_numbers=typed_numbers)


def _rows(sheet: ReadOnlyWorksheet) -> Iterator[Row]:
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield Row(line, [_text(value) for value in values])


def _grid(path: Path, sheet: ReadOnlyWorksheet, header: Row) -> tuple[Grid, set[int]]:
    """And which columns hold a fraction that the workbook stores as a number."""
    rows = sheet.iter_rows(min_row=header.line + 1, values_only=True)
    columns: list[list[pa.Array]] = [[] for _ in header.cells]
    with_fractions, count, size = set(), 0, 0
    while block := list(islice(rows, _BLOCK)):
        found = list(zip_longest(*block))
        columns += [[pa.repeat("", count)] for _ in found[len(columns) :]]
        found += [(None,) * len(block)] * (len(columns) - len(found))
        for number, (pieces, values) in enumerate(zip(columns, found, strict=True)):
            pieces.append(pa.array([_text(value) for value in values], pa.string()))
            if any(isinstance(value, float) for value in values):
                with_fractions.add(number)
            if (size := size + pieces[-1].nbytes) > MAX_BYTES:  # one shared string can fill many cells
                raise too_large(path)
        count += len(block)
    joined = [pa.chunked_array(pieces, pa.string()).combine_chunks() for pieces in columns]
    return Grid(joined, header.line + 1 + np.arange(count)), with_fractions


def _text(value: object) -> str:
    """As the sheet shows it."""
    if isinstance(value, bool):
        return str(value).upper()
    return as_text(value.date() if isinstance(value, datetime) and value.time() == time() else value)
