"""How a table's row becomes a model's input."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fastnn.config import validate
from fastnn.data import labels, paths, stored
from fastnn.data.base import DataInfo, Preprocessor, Sample
from fastnn.data.charsets import read_text
from fastnn.data.labels import Targets
from fastnn.data.tables.cells import Dialect, Interpreter, Kind
from fastnn.data.tables.columns import Column, coded
from fastnn.data.tables.one_hot import OneHot
from fastnn.data.tables.reading import DELIMITERS, SUFFIXES, read_table
from fastnn.data.tables.settings import ReadingSettings
from fastnn.data.tables.table import PATH, Table, as_text
from fastnn.data.tables.texts import TextInput
from fastnn.data.text import tokenizers
from fastnn.errors import UserError
from fastnn.files import JsonObject

logger = logging.getLogger("fastnn")
_FILE_SUFFIXES = (".txt", ".md", ".xls")  # one word that ends so is a file's name, even if it is mistyped


@dataclass
class TablePreprocessor(Preprocessor):
    """The inputs are `columns`, or else `text`."""

    dialect: Dialect
    targets: Targets
    columns: Sequence[Column] = ()
    text: TextInput | None = None
    given: ReadingSettings = field(default_factory=ReadingSettings)  # to `predict`, and not stored

    def __post_init__(self) -> None:
        self.class_names = self.targets.class_names
        self.target_names = () if self.class_names else self.targets.names
        self.tokenizer = self.text.tokenizer if self.text else None

    @classmethod
    def load(cls, folder: Path, values: JsonObject) -> TablePreprocessor:
        targets = Targets(**values["targets"]) if "targets" in values else _format_1_targets(Column(**values["target"]))
        text = None
        if names := values["text"]:
            tokenizer = tokenizers.load(folder, values["tokenizer"])
            length: int = values["length"]
            sizes = length, values.get("limit", length), values["pad_id"], values.get("separator_id")
            text = TextInput([names] if isinstance(names, str) else names, tokenizer, *sizes)
        return cls(Dialect(**values["dialect"]), targets, [Column(**column) for column in values["columns"]], text)

    def files(self) -> dict[str, bytes]:
        """Users' scripts read this in an exported model, so the keys of format 1 keep their meaning."""
        targets, text = self.targets, self.text
        values: dict[str, object] = {"dialect": asdict(self.dialect), "targets": asdict(targets)}
        values |= {"columns": [asdict(column) for column in self.columns], "text": None, "length": 0, "pad_id": 0}
        if len(targets.names) == 1:
            kind: Kind = "category" if targets.class_names else "number"
            scale = (targets.mean[0], targets.std[0]) if targets.mean else (0.0, 1.0)
            values["target"] = asdict(Column(targets.names[0], kind, *scale, categories=targets.class_names or ()))
        if text is None:
            return stored.files("table", **values)
        values |= {"text": text.columns[0] if len(text.columns) == 1 else text.columns}
        values |= {name: getattr(text, name) for name in ("length", "limit", "pad_id", "separator_id")}
        return stored.files("table", **values, tokenizer=text.tokenizer.describe()) | text.tokenizer.files()

    def info(self) -> DataInfo:
        task, outputs, text = self.targets.task, self.targets.outputs, self.text
        if text is None:
            return DataInfo(task, "features", (sum(column.width for column in self.columns),), outputs)
        return DataInfo(task, "tokens", (text.length,), outputs, text.vocabulary, text.pad_id, text.separator_id)

    def target_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.array(self.targets.std) + np.array(self.targets.mean) if self.targets.mean else outputs

    def reading_with(self, **keys: object) -> TablePreprocessor:
        """For tables that are written otherwise than the one of training."""
        return replace(self, given=validate(ReadingSettings, keys, ("data",)))

    def coded(self, cells: Interpreter) -> np.ndarray:
        if self.text is not None:
            return self.text.padded(self.text.ids(self.text.texts(cells.table)))
        return coded(self.columns, [column.codes(cells) for column in self.columns])

    def convert(self, samples: Sequence[Sample]) -> np.ndarray:
        """Each sample is a row: a value for each input column, in the order of training."""
        names, rows = self.input_names, [np.atleast_1d(np.asarray(sample)).tolist() for sample in samples]
        for number, row in enumerate(rows):
            if np.shape(row) != (len(names),):
                raise UserError(f"sample {number} has the shape {np.shape(row)}, and a row is: {labels.listed(names)}")
        columns = {name: pa.array([as_text(row[at]) for row in rows]) for at, name in enumerate(names)}
        table = Table(Path("the samples"), columns, np.arange(len(rows)), unit="row", typed_numbers=frozenset(names))
        return self._batch(self.coded(Interpreter.of(table, self.given, self.dialect)))

    def read(self, inputs: Sequence[str], batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
        """Rows are named FILE:LINE. A model of texts also takes a text, a file that holds one, or a folder of them."""
        names: list[str] = []
        if self.text is None:
            parts = []
            for name in inputs:
                cells = self._rows_to_answer(Path(name))
                names += cells.table.row_names(name)
                parts.append(self.coded(cells))
            rows = np.concatenate(parts)
        else:
            ids = []
            for name in (each for given in inputs for each in _files_in(given)):
                found, texts = self._texts_in(name, self.text)
                names += found
                ids += self.text.ids(texts)
            rows = self.text.padded(ids)
        for start in range(0, len(rows), batch_size):
            yield names[start : start + batch_size], self._batch(rows[start : start + batch_size])

    def _batch(self, rows: np.ndarray) -> np.ndarray:
        return OneHot(self.columns).expanded(rows) if self.text is None else rows.astype(np.int64)

    @property
    def input_names(self) -> Sequence[str]:
        return self.text.columns if self.text else [column.name for column in self.columns]

    def _texts_in(self, name: str, text: TextInput) -> tuple[list[str], list[list[str]]]:
        is_file = os.path.isfile(name)
        if name.lower().endswith(SUFFIXES) and (is_file or " " not in os.path.basename(name)):
            table = self._rows_to_answer(Path(name)).table
            return table.row_names(name), text.texts(table)
        is_file = is_file or (name.lower().endswith(_FILE_SUFFIXES) and " " not in name)
        content = read_text(Path(name), self.given.encoding) if is_file else name
        parts = content.split("\t", len(text.columns) - 1)
        if len(parts) < len(text.columns):
            raise UserError(
                f"the model takes a pair of texts, and {name[:60]!r} is one: put a tab between the two, "
                f"or give a table with the columns {labels.listed(text.columns)}"
            )
        return [name], [[part.strip()] for part in parts]

    def _rows_to_answer(self, path: Path) -> Interpreter:
        """Every row, but for those that cannot be an input: units, and a total or a note in place of a number."""
        table = self._table(path)
        numeric = {table.find(column.name, PATH) for column in self.columns if column.kind != "category"}
        cells = Interpreter.of(table, self.given, self.dialect)
        cells = cells.without_footer(lambda row: table.footer[table.lines[row]].column not in numeric)
        if totals := [line for line, note in table.footer.items() if note.column not in numeric]:
            lines = labels.listed(sorted(totals), 5)
            logger.info("%s: answering %s %s too, which may be a total or a note.", path, table.unit, lines)
        if self.text is not None:
            return (
                cells
                if any(table.cell(table.find(name, PATH), 0) for name in self.input_names)
                else cells.without_units()
            )
        for column in self.columns:
            if (cell := table.cell(table.find(column.name, PATH), 0)) and cell in column.categories:
                return cells
        return cells.without_units(numeric)

    def _table(self, path: Path) -> Table:
        given, dialect = self.given, self.dialect
        delimiters = given.delimiter or (dialect.delimiter or "") + DELIMITERS
        encoding = given.encoding or (dialect.encoding and "utf-8")
        try:
            return read_table(path, self.input_names, PATH, delimiters, encoding, given.sheet)
        except UserError:
            if given.encoding or not dialect.encoding:
                raise
            return read_table(path, self.input_names, PATH, delimiters, dialect.encoding, given.sheet)


def _files_in(name: str) -> list[str]:
    return list(map(str, paths.matching(Path(name)))) if os.path.isdir(name) else [name]


def _format_1_targets(target: Column) -> Targets:
    if target.categories:
        return Targets("classification", [target.name], target.categories, as_typed=False)
    return Targets("regression", [target.name], None, [target.mean], [target.std])
