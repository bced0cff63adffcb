"""`data.type: image_table`: a table of photos' file names, with one label, several labels or numbers for each."""

import functools
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastnn.data import labels, paths, stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor, Split
from fastnn.data.images.photos import Photos, survey_of
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import is_image
from fastnn.data.images.settings import ImageTableSettings
from fastnn.data.images.survey import report_unreadable
from fastnn.data.resident import Samples
from fastnn.data.tables.labelled import Part, read_labelled
from fastnn.data.tables.reading import read_table
from fastnn.data.tables.table import Table
from fastnn.errors import UserError

_IMAGE, _ROOT = ("data", "image"), ("data", "root")


def open_image_table(
    settings: ImageTableSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None
) -> Dataset:
    known = stored.expected(fitted, ImagePreprocessor)
    if known and known.task == "segmentation":
        raise UserError("the model does segmentation, which needs data.type image_masks", ("data", "type"))
    found = read_labelled(settings, seed, known.targets if known else None)
    finder = Finder(settings.root or settings.path.parent)
    missing: list[str] = []
    samples = {split: _samples(part, settings.image, finder, missing) for split, part in found.parts.items()}
    if not any(len(each.inputs) for each in samples.values()):
        raise UserError(
            f"no row's photo is found: {missing[0]}. Set data.root to their folder, and data.image to their column",
            _ROOT,
        )
    report_unreadable(missing, settings.skip_unreadable)

    train, val = samples["train"], samples["val"]
    photos = Photos(survey_of(np.concatenate([train.inputs, val.inputs]), settings), settings, needs, known)
    is_held = photos.usable >= len(train.inputs)
    rows: dict[Split, np.ndarray] = {"train": photos.usable[~is_held], "val": photos.usable[is_held]}
    targets = np.concatenate([train.targets, val.targets])
    images = replace(photos.images, file_column=settings.image).with_targets(found.targets)
    return photos.dataset(rows, targets, samples.get("test"), images, finder.root)


def files_in_table(path: Path, column: str, root: str | None, skip_missing: bool) -> list[str]:
    """For `predict`. The photos are in or below `root`, or else the table's folder."""
    missing: list[str] = []
    files, _ = _found(read_table(path, [column], _IMAGE), column, Finder(Path(root or path.parent)), missing)
    if not files:
        raise UserError(f"no row's photo is found: {missing[0]}. Give their folder, as data.root=FOLDER")
    report_unreadable(missing, skip_missing, "pass --skip-unreadable")
    return files


def _samples(part: Part, column: str, finder: "Finder", missing: list[str]) -> Samples:
    files, rows = _found(part.table, column, finder, missing)
    return Samples(np.array(files, object)[:, None], part.targets[rows])


def _found(table: Table, column: str, finder: "Finder", missing: list[str]) -> tuple[list[str], list[int]]:
    """The photos that exist, and their rows. The other rows are described in `missing`."""
    column, files, rows = table.find(column, _IMAGE), [], []
    for row, cell in enumerate(table.texts(column)):
        if len(found := finder.files(cell)) > 1:
            problem = f"{cell!r} could be {labels.listed(found, 3)}. Give its path from {finder.root}, or set data.root"
            raise UserError(f"{table.place(column, row)}: {problem}", _IMAGE)
        if found:
            files += found
            rows.append(row)
        else:
            problem = f": {cell!r} is not in {finder.root}" if cell else " is empty"
            missing.append(table.place(column, row) + problem)
    return files, rows


class Finder:
    """A cell is a path from `root`. Tables also leave out the suffix or the folders, or come from another system."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise UserError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}", _ROOT)
        self.root = root

    def files(self, cell: str) -> list[str]:
        if os.path.isfile(path := os.path.join(self.root, cell)):
            return [path]
        name = labels.name_of(cell.replace("\\", "/").removeprefix("./"))
        return self._index.get(name) or self._index.get(name.casefold(), [])

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in filter(is_image, paths.files_under(self.root)):
            path = labels.name_of(file.removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/"))
            names = {each for name in (path, path.rpartition("/")[2]) for each in (name, name.rpartition(".")[0])}
            for name in names | {each.casefold() for each in names}:
                index[name].append(file)
        return dict(index)
