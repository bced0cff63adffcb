"""CSV and TSV files, parsed by Arrow."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fastnn.data.charsets import read_text
from fastnn.data.tables.layout import Grid, Row, find_header, table_of
from fastnn.data.tables.table import MAX_BYTES, MAX_COLUMNS, PATH, Table, may_hold
from fastnn.errors import Key, UserError

_SPACED_CELL = r' ?"(?:[^" ]|""| +[^" ])*" *'
_HEAD = 1 << 22  # characters in which to look for the header


def read_delimited(path: Path, names: Sequence[str], key: Key, delimiters: str, encoding: str | None) -> Table:
    text = read_text(path, encoding, MAX_BYTES).replace("\0", "").removesuffix("\x1a")  # left by databases, and by DOS
    if hint := re.match(r'"?sep=(.)"?[,;]*\n', text):  # Excel's; the line stays, so that line numbers hold
        delimiters, text = hint[1], text[hint.end() - 1 :]
    csv.field_size_limit(MAX_BYTES)
    readings = {delimiter: _rows(path, text[:_HEAD], delimiter, 1, strict=False) for delimiter in delimiters}
    delimiter, header, _ = find_header(path, readings, names, key)
    data = text.split("\n", header.line - 1)[-1].encode()  # a title may hold a stray quote
    del text, readings
    grid = _grid(path, data, delimiter, header)
    del data
    return replace(table_of(path, header, grid, "line"), delimiter=delimiter)


def _rows(path: Path, text: str, delimiter: str, first_line: int, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(f'{path}, line {line}: {error}. Is a quote (") left open, or not doubled?', PATH) from error


def _grid(path: Path, data: bytes, delimiter: str, header: Row) -> Grid:
    """`data` starts with the header."""
    if delimiter == " " or not delimiter.isascii():  # Arrow takes one byte, and no runs of it
        data, delimiter = _requoted(path, data, delimiter, header.line), ","
    quoted = b'"' in data and not (delimiter == "\t" and _is_unquoted_tsv(data))
    if quoted and not _is_well_quoted(data, delimiter):
        if _has_spaces_before_quotes(data, delimiter):
            data = data.replace(f'{delimiter} "'.encode(), f'{delimiter}"'.encode())
        else:
            data, delimiter = _requoted(path, data, delimiter, header.line), ","
    columns, widths = _parsed(data, delimiter, len(header.cells), quoted)
    heights = np.ones(len(widths), np.int64)
    for number, cells in enumerate(columns):
        if quoted and may_hold(cells, "\n"):
            heights += pc.count_substring(cells, "\n").to_numpy()
        columns[number] = (pc.utf8_trim_whitespace(cells) if may_hold(cells, " \t\n\v\f") else cells)[1:]
    return Grid(columns, header.line + heights.cumsum()[:-1], widths[1:])


def _is_well_quoted(data: bytes, delimiter: str, across_lines: bool = True) -> bool:
    """Arrow takes a stray quote in silence, and joins all the rows up to the next one into a cell."""
    barred = "" if across_lines else r"\n"
    return _is_made_of(data, rf'"(?:[^"{barred}]|"")*" *', delimiter)


def _has_spaces_before_quotes(data: bytes, delimiter: str) -> bool:
    """As in `1, "a"`. No quoted cell has a quote after a space, so that all such spaces can go at once."""
    return not data.startswith(b' "') and b'\n "' not in data and _is_made_of(data, _SPACED_CELL, delimiter)


def _is_made_of(data: bytes, quoted_cell: str, delimiter: str) -> bool:
    ends = rf"\x{ord(delimiter):02x}\n"
    cell = rf'(?:{quoted_cell}| *(?:[^" {ends}][^{ends}]*)?)'
    bounds = np.array([0, data.find(b"\n", data.rfind(b'"')) + 1 or len(data)])  # to the last line with a quote
    lines = pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])
    return pc.match_substring_regex(lines, rf"\A{cell}(?:[{ends}]{cell})*\z").true_count == 1


def _is_unquoted_tsv(data: bytes) -> bool:
    """Many TSV files use no quoting. Then every line has as many tabs, and a quote in a cell is only a quote."""
    if _is_well_quoted(data, "\t", across_lines=False):
        return False
    return len({line.count(b"\t") for line in io.BytesIO(data) if line != b"\n"}) == 1


def _requoted(path: Path, data: bytes, delimiter: str, first_line: int) -> bytes:
    """The same cells on the same lines, with commas and no spaces around quotes; or an error that names the line."""
    text = data.decode()
    try:
        return _written(_rows(path, text, delimiter, first_line, strict=True))
    except UserError:  # perhaps only for spaces after a closing quote
        text = re.sub(rf'" +(?=[{re.escape(delimiter)}\n]|\Z)', '"', text)
        return _written(_rows(path, text, delimiter, first_line, strict=True))


def _written(rows: Iterator[Row]) -> bytes:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(row.cells for row in rows)
    return out.getvalue().encode()


def _parsed(data: bytes, delimiter: str, width: int, quoted: bool) -> tuple[list[pa.Array], np.ndarray]:
    """Columns of text, and how many cells each row has. Arrow takes rows of one width, so each width has a pass."""
    numbers: dict[int, list[int]] = defaultdict(list)
    texts: dict[int, bytearray] = defaultdict(bytearray)

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        numbers[row.actual_columns].append(row.number - 1)
        texts[row.actual_columns] += f"{row.text}\n".encode()
        return "skip"

    def parse(data: bytes | bytearray, width: int) -> list[pa.Array]:
        names = [str(number) for number in range(width)]
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(data) + 1, 2**31 - 1)),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if quoted else False,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        return [cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks() for cells in table.columns]

    parts = {width: parse(data, width)}
    widths = np.full(len(parts[width][0]) + sum(map(len, numbers.values())), width)
    if not numbers:
        return parts[width], widths
    for other, rows in numbers.items():
        widths[rows] = other
        parts[other] = parse(texts[other], other)
    order = np.argsort(np.concatenate([np.flatnonzero(widths == width), *numbers.values()]), kind="stable")
    is_in_order = (np.diff(order) == 1).all()  # as when only a footer differs
    blanks = {each: pa.repeat("", len(part[0])) for each, part in parts.items()}
    columns = []
    for number in range(min(max(parts), MAX_COLUMNS + 1)):
        pieces = [parts[each].pop(0) if number < each else blank for each, blank in blanks.items()]
        cells = pa.concat_arrays(pieces)
        if number < width or pc.any(pc.not_equal(cells, "")).as_py():  # else only delimiters at the ends of lines
            columns.append(cells if is_in_order else cells.take(order))
    return columns, widths
