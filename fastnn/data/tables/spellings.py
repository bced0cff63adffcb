"""Numbers and dates as people write them, a column at a time. What is neither comes out as NaN."""

from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnn.data import labels
from fastnn.data.tables.table import mask, may_hold, nulled

_NO_VALUE = labels.ABSENT | {"none", "nil", "-", "--", "–", "—", ".", "..", "nat", "missing"}  # among numbers or dates
_USUAL_NO_VALUE = sorted({"NaN", "NaT", "None", *_NO_VALUE, *map(str.upper, _NO_VALUE)})

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|kr\.?)"
_AMOUNT = (
    rf"""^['’]?(?P<first>[-+(]?) ?{_CURRENCY}? ?(?P<second>[-+(]?)(?P<digits>[\d.,'’ ]*\d[.,]?)"""
    rf"""(?:[eE]\+?(?P<exponent>-?\d{{1,4}}))? ?(?P<percent>%?){_CURRENCY}? ?(?P<last>[-)]?)$"""
)
_NEGATIVE = ["-", "()"]

_ISO_DATE = r"^\d{4}-\d\d-\d\d"
_DAY_AND_TIME = r"^\w+[-/.]\w+[-/.]\d+ \d+:"
_YEAR = r"((?:19|20)\d\d)"
_DATE = (
    r"^(?P<first>\w{1,9})[-/. ]+(?P<second>\w{1,9})[-/., ]+(?P<third>\d{1,4})"
    r"(?:,? (?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<seconds>[0-5]\d))? ?(?P<half>[ap]m)?)?$"
)
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:end]: number for number, name in enumerate(_MONTHS, 1) for end in range(3, len(name) + 1)}
_SECONDS_A_DAY = 86400


def _plain(cells: pa.Array) -> pa.Array:
    """`labels.plain` of each, which only a rare cell needs."""
    if not may_hold(cells, " \t\n"):
        return cells
    odd = pc.match_substring_regex(cells, r"[^ -~€£¥]|  ").fill_null(False)
    return pc.replace_with_mask(cells, odd, pa.array(map(labels.plain, cells.filter(odd).to_pylist()), pa.string()))


def lack_value(cells: pa.Array) -> np.ndarray:
    return mask(pc.is_in(pc.utf8_lower(_plain(cells)), pa.array(_NO_VALUE)))


def _without_blanks(cells: pa.Array) -> pa.Array:
    return nulled(cells, pc.is_in(cells, pa.array(_USUAL_NO_VALUE)))


def plain_numbers(cells: pa.Array, mark: str) -> np.ndarray | None:
    """The quick way, if Arrow itself reads every cell that is not blank, once the decimal mark is a point."""
    if mark == ",":
        if may_hold(cells, ".") and pc.match_substring(cells, ".").true_count:
            return None
        validity, offsets, data = cells.buffers()  # byte for byte, which is several times as fast as Arrow's search
        buffers = [validity, offsets, pa.py_buffer(bytes(data or b"").replace(b",", b"."))]
        cells = pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)
    with suppress(pa.ArrowInvalid):
        _without_blanks(cells[:256]).cast(pa.float64())  # a cast goes on past its first failure, and slowly
        return _without_blanks(cells).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def usual_numbers(cells: pa.Array, mark: str) -> np.ndarray | None:
    """`plain_numbers`, also for a column that a spreadsheet formatted as thousands, a currency or percent."""
    if (values := plain_numbers(cells, mark)) is not None:
        return values
    separator, cells = "," if mark == "." else ".", _without_blanks(cells)
    number = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+)(?:[{mark}]\d+)?"
    form = rf"^(?:(?:-?[$€£]?|[$€£]-){number}|-?{number} ?[%€])$"
    if any(pc.match_substring_regex(part, form).false_count for part in (cells[:256], cells)):
        return None
    data = bytes(cells.buffers()[2] or b"")
    for old, new in {**dict.fromkeys(f"{separator}$€£ ", ""), "%": "e-2"}.items():
        cells = pc.replace_substring(cells, old, new) if old.encode() in data else cells
    return plain_numbers(cells.fill_null(""), mark)


def parse_numbers(cells: pa.Array, mark: str) -> np.ndarray:
    """`mark` is the decimal mark. Takes thousands separators, currencies, percent and accountants' minus signs."""
    cells = pc.replace_substring_regex(_plain(cells), r'^="(.*)"$', r"\1")  # Excel's way to keep leading zeros
    cells = pc.replace_substring_regex(cells, "[−–]", "-")
    first, second, digits, exponent, percent, last = pc.extract_regex(cells, _AMOUNT).flatten()
    separators = "'’ " + ("," if mark == "." else ".")
    grouped = "|".join(rf"[1-9]\d{{0,2}}[{each}](?:\d{{2,3}}[{each}])*\d{{3}}" for each in separators)
    sign = pc.binary_join_element_wise(first, second, last, "")
    is_number = pc.and_(
        pc.match_substring_regex(digits, rf"^(?:\d*|{grouped})(?:[{mark}]\d*)?$"),
        pc.is_in(sign, pa.array(["", "+", *_NEGATIVE])),
    )
    for each in separators:
        digits = pc.replace_substring(digits, each, "")
    # In the exponent, so that 7% is the float nearest to 0.07.
    power = _whole(exponent, default=0) - 2 * mask(pc.equal(percent, "%").fill_null(False))
    text = pc.binary_join_element_wise(pc.replace_substring(digits, ",", "."), pa.array(power).cast(pa.string()), "e")
    values = nulled(text, pc.invert(is_number)).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(mask(pc.is_in(sign, pa.array(_NEGATIVE))), -values, values)


def _whole(cells: pa.Array, default: int = -1) -> np.ndarray:
    is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))
    return nulled(cells, pc.invert(is_whole)).cast(pa.int64()).fill_null(default).to_numpy()


def plain_dates(cells: pa.Array) -> np.ndarray | None:
    """The quick way, if every cell that is not blank follows ISO 8601. Days since 1970."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            _without_blanks(cells[:256]).cast(pa.timestamp("us", zone))
            moments = _without_blanks(cells).cast(pa.timestamp("us", zone)).cast(pa.int64())
            return moments.to_numpy(zero_copy_only=False) / 1e6 / _SECONDS_A_DAY
    return None


def _date_fields(cells: pa.Array) -> list[pa.Array]:
    """A month stands for its first day."""
    text = pc.replace_substring_regex(pc.utf8_lower(cells), r"(\d)(?:st|nd|rd|th)\b", r"\1")
    text = pc.replace_substring_regex(text, rf"^{_YEAR}[-/](\d\d)$", r"\1/\2/1")
    text = pc.replace_substring_regex(text, rf"^(\d\d|[a-z]{{3,9}})[-/ ]{_YEAR}$", r"\2/\1/1")
    return [field.fill_null("") for field in pc.extract_regex(text, _DATE).flatten()]


def _digits_in(field: pa.Array) -> np.ndarray:
    return np.where(_whole(field) >= 0, pc.binary_length(field).to_numpy(), 0)


def have_short_years(cells: pa.Array) -> np.ndarray:
    short = ~mask(pc.match_substring_regex(cells, r"\d{4}"))  # so far, those that may
    encoded = cells.filter(short).dictionary_encode()
    first, _, third, *_ = _date_fields(_plain(encoded.dictionary))
    short[short] = ((_digits_in(first) != 4) & (_digits_in(third) == 2))[encoded.indices.to_numpy()]
    return short


def parse_dates(cells: pa.Array, day_first: bool, first_year: int) -> np.ndarray:
    """Days since 1970. A year of two digits is among the hundred that start with `first_year`."""

    def seconds(parts: pa.Array, day: str = "") -> np.ndarray:
        encoded = parts.dictionary_encode()
        days = _days(pc.binary_join_element_wise(day, encoded.dictionary, ""), day_first, first_year)
        return np.rint(days * _SECONDS_A_DAY)[encoded.indices.to_numpy()]

    # Moments seldom repeat, but their days and their times do: each of those is parsed once.
    values, is_timed = np.full(len(cells), np.nan), mask(pc.match_substring_regex(cells, _DAY_AND_TIME))
    if is_timed.any():
        halves = pc.split_pattern(cells.filter(is_timed), " ", max_splits=1).flatten()
        values[is_timed] = (seconds(halves[::2]) + seconds(halves[1::2], "1970/1/1 ")) / _SECONDS_A_DAY
    rest = np.isnan(values)
    values[rest] = _days(cells.filter(rest), day_first, first_year)
    return values


def _days(cells: pa.Array, day_first: bool, first_year: int) -> np.ndarray:
    cells = _plain(cells)
    first, second, third, hour, minute, seconds, half = _date_fields(cells)
    year_leads = _digits_in(first) == 4
    month_leads = ~year_leads & ((_digits_in(first) == 0) | ((_digits_in(second) > 0) & (not day_first)))
    year = np.where(year_leads, _whole(first), _whole(third))
    month = np.where(month_leads, _month(first), _month(second))
    day = np.select([year_leads, month_leads], [_whole(third), _whole(second)], _whole(first))
    is_short = ~year_leads & (_digits_in(third) == 2)
    year = np.where(is_short, first_year + (year - first_year) % 100, year)
    hours = _whole(hour, default=0)
    hours = np.where(mask(pc.equal(half, "")), hours, hours % 12 + 12 * mask(pc.equal(half, "pm")))

    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    is_date = (year_leads | is_short | (_digits_in(third) == 4)) & (month >= 1) & (month <= 12) & (hours < 24)
    is_date &= days.astype("datetime64[M]") == months  # no 30 February
    moments = _SECONDS_A_DAY * days.astype(np.int64) + 3600 * hours + 60 * _whole(minute, 0) + _whole(seconds, 0)
    values = np.where(is_date, moments / _SECONDS_A_DAY, np.nan)
    rest = ~is_date & mask(pc.match_substring_regex(cells, _ISO_DATE))  # with a T, a fraction or a time zone
    values[rest] = [_iso_days(cell) for cell in cells.filter(rest).to_pylist()]
    return values


def _month(field: pa.Array) -> np.ndarray:
    named = pa.array(_MONTH_NUMBERS.values()).take(pc.index_in(field, pa.array(_MONTH_NUMBERS.keys())))
    return np.maximum(named.fill_null(-1).to_numpy(), _whole(field))


def _iso_days(cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY
