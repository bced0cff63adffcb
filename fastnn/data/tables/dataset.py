"""`data.type: csv`. Scales, categories and tokens are learned from the training rows alone."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.data import cache, labels, order, stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor
from fastnn.data.resident import ArrayDataset, Samples
from fastnn.data.tables.cells import Interpreter, Kind, category
from fastnn.data.tables.preprocessor import Column, Dialect, TablePreprocessor, column_values
from fastnn.data.tables.reading import DELIMITERS, PATH, read_table
from fastnn.data.tables.settings import CsvSettings
from fastnn.data.text import tokenizers
from fastnn.data.text.preprocessor import chosen_context
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
MAX_CATEGORIES = 256
_FEW_CATEGORIES = 32  # with more, those that occur once are left out
_FEW_WHOLE_NUMBERS = 20
_TARGET = ("data", "target")


def open_csv(settings: CsvSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    known = stored.expected(fitted, TablePreprocessor)
    cells, name, values = _labelled_rows(settings.path, settings, known)
    class_names = known.target.categories if known else _class_names(values, name) if isinstance(values, list) else ()
    train, val = np.arange(len(values)), np.arange(0)
    val_path = None if settings.val_fraction == 1 else settings.val_path  # `eval` of all of `path`
    if val_path is None:
        strata = _class_numbers(cells, name, values, class_names) if class_names else np.zeros(len(values))
        split_seed = seed if settings.split_seed is None else settings.split_seed
        train, val = order.split(strata, settings.val_fraction, split_seed)

    if known:
        preprocessor, inputs = known, known.encode(cells)
    else:
        target = Column(name, "category" if class_names else "number", categories=class_names)
        if not class_names and settings.standardize_targets:
            target = _scaled(name, "number", values[train])
        day_first = cells.file_day_first if settings.day_first is None else settings.day_first
        dialect = Dialect(cells.table.delimiter, settings.decimal or cells.file_decimal, day_first, settings.encoding)
        preprocessor = TablePreprocessor(dialect, target)
        if settings.text is None:
            inputs = _fit_columns(preprocessor, cells, train, settings)
        else:
            inputs = _fit_text(preprocessor, cells, train, settings, needs)
    samples = Samples(inputs, _targets(cells, name, values, preprocessor.target))
    held = samples.take(val)
    if val_path:
        cells, name, values = _labelled_rows(val_path, settings, preprocessor)
        val = np.arange(len(values))
        held = Samples(preprocessor.encode(cells), _targets(cells, name, values, preprocessor.target))
    scales = [
        (column.mean, column.std, list(column.categories)) for column in (preprocessor.target, *preprocessor.columns)
    ]
    fingerprint = cache.fingerprint(samples.inputs, samples.targets, held.inputs, held.targets, repr(scales))
    dataset = ArrayDataset(
        preprocessor.info(), {"train": samples.take(train), "val": held}, preprocessor, fingerprint, settings.path
    )
    dataset.names = {"val": [f"{cells.table.path.name}:{cells.table.lines[row]}" for row in val.tolist()]}
    return dataset


def _class_numbers(cells: Interpreter, name: str, values: list[str], class_names: Sequence[str]) -> np.ndarray:
    return labels.numbered(values, class_names, lambda row: cells.table.place(name, row))


def _targets(cells: Interpreter, name: str, values: Any, target: Column) -> np.ndarray:
    if target.categories:
        return _class_numbers(cells, name, values, target.categories)
    return ((values - target.mean) / target.std).astype(np.float32)[:, None]


def _labelled_rows(path: Path, settings: CsvSettings, known: TablePreprocessor | None) -> tuple[Interpreter, str, Any]:
    """The rows that have a target, the target's column, and a list of class names or an array of values."""
    table = read_table(path, [settings.target], _TARGET, settings.delimiter or DELIMITERS, settings.encoding)
    name = table.find(settings.target, _TARGET)
    cells = Interpreter(table, settings.decimal, settings.day_first, *(known.dialect.usual(table) if known else ()))
    is_named = cells.kind(name) != "number" or any(
        table.find(n, ("data", "categorical")) == name for n in settings.categorical
    )
    task = known.info().task if known else settings.task
    if task == "auto" and not settings.standardize_targets:
        task = "regression"
    values: Any
    if task == "classification" and not is_named:
        try:
            values = cells.values(name, "number")
        except UserError:  # such as 1, 2, 3 and "many"
            is_named = True
    if is_named and task != "regression":
        values = [category(cell) for cell in table.columns[name]]
    else:
        values = cells.values(name, "number")
        distinct = np.unique(values[~np.isnan(values)])
        if task == "auto":
            is_few = len(distinct) <= min(_FEW_WHOLE_NUMBERS, len(values) / 2) and (distinct % 1 == 0).all()
            task = "classification" if is_few else "regression"
            logger.info("%s has %d different numbers, so this is %s (see data.task).", name, len(distinct), task)
        if task == "classification":
            values = ["" if np.isnan(value) else np.format_float_positional(value, trim="-") for value in values]
    present = [bool(value) for value in values] if isinstance(values, list) else (~np.isnan(values)).tolist()
    if not any(present):
        raise UserError(f"the column {name!r} of {table.path} is empty", _TARGET)
    if not all(present):
        lines = [line for line, has in zip(table.lines, present, strict=True) if not has]
        logger.warning("%s: skipping the lines that have no %s: %s.", table.path, name, labels.listed(lines, 5))
        cells = replace(cells, table=table.keep(present))
        values = [value for value in values if value] if isinstance(values, list) else values[present]
    return cells, name, values


def _class_names(values: list[str], column: str) -> list[str]:
    names = sorted(set(values))
    if len(names) < 2:
        raise UserError(f"every row's {column} is {names[0]!r}, so there is nothing to learn", _TARGET)
    if len(names) > max(_FEW_CATEGORIES, len(values) / 2):
        raise UserError(
            f"{column} has {len(names):,} different values in {len(values):,} rows ({labels.listed(names, 3)}), "
            "too many to be classes. If they are amounts, write them as plain numbers",
            _TARGET,
        )
    labels.warn_of_twins(names, column)
    try:
        return sorted(names, key=float)
    except ValueError:
        return names


def _scaled(name: str, kind: Kind, values: np.ndarray) -> Column:
    present = values[~np.isnan(values)]
    if not len(present):
        return Column(name, "category")
    with np.errstate(all="ignore"):
        mean, std = float(present.mean()), float(present.std()) if present.max() > present.min() else 1.0
    if not (np.isfinite(mean) and 0 < std < np.inf):
        raise UserError(f"the numbers in the column {name!r} are too large or too small to scale", PATH)
    return Column(name, kind, mean, std, flags_missing=len(present) < len(values))


def _one_hot(name: str, values: Sequence[str]) -> Column:
    counts = Counter(values)
    ranked = sorted(counts, key=lambda value: (-counts[value], value))
    if len(ranked) > _FEW_CATEGORIES:
        ranked = [value for value in ranked[:MAX_CATEGORIES] if counts[value] > 1]
    kept = sorted(ranked) if any(ranked) else []
    labels.warn_of_twins(kept, name)
    if kept and len(kept) < len(counts):
        logger.info("%s has %d different values, of which the commonest %d are used.", name, len(counts), len(kept))
    return Column(name, "category", categories=kept)


def _fit_columns(
    preprocessor: TablePreprocessor, cells: Interpreter, train: np.ndarray, settings: CsvSettings
) -> np.ndarray:
    table = cells.table
    ignored = {preprocessor.target.name, *(table.find(name, ("data", "ignore")) for name in settings.ignore)}
    categorical = {table.find(name, ("data", "categorical")) for name in settings.categorical}
    columns, values = [], []
    for name in (name for name in table.columns if name not in ignored):
        kind = "category" if name in categorical else cells.kind(name)
        found = column_values(cells, name, kind)
        if kind == "category":
            column = _one_hot(name, [found[row] for row in train.tolist()])
        else:
            column = _scaled(name, kind, found[train])
            if kind == "number" and len(found) > _FEW_CATEGORIES and (np.diff(found) == 1).all():
                logger.warning(
                    "%s only counts the rows. Unless their order should matter, put it in data.ignore.", name
                )
        if column.width:
            columns.append(column)
            values.append(found)
        else:
            logger.warning("Leaving out %s: it is empty, or no value repeats. For free text, set data.text.", name)
    if not columns:
        raise UserError(f"{table.path} has no column to predict from. For a column of free text, set data.text", PATH)
    preprocessor.columns = columns
    return preprocessor.features(values)


def _fit_text(
    preprocessor: TablePreprocessor, cells: Interpreter, train: np.ndarray, settings: CsvSettings, needs: ModelNeeds
) -> np.ndarray:
    column = cells.table.find(str(settings.text), ("data", "text"))
    if column == preprocessor.target.name:
        raise UserError(f"{column} cannot be both the text and the target", ("data", "text"))
    texts = cells.table.columns[column]
    seen = [texts[row] for row in train.tolist()]
    name = tokenizers.chosen_name(settings.tokenizer, needs.tokenizer, settings.allow_other_tokenizer) or "char"
    tokenizer: tokenizers.Tokenizer
    if name == "char":
        tokenizer = tokenizers.CharTokenizer.of(seen, has_unknown=True)
    else:
        tokenizer = (
            tokenizers.SubwordTokenizer.trained(seen, settings.vocab_size) if name == "bpe" else tokenizers.named(name)
        )
    encoded = tokenizer.encode_each(texts)
    if not (longest := max(len(encoded[row]) for row in train)):
        raise UserError(f"the column {column!r} of {cells.table.path} is empty", ("data", "text"))
    context = chosen_context(settings.context, needs, default=512)
    preprocessor.text, preprocessor.tokenizer = column, tokenizer
    preprocessor.length = settings.context or min(context, -(-longest // 8) * 8)
    preprocessor.pad_id = tokenizer.size if tokenizer.end_of_text is None else tokenizer.end_of_text
    return preprocessor.padded(encoded)
