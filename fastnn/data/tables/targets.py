"""From a table's target columns to what a loss takes: class numbers, rows of 0 and 1, or standardised amounts."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from fastnn.data import labels
from fastnn.data.labels import Targets
from fastnn.data.tables import spellings
from fastnn.data.tables.cells import Interpreter
from fastnn.data.tables.columns import MAX_VALUES, scale_of
from fastnn.data.tables.settings import LabelledTableSettings
from fastnn.data.tables.table import PATH, Table
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
TARGET, _TASK, _SEPARATOR = (("data", key) for key in ("target", "task", "label_separator"))
_FEW_CLASSES = 32  # so many are believed however short the table is


def chosen_task(cells: Interpreter, names: Sequence[str], settings: LabelledTableSettings, are_words: bool) -> str:
    """`are_words` is the user's word that the target holds names, whatever they look like."""
    task, name = settings.task, names[0]
    if settings.label_separator is not None:
        if task not in ("auto", "multi_label") or len(names) > 1:
            raise UserError("label_separator is for multi_label, with all of a row's labels in one column", _SEPARATOR)
        return "multi_label"
    if task == "classification" and len(names) > 1:
        raise UserError("classification takes one target: several columns are multi_label or regression", _TASK)
    if task != "auto":
        return task
    if not settings.standardize_targets:
        return "regression"
    if len(names) > 1:
        are_flags = all(_are_few(cells.table, each) and not (_flags(cells.table, each) < 0).any() for each in names)
        task = "multi_label" if are_flags else "regression"
        what = "all yes or no" if are_flags else "amounts"
        logger.info("%s are %s, so this is %s (see data.task).", labels.listed(names), what, task)
        return task
    if name in cells.table.nested and not are_words:
        return "multi_label"
    survey = cells.survey(name)
    if are_words or survey.kind != "number" or (survey.stray and _are_few(cells.table, name)):
        return "classification"
    values = cells.values(name, "number")
    distinct = np.unique(values[~np.isnan(values)])
    if labels.look_like_classes(distinct, len(values)):
        task = "classification"
    elif len(distinct) <= max(_FEW_CLASSES, len(values) // 100) and _are_codes(cells.table, name):
        logger.info("%s has numbers that are written as codes, so this is classification (see data.task).", name)
        return "classification"
    else:
        task = "regression"
    logger.info("%s has %d different numbers, so this is %s (see data.task).", name, len(distinct), task)
    return task


def _are_few(table: Table, name: str) -> bool:
    return len(table.cells(name).unique()) <= _FEW_CLASSES


def _are_codes(table: Table, name: str) -> bool:
    """As 007 is, or 1.10 beside 1.1: no amount is written so."""
    distinct = set(table.distinct(name)[0])
    has_twin = any(re.fullmatch(r"\d+\.\d*[1-9]0", cell) and cell[:-1] in distinct for cell in distinct)
    return has_twin or any(re.fullmatch(r"0\d+", cell) for cell in distinct)


def have_target(cells: Interpreter, names: Sequence[str], task: str, known: Targets | None) -> np.ndarray:
    """Which rows have all their targets."""
    if task == "regression":
        return ~np.isnan(_amounts(cells, names)).any(1)
    if task == "multi_label" and len(names) > 1:
        return ~np.logical_or.reduce([np.isnan(_flags(cells.table, name)) for name in names])
    if task == "multi_label":  # an empty cell is a row with no label
        return np.ones(len(cells.table), bool)
    distinct, rows = cells.table.distinct(names[0])
    if cells.kind(names[0]) == "number" and not (known is None and _are_codes(cells.table, names[0])):
        absent = spellings.lack_value(pa.array(distinct))
    else:  # among words, NA may be a class
        nothing = labels.ABSENT if known else {"", *labels.SPREADSHEET_ERRORS}
        absent = np.array([labels.name_of(cell).lower() in nothing for cell in distinct])
    if known:
        absent &= ~np.isin(distinct, known.class_names or ())
    return ~absent[rows]


def fitted_classes(table: Table, names: Sequence[str], task: str, separator: str | None) -> Targets:
    if len(names) > 1:
        return Targets(task, names, names)
    name = names[0]
    distinct, rows = table.distinct(name)
    counts = np.bincount(rows).tolist()
    if task == "multi_label":
        found: Counter[str] = Counter()
        for each, count in zip(_label_sets(name, distinct, separator), counts, strict=True):
            found.update(dict.fromkeys(each, count))
        distinct, counts = list(found), list(found.values())
    classes = labels.in_class_order(list(labels.tally(distinct, counts, name)))
    if not classes:
        raise UserError(f"the column {name!r} of {table.path} is empty", TARGET)
    if task == "classification" and len(classes) < 2:
        raise UserError(f"every row's {name} is {classes[0]!r}, so there is nothing to learn", TARGET)
    if task == "classification" and len(classes) > max(_FEW_CLASSES, len(table) / 2):
        raise UserError(
            f"{name} has {len(classes):,} different values in {len(table):,} rows ({labels.listed(classes, 3)}), too "
            "many to be classes. Write amounts as plain numbers; for several labels a row, set data.label_separator",
            TARGET,
        )
    labels.warn_of_twins(classes, name)
    if doubtful := [each for each in classes if each.lower() in labels.ABSENT]:
        message = "In %s, %s counts as a class. If it stands for no value, list it in data.missing."
        logger.warning(message, name, labels.listed(doubtful))
    return Targets(task, names, classes)


def fitted_scales(cells: Interpreter, names: Sequence[str], train: np.ndarray, standardize: bool) -> Targets:
    scales = [scale_of(name, cells.values(name, "number")[train]) if standardize else (0.0, 1.0) for name in names]
    return Targets("regression", names, None, [mean for mean, _ in scales], [std for _, std in scales])


def encoded(cells: Interpreter, names: Sequence[str], targets: Targets, separator: str | None) -> np.ndarray:
    table, classes = cells.table, targets.class_names or ()
    if targets.task == "regression":
        return ((_amounts(cells, names) - targets.mean) / targets.std).astype(np.float32)
    if targets.task == "multi_label":
        return _flag_columns(table, names) if len(names) > 1 else _multi_hot(table, names[0], classes, separator)
    distinct, rows = table.distinct(names[0])
    if not targets.as_typed and cells.kind(names[0]) == "number" and (labels.matched(distinct, classes) < 0).any():
        with suppress(UserError):
            values, rows = np.unique(cells.values(names[0], "number"), return_inverse=True)
            distinct = [np.format_float_positional(value, trim="-") for value in values]
    return labels.numbered(distinct, classes, lambda at: table.place(names[0], int((rows == at).argmax())))[rows]


def _amounts(cells: Interpreter, names: Sequence[str]) -> np.ndarray:
    return np.stack([cells.values(name, "number") for name in names], 1)


def _flags(table: Table, name: str) -> np.ndarray:
    """1 for yes, 0 for no, NaN for an empty cell, and -1 for anything else."""
    distinct, rows = table.distinct(name)
    meanings = {"": np.nan, "0": 0, "1": 1, **labels.TRUTHS}
    return np.array([meanings.get(labels.loosely(cell), -1) for cell in distinct], np.float32)[rows]


def _flag_columns(table: Table, names: Sequence[str]) -> np.ndarray:
    flags = np.stack([_flags(table, name) for name in names], 1)
    for row, column in np.argwhere(flags < 0)[:1].tolist():
        place, cell = table.place(names[column], row), table.cell(names[column], row)
        raise UserError(f"{place}: {cell!r} is not 1 or 0, yes or no, or true or false, as a label must be", PATH)
    return flags


def _label_sets(name: str, cells: Sequence[str], separator: str | None) -> list[list[str]]:
    """A cell may also be a list, as Parquet and JSON have them and as pandas prints them."""
    sets = []
    for cell in cells:
        found = _as_list(cell)
        if found and _is_vector(found):
            raise UserError(
                f"{name} holds vectors, such as {cell[:60]}, and a list must name its row's labels: do that, or give "
                "each number a column, and list those in data.target",
                TARGET,
            )
        if found is None and separator is None and cell:
            raise UserError(
                f"set data.label_separator to what stands between the labels in {name}, as in {cell[:60]!r}", _TASK
            )
        found = cell.split(separator) if found is None else found
        sets.append([label for each in found if (label := labels.name_of(str(each)))])
    return sets


def _is_vector(items: Sequence[object]) -> bool:
    """Amounts, or a 0 or a 1 for each label."""
    return any(isinstance(each, float) for each in items) or (len(items) > 2 and all(each in (0, 1) for each in items))


def _as_list(cell: str) -> Sequence[object] | None:
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError):
            # NumPy prints no commas, and Python would join the strings.
            return list(ast.literal_eval(re.sub(r"'\s+'", "', '", cell)))
    return None


def _multi_hot(table: Table, name: str, classes: Sequence[str], separator: str | None) -> np.ndarray:
    if len(table) * len(classes) > MAX_VALUES:
        problem = f"{len(table):,} rows of {len(classes):,} labels are past the limit of {MAX_VALUES:,} values"
        raise UserError(f"{problem}: check data.label_separator, or keep the commoner labels", TARGET)
    distinct, rows = table.distinct(name)
    sets = _label_sets(name, distinct, separator)
    found = [label for each in sets for label in each]
    numbers, owners = labels.matched(found, classes), np.repeat(np.arange(len(sets)), [len(each) for each in sets])
    if unknown := sorted({found[at] for at in np.flatnonzero(numbers < 0)}):
        logger.warning(
            "%s: these labels were not in training, and are not scored: %s.", table.path, labels.listed(unknown)
        )
    hot = np.zeros((len(sets), len(classes)), np.float32)
    hot[owners[numbers >= 0], numbers[numbers >= 0]] = 1
    return hot[rows]
