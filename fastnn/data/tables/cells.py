"""What a cell means: missing, a number, a date or a name. Where spelling leaves doubt, nothing is guessed."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Literal

import numpy as np

from fastnn.data.tables.reading import PATH, Table, tidy
from fastnn.errors import UserError

Kind = Literal["number", "date", "category"]

_SPREADSHEET_ERRORS = {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_ABSENT = {"", "na", "n/a", "nan", "null", "\\n", "<na>", "?"} | _SPREADSHEET_ERRORS
_NO_NUMBER = _ABSENT | {"none", "nil", "-", "--", "–", "—", ".", "..", "nat", "missing"}  # elsewhere, these are names
_TRUTHS = ("true", "false", "yes", "no")

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|kr\.?)"
_AMOUNT = re.compile(rf"([-+(]?) ?{_CURRENCY}? ?([-+(]?)([\d.,' ]*\d[.,]?(?:[eE][-+]?\d+)?) ?(%?){_CURRENCY}? ?([-)]?)")
_DIGITS = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}([{group}' ])(?:\d{{2,3}}\1)*\d{{3}})(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?", re.ASCII
    )
    for mark, group in (".,", ",.")
}
_SPELLINGS = str.maketrans("−–’", "--'")
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

_DATE = re.compile(r"(\w{1,9})[-/. ]+(\w{1,9})[-/., ]+(\d{1,4})(?:,? (\d{1,2}):(\d\d)(?::(\d\d))? ?([ap]m)?)?")
_MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]


def category(cell: str) -> str:
    """The cell as a name, or "" if it is missing."""
    name = tidy(cell)
    lower = name.lower()
    return "" if lower in _ABSENT else lower if lower in _TRUTHS else name


def _lacks_value(cell: str) -> bool:
    return tidy(cell).lower() in _NO_NUMBER


def parse_number(cell: str, mark: str) -> float | None:
    """`mark` is the decimal mark. Takes thousands separators, currencies, percent and accountants' minus signs."""
    cell = tidy(cell).translate(_SPELLINGS)
    match = _AMOUNT.fullmatch(cell[2:-1] if cell.startswith('="') else cell.removeprefix("'"))
    if not match:
        return None
    first, second, digits, percent, last = match.groups()
    sign = first + second + last
    if sign not in ("", "+", "-", "()") or not _DIGITS[mark].fullmatch(digits):
        return None
    mantissa, _, exponent = re.sub(rf"[^\d{mark}e+-]", "", digits.lower()).replace(",", ".").partition("e")
    return float(f"{'-' * (sign in ('-', '()'))}{mantissa}e{int(exponent or 0) - 2 * bool(percent)}")


def parse_date(cell: str, day_first: bool) -> float | None:
    """Days since 1970."""
    cell = tidy(cell)
    with suppress(ValueError):
        if re.match(r"\d{4}-\d\d-\d\d", cell):
            moment = datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400
    if not (match := _DATE.fullmatch(re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", cell.lower()))):
        return None
    *parts, hour, minute, second, half = match.groups()
    if len(parts[0]) == 4 and parts[0].isdigit():
        year, month, day = parts
    else:
        month_first = parts[0].isalpha() or (parts[1].isdigit() and not day_first)
        month, day, year = parts if month_first else (parts[1], parts[0], parts[2])
    month = next((n for n, name in enumerate(_MONTHS, 1) if len(month) > 2 and name.startswith(month)), month)
    with suppress(ValueError):
        year = datetime.strptime(year, "%y" if len(year) == 2 else "%Y").year
        hour = int(hour or 0) % 12 + 12 * (half == "pm") if half else int(hour or 0)
        return (
            datetime(year, int(month), int(day), hour, int(minute or 0), int(second or 0), 0, UTC).timestamp() / 86400
        )
    return None


def _plain_numbers(cells: Sequence[str], mark: str) -> np.ndarray | None:
    """The quick way, for a column that Python itself reads once its decimal marks are points."""
    joined = "\0".join(cells)
    if "_" in joined or (mark == "," and "." in joined):
        return None
    with suppress(ValueError):
        values = np.array([float(cell or "nan") for cell in joined.replace(mark, ".").split("\0")])
        return None if np.isinf(values).any() else values
    return None


@dataclass
class Interpreter:
    """Reads a table's columns. `decimal` and `day_first` are the user's word; None leaves it to the file.

    The `usual_` values settle what the file leaves open: they are those of the table that a model was trained on.
    """

    table: Table
    decimal: str | None = None
    day_first: bool | None = None
    usual_decimal: str | None = None
    usual_day_first: bool | None = None

    def __post_init__(self) -> None:
        self.kind = cache(self._kind)

    def _kind(self, column: str) -> Kind:
        """What most of its cells are. Up to 1,000 of them, evenly spread, decide."""
        cells = list(filter(None, self.table.columns[column]))
        cells = cells[:: len(cells) // 1000 + 1]
        if cells and (plain := _plain_numbers(cells, ".")) is not None and not np.isnan(plain).any():
            return "number"
        cells = [cell for cell in cells if not _lacks_value(cell)]
        if 2 * sum(any(parse_number(cell, mark) is not None for mark in ".,") for cell in cells) > len(cells):
            return "number"
        if 2 * sum(any(parse_date(cell, way) is not None for way in (True, False)) for cell in cells) > len(cells):
            return "date"
        return "category"

    def categories(self, column: str) -> list[str]:
        names = {cell: category(cell) for cell in set(self.table.columns[column])}
        return [names[cell] for cell in self.table.columns[column]]

    def values(self, column: str, kind: Kind) -> np.ndarray:
        """Float64, with NaN where a cell is missing."""
        return self._dates(column) if kind == "date" else self._numbers(column)

    def _numbers(self, column: str) -> np.ndarray:
        cells = self.table.columns[column]
        mark = self.decimal or _decimal_shown(cells) or self.file_decimal or self.usual_decimal
        if mark is None and _has_marks(cells):
            # A point in a file with commas or tabs is a decimal point, unless something shows otherwise.
            doubtful = ".," if self.table.delimiter == ";" or _seems_grouped(cells) else ","
            self._refuse_doubt(
                column,
                lambda cell: any(m in cell for m in doubtful) and parse_number(cell, ".") != parse_number(cell, ","),
                "may have a decimal mark or a thousands separator: set data.decimal to '.' or ','",
            )
        if (values := _plain_numbers(cells, mark or ".")) is not None:
            return values
        return self._parsed(column, lambda cell: parse_number(cell, mark or "."), f"number like 1234{mark or '.'}5")

    def _dates(self, column: str) -> np.ndarray:
        ways = (self.day_first, _day_first_shown(self.table.columns[column]), self.file_day_first, self.usual_day_first)
        day_first = next((way for way in ways if way is not None), None)
        if day_first is None:
            self._refuse_doubt(
                column,
                lambda cell: parse_date(cell, True) != parse_date(cell, False),
                "may start with the day or the month: set data.day_first to true or false",
            )
        return self._parsed(column, lambda cell: parse_date(cell, bool(day_first)), "date like the others")

    @cached_property
    def file_decimal(self) -> str | None:
        columns = self.table.columns
        shown = (_decimal_shown(columns[name]) for name in columns if self.kind(name) == "number")
        marks = {mark for mark in shown if mark}
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def file_day_first(self) -> bool | None:
        columns = self.table.columns
        ways = {_day_first_shown(columns[name]) for name in columns if self.kind(name) == "date"} - {None}
        return ways.pop() if len(ways) == 1 else None

    def _refuse_doubt(self, column: str, is_doubtful: Callable[[str], bool], problem: str) -> None:
        for row, cell in enumerate(self.table.columns[column]):
            if is_doubtful(cell):
                raise UserError(f"{self.table.place(column, row)}: {cell!r} {problem}", PATH)

    def _parsed(self, column: str, parse: Callable[[str], float | None], wanted: str) -> np.ndarray:
        cells = self.table.columns[column]
        values = {cell: np.nan if _lacks_value(cell) else parse(cell) for cell in dict.fromkeys(cells)}
        for cell, value in values.items():
            if value is None or abs(value) == np.inf:
                raise UserError(
                    f"{self.table.place(column, cells.index(cell))}: {cell[:60]!r} is not a {wanted}. Mend or empty "
                    "the cell; for training, you can also list the column in data.categorical or data.ignore",
                    PATH,
                )
        return np.array([values[cell] for cell in cells], np.float64)


def _has_marks(cells: Sequence[str]) -> bool:
    return "." in (joined := "".join(cells)) or "," in joined or not joined.isascii()


def _seems_grouped(cells: Sequence[str]) -> bool:
    """1.200 beside 987: whatever keeps zeros at the end of a fraction would have written 987.000."""
    has_zero_at_end = any(cell.endswith("0") and _EITHER_MARK.fullmatch(cell) for cell in cells)
    return has_zero_at_end and any(cell.lstrip("-0").isdigit() for cell in cells)


def _decimal_shown(cells: Sequence[str]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for cell in cells if _has_marks(cells) else ():
        if ("." in cell or "," in cell) and not _EITHER_MARK.fullmatch(cell):
            possible = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(possible) == 1:
                return possible[0]
    return None


def _day_first_shown(cells: Sequence[str]) -> bool | None:
    for cell in dict.fromkeys(cells):
        possible = [way for way in (True, False) if parse_date(cell, way) is not None]
        if len(possible) == 1:
            return possible[0]
    return None
