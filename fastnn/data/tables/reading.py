"""From a file in any format of tables to a `Table`."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fastnn.data.tables import records
from fastnn.data.tables.delimited import read_delimited
from fastnn.data.tables.table import MAX_BYTES, PATH, Table
from fastnn.errors import Key, UserError

MAX_FIELD = 1 << 24
DELIMITERS = ",;\t|"
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq", ".xlsx", ".xlsm", *records.JSON_SUFFIXES)


def read_table(
    path: Path,
    names: Sequence[str],
    key: Key = PATH,
    delimiters: str = DELIMITERS,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """`names` are columns that the caller needs. They tell the header from titles, and `key` is blamed without one."""
    if not path.is_file():
        raise UserError(f"{path} {'is a folder: give one table' if path.is_dir() else 'does not exist'}", PATH)
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is past the limit of {MAX_BYTES >> 30} GiB for a table: use data.type npz", PATH)
    table = _read(path, names, key, delimiters, encoding, sheet)
    pa.default_memory_pool().release_unused()  # or the parser's buffers would lie beside NumPy's arrays for a while
    for name, cells in table.columns.items():
        if pa.types.is_string(cells.type) and cells.nbytes > MAX_FIELD:
            lengths = pc.binary_length(table.cells(name)).to_numpy()
            if len(table.cell(name, row := int(lengths.argmax()))) > MAX_FIELD:
                place = f"{path}, {table.unit} {table.lines[row]}"
                raise UserError(f"{place}: a cell is past the limit of {MAX_FIELD:,} characters", PATH)
    return table


def _read(
    path: Path, names: Sequence[str], key: Key, delimiters: str, encoding: str | None, sheet: str | None
) -> Table:
    if is_workbook(path):
        from fastnn.data.tables.workbook import read_workbook  # openpyxl is slow to import

        return read_workbook(path, names, key, sheet)
    if records.is_parquet(path):
        return records.read_parquet(path)
    if path.name.lower().endswith(records.JSON_SUFFIXES):
        return records.read_json(path, encoding)
    return read_delimited(path, names, key, delimiters, encoding)


def is_workbook(path: Path) -> bool:
    return records.starts_with(path, b"PK\x03\x04")
