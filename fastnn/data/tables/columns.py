"""Columns of numbers, dates and categories as a model's inputs."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fastnn.data import labels
from fastnn.data.tables.cells import Interpreter, Kind, Survey
from fastnn.data.tables.table import PATH
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
MAX_CATEGORIES, MAX_VALUES = 256, 1 << 31  # values are rows times inputs
_FEW = 32  # with more categories, those that occur once are left out
_FAR = 20  # standard deviations, as when an id is an input, or the unit has changed
_BLOCK = 1 << 16  # values that are filled in at once, while they are in the cache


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

    @property
    def coded_width(self) -> int:
        return 1 if self.kind == "category" else self.width

    def codes(self, cells: Interpreter) -> np.ndarray:
        """One value a row, of a table that the column was not fitted on. Warns of what training has not seen."""
        table, name = cells.table, cells.table.find(self.name, PATH)
        if self.kind == "category":
            distinct, rows = table.distinct(name)
            numbers = labels.matched(distinct, self.categories)
            if unknown := sorted(cell for cell, number in zip(distinct, numbers, strict=True) if number < 0 and cell):
                logger.warning("The model knows no %s called %s, and goes without.", name, labels.listed(unknown, 5))
            return numbers.astype(np.int16)[rows]
        codes = self.standardized(cells.values(name, self.kind))
        if len(far := np.flatnonzero(abs(codes) > _FAR)):
            logger.warning(
                "%s: %r is far from the values of training, so the answer may be far off%s.",
                table.place(name, far[0]),
                table.cell(name, far[0]),
                f" (and likewise in {len(far) - 1:,} more rows)" if len(far) > 1 else "",
            )
        return codes

    def standardized(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.mean) / self.std).astype(np.float32)

    def fill(self, codes: np.ndarray, out: np.ndarray) -> None:
        if self.kind == "category":
            out[:, 0] = codes
            return
        out[:, 0] = np.where(missing := np.isnan(codes), 0, codes)
        if self.flags_missing:
            out[:, 1] = missing


def coded(columns: Sequence[Column], codes: Sequence[np.ndarray]) -> np.ndarray:
    """The inputs, but with each category as its number."""
    rows, starts = len(codes[0]), np.cumsum([0, *(column.coded_width for column in columns)]).tolist()
    if rows * (width := sum(column.width for column in columns)) > MAX_VALUES:
        raise UserError(
            f"{rows:,} rows of {width:,} inputs are past the limit of {MAX_VALUES:,} values: "
            "list the columns with the most categories in data.ignore",
            PATH,
        )
    out, block = np.zeros((rows, starts[-1]), np.float32), max(4096, _BLOCK // starts[-1])
    for first in range(0, rows, block):
        for column, each, start in zip(columns, codes, starts, strict=False):
            column.fill(each[first : first + block], out[first : first + block, start:])
    return out


def scale_of(name: str, values: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation, which is 1 for a constant."""
    with np.errstate(all="ignore"):
        mean, std = float(values.mean()), float(values.std()) if values.max() > values.min() else 1.0
    if not (np.isfinite(mean) and 0 < std < np.inf):
        raise UserError(f"the numbers in the column {name!r} are too large or too small to scale", PATH)
    return mean, std


def fitted(
    cells: Interpreter, names: Iterable[str], categorical: set[str], train: np.ndarray
) -> tuple[list[Column], list[np.ndarray]]:
    """Columns as the rows `train` have them, and the codes of all rows."""
    columns, codes = [], []
    for name in names:
        if name in cells.table.nested and name not in categorical:
            raise UserError(
                f"the column {name!r} of {cells.table.path} holds lists or objects: give each value a column of its "
                "own, or list it in data.ignore or data.categorical",
                PATH,
            )
        kind, stray = Survey("category") if name in categorical else cells.survey(name)
        if stray is not None:
            message = "%s has many cells that are not %ss, such as %r, so it is a category. To change that, %s."
            logger.warning(message, name, kind, stray[:40], "mend them or list them in data.missing")
        is_category = kind == "category" or stray is not None
        column, each = _one_hot(cells, name, train) if is_category else _scaled(cells, name, kind, train)
        if column.width:
            columns.append(column)
            codes.append(each)
        else:
            logger.warning("Leaving out %s: it is empty, or no value repeats. For free text, set data.text.", name)
    return columns, codes


def _scaled(cells: Interpreter, name: str, kind: Kind, train: np.ndarray) -> tuple[Column, np.ndarray]:
    values = cells.values(name, kind)
    present = (seen := values[train])[~np.isnan(seen)]
    if not len(present):
        return Column(name, "category"), values
    if kind == "number" and len(values) > _FEW and (np.diff(values) == 1).all():
        logger.warning("%s only counts the rows. Unless their order should matter, put it in data.ignore.", name)
    column = Column(name, kind, *scale_of(name, present), flags_missing=len(present) < len(train))
    return column, column.standardized(values)


def _one_hot(cells: Interpreter, name: str, train: np.ndarray) -> tuple[Column, np.ndarray]:
    encoded = cells.table.cells(name).dictionary_encode()
    rows = encoded.indices.to_numpy()
    counts = np.bincount(rows[train], minlength=len(encoded.dictionary))
    # Of a million ids, only those that repeat are worth Python's time.
    candidates = np.flatnonzero(counts > 1) if len(counts) > 64 * MAX_CATEGORIES else np.arange(len(counts))
    distinct = encoded.dictionary.take(candidates).to_pylist()
    found = labels.tally(distinct, counts[candidates].tolist(), name)
    different = len(found) + np.count_nonzero(counts) - np.count_nonzero(counts[candidates])
    ranked = sorted(found, key=lambda value: (-found[value], value))
    if different > _FEW:
        ranked = [value for value in ranked[:MAX_CATEGORIES] if found[value] > 1]
    kept = labels.in_order(ranked) if any(map(labels.loosely, ranked)) else []
    labels.warn_of_twins(kept, name)
    if kept and len(kept) < different:
        logger.info("%s has %d different values, of which the commonest %d are used.", name, different, len(kept))
    numbers = np.full(len(counts), -1, np.int16)
    numbers[candidates] = labels.matched(distinct, kept)
    return Column(name, "category", categories=kept), numbers[rows]
