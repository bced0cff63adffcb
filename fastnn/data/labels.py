"""Labels and categories. They are text as typed; their numbers are fixed once, stored, and matched by name."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastnn.errors import Key, UserError

logger = logging.getLogger("fastnn")
MAX_CLASSES = 1_000_000
SPREADSHEET_ERRORS = {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
ABSENT = {"", "na", "n/a", "nan", "null", "\\n", "<na>", "?"} | SPREADSHEET_ERRORS  # as programs write "no value"
TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_FEW_WHOLE_NUMBERS = 20
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_FULL_WIDTH = {point + 0xFEE0: point for point in range(0x21, 0x7F)}
_WHOLE = re.compile(r"(-?\d+)(?:[.,]00?)?")


@dataclass(frozen=True)
class Targets:
    """What a model's outputs stand for. Plain JSON values, since a checkpoint stores it."""

    task: str
    names: Sequence[str] = ()  # the columns
    class_names: Sequence[str] | None = None
    mean: Sequence[float] = ()  # of a regression's targets, which the model learns standardised
    std: Sequence[float] = ()
    as_typed: bool = True  # False in format 1, which named a class of numbers by its value

    @property
    def outputs(self) -> int:
        return len(self.class_names or self.mean)


def name_of(text: str) -> str:
    """As it looks: no invisible characters, one kind of space, and accents joined to their letters."""
    return " ".join((text if text.isascii() else unicodedata.normalize("NFC", text).translate(_INVISIBLE)).split())


def plain(text: str) -> str:
    """`name_of`, with full-width letters and digits as ASCII."""
    return name_of(text if text.isascii() else text.translate(_FULL_WIDTH))


def loosely(name: str) -> str:
    """What is left of a name whichever program saves it: 4.0 is 4, TRUE is true, and NA is nothing."""
    name = plain(name)
    if (lower := name.lower()) in ABSENT or lower in TRUTHS:
        return "" if lower in ABSENT else lower
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name


def tally(cells: Sequence[str], counts: Sequence[int], place: object) -> Counter[str]:
    """How often each name occurs. Spellings of one value count as the commonest of them, with a line."""
    names = [name_of(cell) for cell in cells]
    are_whole = all(_WHOLE.fullmatch(name) or name.lower() in ABSENT for name in names)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name, count in zip(names, counts, strict=True):
        if count:
            is_value = name.lower() in TRUTHS or (are_whole and name.lower() not in ABSENT)
            spellings[loosely(name) if is_value else name][name] += count
    looks: dict[str, list[str]] = defaultdict(list)
    for cell, name, count in zip(cells, names, counts, strict=True):
        looks[name] += [ascii(cell)] if count else []
    found: Counter[str] = Counter()
    for each in spellings.values():
        found[min(each, key=lambda name: (-each[name], len(name), name))] = each.total()
    if merged := [" = ".join(sorted(each)) for each in (*spellings.values(), *looks.values()) if len(each) > 1]:
        logger.info("In %s, these spellings count as one: %s.", place, listed(merged, 4))
    return found


def in_order(names: Sequence[str]) -> list[str]:
    """Alphabetical, in a way that does not depend on how truth or a missing value is spelled."""
    return sorted(names, key=lambda name: (key if (key := loosely(name)) in ("", *TRUTHS) else name, name))


def in_class_order(names: Sequence[str]) -> list[str]:
    """By value, if all are numbers."""
    try:
        return sorted(names, key=lambda name: (float(loosely(name)), name))
    except ValueError:
        return in_order(names)


def matched(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each name's place in `known`, or -1. A name that is not there as typed may be the only one `loosely` like it."""
    exact = {name: number for number, name in enumerate(known)}
    keys = [loosely(name) for name in known]
    counts = Counter(keys)
    alike = {key: number for number, key in enumerate(keys) if counts[key] == 1 or key == known[number]}
    found = {name: exact.get(name, exact.get(name_of(name), alike.get(loosely(name), -1))) for name in set(names)}
    return np.array([found[name] for name in names], np.int64)


def look_like_classes(distinct: np.ndarray, samples: int) -> bool:
    """Whether a target with these different numbers is more likely a class than an amount."""
    return len(distinct) <= min(_FEW_WHOLE_NUMBERS, samples / 2) and bool((distinct % 1 == 0).all())


def rarest(has_label: np.ndarray) -> np.ndarray:
    """Strata for a split of multi-label rows: the rarest label of each, or -1."""
    rarest_first = has_label[:, np.argsort(has_label.sum(0), kind="stable")]
    strata = np.where(rarest_first.any(1), rarest_first.argmax(1), -1)
    # Every stratum gives a row to validation, so many small ones would swell it.
    _, inverse, counts = np.unique(strata, return_inverse=True, return_counts=True)
    return np.where(counts[inverse] < 5, -1, strata)


def checked(labels: np.ndarray, classes: int, place: str, key: Key = ("data", "path")) -> np.ndarray:
    """`labels` as int64."""
    wrong = (labels < 0) | (labels >= classes)
    if wrong.any():
        sample = int(wrong.argmax())
        raise UserError(
            f"{place}: sample {sample} has the label {labels[sample]}, and {classes} classes are numbered 0 to "
            f"{classes - 1}. Renumber them",
            key,
        )
    return labels.astype(np.int64)


def numbered(names: Sequence[str], class_names: Sequence[str], place: Callable[[int], str]) -> np.ndarray:
    """The class number of each sample's name."""
    labels = matched(names, class_names)
    if (labels < 0).any():
        sample = int(labels.argmin())
        raise UserError(
            f"{place(sample)}: the class {names[sample]!r} is not among those of training: {listed(class_names)}",
            ("data", "path"),
        )
    return labels


def warn_of_twins(names: Sequence[str], place: object) -> None:
    counts = Counter(plain(name).casefold().strip(". ") for name in names)
    if twins := [name for name in names if counts[plain(name).casefold().strip(". ")] > 1]:
        logger.warning(
            "In %s, these differ only in case, width, a full stop or a space, and count as different: %s.",
            place,
            listed(twins, 6),
        )


def listed(names: Sequence[object] | np.ndarray, most: int = 12) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
