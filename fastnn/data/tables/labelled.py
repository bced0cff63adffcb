"""The rows of `path`, `val_path` and `test_path` with their targets, in splits. What the inputs are is left open."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from fastnn.data import labels, splits
from fastnn.data.base import Split
from fastnn.data.labels import Targets
from fastnn.data.tables import targets
from fastnn.data.tables.cells import Dialect, Interpreter
from fastnn.data.tables.reading import DELIMITERS, is_workbook, read_table
from fastnn.data.tables.settings import LabelledTableSettings
from fastnn.data.tables.table import Table, spelling
from fastnn.data.tables.targets import TARGET
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_GROUP = ("data", "group")


@dataclass(frozen=True)
class Part:
    """A split: some rows of a file."""

    file: Interpreter
    file_targets: np.ndarray  # int64 (rows,) for classification, else float32 (rows, outputs)
    rows: np.ndarray

    @property
    def table(self) -> Table:
        wanted = np.zeros(len(self.file.table), bool)
        wanted[self.rows] = True
        return self.file.table.keep(wanted)

    @property
    def targets(self) -> np.ndarray:
        return self.file_targets[self.rows]

    @property
    def names(self) -> list[str]:
        return self.file.table.row_names(rows=self.rows)


class Labelled(NamedTuple):
    targets: Targets
    dialect: Dialect
    parts: dict[Split, Part]


def read_labelled(
    settings: LabelledTableSettings,
    seed: int,
    known: Targets | None = None,
    usual: Dialect | None = None,
    categorical: Sequence[str] = (),
    earlier: Targets | None = None,
) -> Labelled:
    """With `known` and `usual`, which are a checkpoint's, nothing is learned from the table again.

    `earlier` are the targets of a run that the model starts from. The same regression keeps their scales.
    """
    cells, names = _opened(settings.path, settings, known, usual)
    if known is None:
        _refuse_idle_keys(cells.table, settings)
    are_words = spelling(names[0]) in map(spelling, categorical)
    task = known.task if known else targets.chosen_task(cells, names, settings, are_words)
    if settings.task not in ("auto", task):
        raise UserError(f"the model was trained for {task}, not {settings.task}", ("data", "task"))
    cells = _with_targets(cells, names, task, known)

    val_path = None if settings.val_fraction == 1 else settings.val_path  # 1 is `eval` of all of `path`
    separator, rows = settings.label_separator, np.arange(len(cells.table))
    if task == "regression":
        train, val = _split(cells.table, np.zeros(len(rows)), settings, seed, val_path)
        is_same = earlier and earlier.task == task and list(earlier.names) == names and settings.standardize_targets
        fitted = (
            known
            or (earlier if is_same else None)
            or targets.fitted_scales(cells, names, train, settings.standardize_targets)
        )
        values = targets.encoded(cells, names, fitted, separator)
    else:
        fitted = known or targets.fitted_classes(cells.table, names, task, separator)
        values = targets.encoded(cells, names, fitted, separator)
        train, val = _split(
            cells.table, values if values.ndim == 1 else labels.rarest(values > 0), settings, seed, val_path
        )

    dialect = usual or cells.dialect()
    parts: dict[Split, Part] = {"train": Part(cells, values, train), "val": Part(cells, values, val)}
    others: dict[Split, Path | None] = {"val": val_path, "test": settings.test_path}
    for split, path in others.items():
        if path is not None:
            other, names = _opened(path, settings, fitted, dialect)
            other = _with_targets(other, names, task, fitted)
            parts[split] = Part(other, targets.encoded(other, names, fitted, separator), np.arange(len(other.table)))
            if settings.group is not None and len(train):
                _refuse_shared_groups(cells.table, other.table, settings.group)
    return Labelled(fitted, dialect, parts)


def _opened(
    path: Path, settings: LabelledTableSettings, known: Targets | None, usual: Dialect | None
) -> tuple[Interpreter, list[str]]:
    """The table, and its own spelling of the target columns."""
    wanted: Sequence[str] = settings.target_columns
    if known and known.names and (len(wanted) > 1 or len(known.names) > 1):
        if sorted(map(spelling, wanted)) != sorted(map(spelling, known.names)):
            raise UserError(f"the model was trained on other targets: {labels.listed(known.names)}", TARGET)
        wanted = known.names
    table = read_table(path, wanted, TARGET, settings.delimiter or DELIMITERS, settings.encoding, settings.sheet)
    names = [table.find(name, TARGET) for name in wanted]
    if len(set(names)) < len(names):
        raise UserError("a column is listed twice", TARGET)
    cells = Interpreter.of(table, settings, usual)

    def has_a_class(row: int) -> bool:
        """As a row about `sum` or `New York` has, and a total or a note has not."""
        cell = table.cell(names[0], row)
        is_word = bool(cell) and cells.kind(names[0]) == "category"
        return is_word and pc.index(table.cells(names[0]), cell).as_py() < len(table) - len(table.footer)

    return cells.without_footer(has_a_class).without_units(), names


def _refuse_idle_keys(table: Table, settings: LabelledTableSettings) -> None:
    if settings.sheet is not None and not is_workbook(table.path):
        raise UserError(f"sheet is for a workbook, and {table.path} is not one", ("data", "sheet"))
    if settings.delimiter is not None and table.delimiter is None:
        raise UserError(f"delimiter is for a CSV file, and {table.path} is not one", ("data", "delimiter"))


def _with_targets(cells: Interpreter, names: Sequence[str], task: str, known: Targets | None) -> Interpreter:
    table, present, what = cells.table, targets.have_target(cells, names, task, known), " or ".join(names)
    if not present.any():
        raise UserError(f"the column {what!r} of {table.path} is empty", TARGET)
    if not present.all():
        skipped = labels.listed(table.lines[~present], 5)
        logger.warning("%s: skipping the %ss that have no %s: %s.", table.path, table.unit, what, skipped)
    return cells.keep(present)


def _split(
    table: Table, strata: np.ndarray, settings: LabelledTableSettings, seed: int, val_path: Path | None
) -> tuple[np.ndarray, np.ndarray]:
    if val_path is not None:
        splits.refuse_folds(settings, val_path)
        return np.arange(len(table)), np.arange(0)
    if settings.group is None or settings.val_fraction == 1:
        return splits.split(settings, seed, strata)
    names, rows = _groups(table, settings.group)
    return splits.split(settings, seed, strata, np.unique(names, return_inverse=True)[1][rows])


def _groups(table: Table, name: str) -> tuple[list[str], np.ndarray]:
    column = table.find(name, _GROUP)
    distinct, rows = table.distinct(column)
    if "" in distinct:
        row = int((rows == distinct.index("")).argmax())
        raise UserError(f"{table.place(column, row)} is empty: give every row a group", _GROUP)
    return [labels.loosely(cell) or cell for cell in distinct], rows


def _refuse_shared_groups(table: Table, other: Table, name: str) -> None:
    if shared := sorted(set(_groups(table, name)[0]) & set(_groups(other, name)[0])):
        raise UserError(
            f"{table.path.name} and {other.path.name} both have rows of {name} {labels.listed(shared, 5)}. "
            "Move each group's rows to one file",
            _GROUP,
        )
