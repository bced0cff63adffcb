"""Files of records with named fields: Parquet, JSON and JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from fastnn.data.charsets import read_text
from fastnn.data.labels import plain
from fastnn.data.tables.table import MAX_BYTES, PATH, Table, as_text, check_width, nulled, too_large
from fastnn.errors import UserError

JSON_SUFFIXES = tuple(name + end for name in (".json", ".jsonl", ".ndjson") for end in ("", ".gz"))
_PANDAS_INDEX = "__index_level_"


class Record(NamedTuple):
    line: int  # or its number, from 1, in a file without lines
    place: str
    fields: dict[str, object]


def starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or starts_with(path, b"PAR1\x15")


def read_records(path: Path, encoding: str | None = None) -> Iterator[Record]:
    if not is_parquet(path):
        yield from _json_records(path, read_text(path, encoding, MAX_BYTES))
        return
    rows = (fields for batch in _parquet_batches(path) for fields in batch.to_pylist())
    yield from (Record(number, f"{path}, record {number}", fields) for number, fields in enumerate(rows, 1))


def _json_records(path: Path, text: str) -> Iterator[Record]:
    def parsed(text: str, first_line: int) -> object:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            place = f"{path}, line {first_line + error.lineno - 1}, character {error.colno}"
            raise UserError(f"{place} is not JSON: {error.msg}", PATH) from error

    values: Iterator[tuple[int, object]]
    if text.lstrip().startswith("[") and isinstance(whole := parsed(text, 1), list):
        unit, values = "record", enumerate(whole, 1)
    else:
        lines = enumerate(text.split("\n"), 1)
        unit, values = "line", ((number, parsed(line, number)) for number, line in lines if line.strip())
    for number, value in values:
        if not isinstance(value, dict):
            raise UserError(f'{path}, {unit} {number} is not an object of fields, such as {{"text": "..."}}', PATH)
        yield Record(number, f"{path}, {unit} {number}", value)


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:

    try:
        with path.open("rb") as opened, parquet.ParquetFile(opened) as file:
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            if sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise too_large(path)
            size = 0  # runs and dictionaries make the decoded size far larger than the stated one
            for batch in file.iter_batches(4096, use_threads=False):
                if (size := size + batch.nbytes) > MAX_BYTES:
                    raise too_large(path)
                yield _in_microseconds(batch)
    except (FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}", PATH) from error


def _in_microseconds(batch: pa.RecordBatch) -> pa.RecordBatch:
    """And in UTC. pandas writes nanoseconds, which Python's times cannot hold."""
    fields = (each.with_type(pa.timestamp("us")) if pa.types.is_timestamp(each.type) else each for each in batch.schema)
    return batch.cast(pa.schema(fields), safe=False)


def read_parquet(path: Path) -> Table:
    """Columns keep their types."""
    if not (batches := list(_parquet_batches(path))):
        raise UserError(f"{path} has no rows", PATH)
    table = pa.Table.from_batches(batches)
    check_width(path, table.num_columns)
    columns: dict[str, pa.Array] = {}
    for name, cells in zip(map(plain, table.column_names), table.columns, strict=True):
        if name in columns:
            raise UserError(f"{path}: two columns are called {name!r}. Rename one", PATH)
        if not name.startswith(_PANDAS_INDEX):
            columns[name] = _as_in_csv(cells)
    nested = frozenset(name for name, cells in columns.items() if pa.types.is_nested(cells.type))
    return Table(path, columns, 1 + np.arange(table.num_rows), unit="row", nested=nested)


def _as_in_csv(chunks: pa.ChunkedArray) -> pa.Array:
    cells = (chunks.cast(chunks.type.value_type) if pa.types.is_dictionary(chunks.type) else chunks).combine_chunks()
    if cells.type in (pa.string(), pa.large_string(), pa.string_view()):
        return pc.utf8_trim_whitespace(cells.cast(pa.string()))
    if pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float32()) if cells.type == pa.float16() else cells
        return nulled(cells, pc.is_nan(cells))
    return cells


def read_json(path: Path, encoding: str | None) -> Table:
    """A field that a record lacks is an empty cell."""
    columns: dict[str, list[str]] = {}
    lines: list[int] = []
    with_fractions, nested, unit = set(), set(), "record" if ".json" in path.suffixes[-2:] else "line"
    for record in read_records(path, encoding):
        for name, value in record.fields.items():
            cells = columns.setdefault(name, [])
            cells += [""] * (len(lines) - len(cells)) + [as_text(value)]
            if isinstance(value, float):
                with_fractions.add(name)
            elif isinstance(value, list | dict):
                nested.add(name)
        check_width(path, len(columns))
        lines.append(record.line)
    if not columns:
        raise UserError(f"{path} is empty", PATH)
    arrays = {name: pa.array(cells + [""] * (len(lines) - len(cells)), pa.string()) for name, cells in columns.items()}
    return Table(
        path, arrays, np.array(lines), unit=unit, typed_numbers=frozenset(with_fractions), nested=frozenset(nested)
    )
