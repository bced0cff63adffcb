"""Checks on class labels, made once on the host so that no device meets a bad one."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fastnn.errors import Key, UserError

MAX_CLASSES = 1_000_000


def checked(labels: np.ndarray, classes: int, place: str, key: Key = ("data", "path")) -> np.ndarray:
    """`labels` as int64."""
    wrong = (labels < 0) | (labels >= classes)
    if wrong.any():
        sample = int(wrong.argmax())
        raise UserError(
            f"{place}: sample {sample} has the label {labels[sample]}, and {classes} classes are numbered 0 to "
            f"{classes - 1}",
            key,
        )
    return labels.astype(np.int64)


def numbered(names: Sequence[str], class_names: Sequence[str], place: Callable[[int], str]) -> np.ndarray:
    """The class number of each sample's name."""
    numbers = {name: number for number, name in enumerate(class_names)}
    labels = np.array([numbers.get(name, -1) for name in names], np.int64)
    if (labels < 0).any():
        sample = int(labels.argmin())
        raise UserError(
            f"{place(sample)}: the class {names[sample]!r} is not among those of training: {listed(class_names)}",
            ("data", "path"),
        )
    return labels


def warn_of_twins(names: Sequence[str], place: object) -> None:
    counts = Counter(name.casefold().strip(". ") for name in names)
    if twins := [name for name in names if counts[name.casefold().strip(". ")] > 1]:
        logging.getLogger("fastnn").warning(
            "In %s, these differ only in case, a full stop or a space, and count as different: %s.",
            place,
            listed(twins, 6),
        )


def listed(names: Sequence[object], most: int = 12) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
