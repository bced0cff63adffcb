"""What a column means: numbers, dates or names. Where spelling leaves doubt, nothing is guessed."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnn.data import labels
from fastnn.data.tables import spellings
from fastnn.data.tables.settings import ReadingSettings
from fastnn.data.tables.table import PATH, Table, is_filled, mask, may_hold, nulled
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
Kind = Literal["number", "date", "category"]
Way = TypeVar("Way", str, bool)
FIRST_YEAR = 1940
_SAMPLE = 1000  # cells that decide a column's kind
_EITHER_MARK = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_UNIT = re.compile(r"\D*([a-zA-Z^][23]|10\^\d+|1/|100 ?[a-z])?\D*")  # kg, m2, 10^9/L, 1/s, g/100 ml


@dataclass(frozen=True)
class Dialect:
    """How the training table was written, which settles what a later one leaves open."""

    delimiter: str | None = ","
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str | None = None
    first_year: int = 1969  # of checkpoints that store none
    missing: Sequence[str] = ()


class Survey(NamedTuple):
    kind: Kind  # what most cells are
    stray: str | None = None  # a cell that is not, if there are too many such to be slips


@dataclass
class Interpreter:
    """Reads a table's columns: as the user says, else as the file shows, else as the `usual` table was."""

    table: Table
    given: ReadingSettings
    usual: Dialect | None = None
    _surveys: dict[str, Survey] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, given: ReadingSettings, usual: Dialect | None = None) -> "Interpreter":
        missing = given.missing or (usual.missing if usual else ())
        if usual and usual.delimiter != table.delimiter:  # another delimiter means another locale
            usual = replace(usual, decimal=None, day_first=None)
        return cls(table.emptied(missing), given, usual)

    def keep(self, wanted: np.ndarray) -> "Interpreter":
        return self if wanted.all() else Interpreter(self.table.keep(wanted), self.given, self.usual)

    def dialect(self) -> Dialect:
        given = self.given
        day_first = self._file_day_first if given.day_first is None else given.day_first
        decimal = given.decimal or self._file_decimal
        return Dialect(self.table.delimiter, decimal, day_first, given.encoding, self._first_year, given.missing)

    def survey(self, column: str) -> Survey:
        if column not in self._surveys:
            is_typed = _is_numeric(self.table.columns[column])
            self._surveys[column] = Survey("number") if is_typed else _survey(self.table.cells(column))
        return self._surveys[column]

    def kind(self, column: str) -> Kind:
        kind, stray = self.survey(column)
        return kind if stray is None else "category"

    def values(self, column: str, kind: Kind) -> np.ndarray:
        """Float64, with NaN where a cell is missing."""
        return self._dates(column) if kind == "date" else self._numbers(column)

    def without_units(self, numeric: Collection[str] = ()) -> "Interpreter":
        """Leaves out a first row that has words over the numbers, and no value of any other column.

        `numeric` are columns that are known to hold numbers or dates, whatever they look like.
        """
        units = []
        for column, typed in self.table.columns.items():
            if not pa.types.is_string(typed.type):
                return self
            cells = self.table.cells(column, slice(1))
            if spellings.lack_value(cells)[0]:
                continue
            cell = cells[0].as_py()
            if column in numeric or self.kind(column) != "category":
                if not _UNIT.fullmatch(cell):
                    return self
                units.append(cell)
            elif pc.index(self.table.cells(column), cell, start=1).as_py() > 0:
                return self
        if not units or len(self.table) == 1:
            return self
        place = f"{self.table.unit} {self.table.lines[0]}"
        logger.warning("%s: skipping %s (%s), as a row of units.", self.table.path, place, labels.listed(units, 3))
        return self.keep(np.arange(len(self.table)) > 0)

    def without_footer(self, is_data: Callable[[int], bool]) -> "Interpreter":
        """Leaves out the totals and notes below the table, but for the rows that `is_data` claims."""
        table, wanted = self.table, np.ones(len(self.table), bool)
        for row in np.flatnonzero(np.isin(table.lines, list(table.footer))).tolist():
            wanted[row] = is_data(row)
            if not wanted[row]:
                place = f"{table.unit} {table.lines[row]} ({table.footer[table.lines[row]].text[:40]!r})"
                logger.warning("%s: skipping %s, as a note or a total below the table.", table.path, place)
        return self.keep(wanted)

    def _numbers(self, column: str) -> np.ndarray:
        cells = self.table.columns[column]
        if _is_numeric(cells):
            values, mark = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), "."
        else:
            cells, mark = self.table.cells(column), self._decimal_mark(column)
            if (values := spellings.usual_numbers(cells, mark)) is None:
                return self._parsed(
                    column, lambda cells: spellings.parse_numbers(cells, mark), f"number like 1234{mark}5"
                )
        self._refuse(column, np.isinf(values), "is not a number that a model can take. Mend or empty the cell")
        return values

    def _decimal_mark(self, column: str) -> str:
        cells = self.table.cells(column)
        if column in self.table.typed_numbers:
            if self.given.decimal != ".":
                problem = (
                    "is text among numbers: make it a number or, if its comma parts thousands, set data.decimal to '.'"
                )
                self._refuse(column, mask(pc.match_substring_regex(cells, r"^[-+]?\d{1,3},\d{3}$")), problem)
            return "."
        usual = self.usual.decimal if self.usual else None
        if mark := self.given.decimal or _decimal_shown(cells) or self._file_decimal or usual:
            return mark
        # A point in a file with commas or tabs is a decimal point, unless something shows otherwise.
        doubtful = ".," if self.table.delimiter == ";" or _seems_grouped(cells) else ","
        if may_hold(cells, doubtful):
            cells = nulled(cells, pc.invert(pc.match_substring_regex(cells, f"[{doubtful}]")))
            self._refuse(
                column,
                _differ(spellings.parse_numbers(cells, "."), spellings.parse_numbers(cells, ",")),
                "may have a decimal mark or a thousands separator: set data.decimal to '.' or ','",
            )
        return "."

    def _dates(self, column: str) -> np.ndarray:
        cells, first_year = self.table.cells(column), self._first_year
        if (values := spellings.plain_dates(cells)) is not None:
            return values
        ways = self.given.day_first, _day_first_shown(cells), self._file_day_first, self.usual and self.usual.day_first
        day_first = next((way for way in ways if way is not None), None)
        if day_first is None:
            self._refuse(
                column,
                _by_distinct(cells, lambda cells: _differ(*(_dates(cells, way) for way in (True, False)))),
                "may start with the day or the month: set data.day_first to true or false",
            )
        if self.given.first_year is None and (short := spellings.have_short_years(cells)).any():
            place, years = self._quoted(column, short), f"{first_year} to {first_year + 99}"
            logger.warning("%s has no century, and is read as a year from %s (see data.first_year).", place, years)
        return self._parsed(
            column, lambda cells: spellings.parse_dates(cells, bool(day_first), first_year), "date like the others"
        )

    @property
    def _first_year(self) -> int:
        return self.given.first_year or (self.usual.first_year if self.usual else FIRST_YEAR)

    @cached_property
    def _file_decimal(self) -> str | None:
        return self._shown_by_all("number", _decimal_shown)

    @cached_property
    def _file_day_first(self) -> bool | None:
        return self._shown_by_all("date", _day_first_shown)

    def _shown_by_all(self, kind: Kind, shown: Callable[[pa.Array], Way | None]) -> Way | None:
        texts = (name for name, cells in self.table.columns.items() if pa.types.is_string(cells.type))
        names = (name for name in texts if name not in self.table.typed_numbers and self.survey(name).kind == kind)
        ways = {shown(self.table.cells(name)) for name in names} - {None}
        return ways.pop() if len(ways) == 1 else None

    def _parsed(self, column: str, parse: Callable[[pa.Array], np.ndarray], wanted: str) -> np.ndarray:
        cells = self.table.cells(column)
        values = _by_distinct(cells, parse)
        wrong = ~np.isfinite(values)
        wrong[wrong] = ~spellings.lack_value(cells.filter(wrong))
        self._refuse(
            column,
            wrong,
            f"is not a {wanted}. Mend or empty the cell, or list it in data.missing; "
            "for training, you can also list the column in data.categorical or data.ignore",
        )
        return values

    def _refuse(self, column: str, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            raise UserError(f"{self._quoted(column, wrong)} {problem}", PATH)

    def _quoted(self, column: str, rows: np.ndarray) -> str:
        row = int(rows.argmax())
        return f"{self.table.place(column, row)}: {self.table.cell(column, row)[:60]!r}"


def _is_numeric(cells: pa.Array) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def _dates(cells: pa.Array, day_first: bool) -> np.ndarray:
    return spellings.parse_dates(cells, day_first, FIRST_YEAR)


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


def _by_distinct(cells: pa.Array, function: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    encoded = cells.dictionary_encode()
    return function(encoded.dictionary)[encoded.indices.to_numpy()]


def _survey(cells: pa.Array) -> Survey:
    rows = np.flatnonzero(is_filled(cells))
    if len(rows) > _SAMPLE:  # not at even steps, which could fall in with a pattern of the rows
        rows = np.sort(np.random.default_rng(0).choice(rows, _SAMPLE, replace=False))
    cells = cells.take(rows)
    if len(cells) and (values := spellings.plain_numbers(cells, ".")) is not None and not np.isnan(values).all():
        return Survey("number")
    cells = cells.filter(~spellings.lack_value(cells))
    kinds: dict[Kind, Callable[[], list[np.ndarray]]] = {
        "number": lambda: [spellings.parse_numbers(cells, mark) for mark in ".,"],
        "date": lambda: [_dates(cells, day_first) for day_first in (True, False)],
    }
    for kind, readings in kinds.items():
        strays = cells.filter(np.isnan(readings()).all(0))
        if 2 * len(strays) < len(cells):
            return Survey(kind, strays[0].as_py() if len(strays) > max(2, len(cells) / 20) else None)
    return Survey("category")


def _seems_grouped(cells: pa.Array) -> bool:
    """1.200 beside 987: whatever keeps zeros at the end of a fraction would have written 987.000."""
    if not may_hold(cells, ".,") or not pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-0")).true_count:
        return False
    return pc.match_substring_regex(cells.filter(pc.ends_with(cells, "0")), _EITHER_MARK).true_count > 0


def _way_shown(cells: pa.Array, ways: tuple[Way, Way], parse: Callable[[pa.Array, Way], np.ndarray]) -> Way | None:
    """Of the first cell that can be read in only one way."""
    first, second = (np.isnan(parse(cells, way)) for way in ways)
    return ways[int(first[(first != second).argmax()])] if (first != second).any() else None


def _decimal_shown(cells: pa.Array) -> str | None:
    for part in (cells[:64], cells[64:]) if may_hold(cells, ".,") else ():  # as a rule, the first cells tell
        part = pc.unique(part.filter(pc.invert(pc.match_substring_regex(part, rf"{_EITHER_MARK}|^[^.,]*$"))))
        if mark := _way_shown(part, (".", ","), spellings.parse_numbers):
            return mark
    return None


def _day_first_shown(cells: pa.Array) -> bool | None:
    if spellings.plain_dates(cells) is not None:
        return None
    for part in cells[:_SAMPLE], cells[_SAMPLE:]:  # as a rule, the first cells tell
        if (way := _way_shown(pc.unique(part), (True, False), _dates)) is not None:
            return way
    return None
