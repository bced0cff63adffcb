"""`data.type: table`. Scales, categories and tokens are learned from the training rows alone."""

import logging
from dataclasses import replace

import numpy as np

from fastnn.data import cache, labels, stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor, Split
from fastnn.data.resident import ArrayDataset, Samples
from fastnn.data.tables import columns, texts
from fastnn.data.tables.labelled import Labelled, read_labelled
from fastnn.data.tables.one_hot import CodedDataset, OneHot
from fastnn.data.tables.preprocessor import TablePreprocessor
from fastnn.data.tables.published import PublishedTexts
from fastnn.data.tables.settings import CsvSettings
from fastnn.data.tables.table import PATH
from fastnn.data.text.preprocessor import chosen_context
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_BLOCK = 4096  # rows


def open_table(settings: CsvSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    known = stored.expected(fitted, TablePreprocessor)
    earlier = needs.earlier if isinstance(needs.earlier, TablePreprocessor) else None
    targets, dialect = (known.targets, known.dialect) if known else (None, None)
    if isinstance(known, PublishedTexts):
        known, dialect = known.with_columns(settings.text_columns), None
    found = read_labelled(settings, seed, targets, dialect, settings.categorical, earlier.targets if earlier else None)
    train = found.parts["train"]
    if known is None and earlier is not None:
        known = _continued(earlier, found, settings, needs)
    preprocessor, inputs = (known, known.coded(train.file)) if known else _fitted(found, settings, needs)
    one_hot = OneHot(preprocessor.columns)
    stays_coded = one_hot.saves_memory(len(inputs))

    def as_held(rows: np.ndarray) -> np.ndarray:
        return rows if stays_coded else one_hot.expanded(rows)

    inputs = as_held(inputs)
    held: dict[Split, Samples] = {
        split: Samples(
            inputs[part.rows] if part.file is train.file else as_held(preprocessor.coded(part.file)), part.targets
        )
        for split, part in found.parts.items()
        if split != "train"
    }
    whole, val = (one_hot.blocks(each) if stays_coded else each for each in (inputs, held["val"].inputs))
    fingerprint = cache.fingerprint(whole, train.file_targets, val, held["val"].targets, _scales(preprocessor))
    samples: dict[Split, Samples] = {"train": Samples(_moved_to_front(inputs, train.rows), train.targets), **held}
    facts = preprocessor.info(), samples, preprocessor, fingerprint, settings.path
    dataset = CodedDataset(*facts, one_hot) if stays_coded else ArrayDataset(*facts)
    dataset.names = {split: found.parts[split].names for split in held}
    return dataset


def _fitted(found: Labelled, settings: CsvSettings, needs: ModelNeeds) -> tuple[TablePreprocessor, np.ndarray]:
    """And the coded inputs of all rows of `path`."""
    cells, train, table = found.parts["train"].file, found.parts["train"].rows, found.parts["train"].file.table
    if settings.text_columns:
        for name in settings.text_columns:
            if table.find(name, texts.TEXT) in found.targets.names:
                raise UserError(f"{name} cannot be both the text and the target", texts.TEXT)
        text, ids = texts.fitted(table, train, settings, needs)
        return TablePreprocessor(found.dialect, found.targets, text=text), ids
    unused = _unused(found, settings)
    categorical = {table.find(name, ("data", "categorical")) for name in settings.categorical}
    kept, codes = columns.fitted(cells, (name for name in table.columns if name not in unused), categorical, train)
    if not kept:
        raise UserError(f"{table.path} has no column to predict from. For a column of free text, set data.text", PATH)
    return TablePreprocessor(found.dialect, found.targets, kept), columns.coded(kept, codes)


def _continued(
    earlier: TablePreprocessor, found: Labelled, settings: CsvSettings, needs: ModelNeeds
) -> TablePreprocessor:
    """The inputs of the run that the model starts from, which its weights stand on, with these targets."""
    table, text = found.parts["train"].file.table, earlier.text
    if len(settings.text_columns) != (len(text.columns) if text else 0):
        raise UserError(f"the pretrained model's inputs are {labels.listed(earlier.input_names)}", texts.TEXT)
    if text is not None:
        text = replace(text, columns=[table.find(name, texts.TEXT) for name in settings.text_columns])
        if settings.context:
            text = replace(text, length=chosen_context(settings.context, needs), limit=settings.context)
    preprocessor = TablePreprocessor(found.dialect, found.targets, earlier.columns, text)
    used, unused = {table.find(name, PATH) for name in preprocessor.input_names}, _unused(found, settings)
    if used & unused:
        raise UserError(f"the pretrained model takes {labels.listed(sorted(used & unused))} as input", ("data",))
    if text is None and (others := [name for name in table.columns if name not in used | unused]):
        logger.warning("Leaving out %s, for which the pretrained model has no input.", labels.listed(others))
    return preprocessor


def _unused(found: Labelled, settings: CsvSettings) -> set[str]:
    table = found.parts["train"].file.table
    unused = {*found.targets.names, *(table.find(name, ("data", "ignore")) for name in settings.ignore)}
    return unused if settings.group is None else unused | {table.find(settings.group, ("data", "group"))}


def _scales(preprocessor: TablePreprocessor) -> str:
    """Part of the fingerprint, which a resumed run compares with its checkpoint's: its form must stay."""
    targets = preprocessor.targets
    scales: list[tuple[float, float, list[str]]] = (
        [(0.0, 1.0, list(targets.class_names))] if targets.class_names else []
    )
    scales += [(mean, std, []) for mean, std in zip(targets.mean, targets.std, strict=True)]
    return repr(scales + [(column.mean, column.std, list(column.categories)) for column in preprocessor.columns])


def _moved_to_front(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]` for rising `rows`, in place: a second copy would be the peak of memory."""
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        values[start : start + len(block)] = values[block]
    return values[: len(rows)]
