"""`data.type: image_folder`: photos in a folder for each class."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnn.data import labels, paths, splits, stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor
from fastnn.data.images.photos import Photos, survey_of
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import is_image
from fastnn.data.images.settings import ImageFolderSettings
from fastnn.data.resident import Samples
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_PATH = ("data", "path")
_TRAIN_NAMES, _VAL_NAMES, _TEST_NAMES = ("train", "training"), ("val", "valid", "validation"), ("test", "testing")


class Roots(NamedTuple):
    """The folders that hold the class folders."""

    train: Path
    val: Path | None = None
    test: Path | None = None


def open_image_folder(
    settings: ImageFolderSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None
) -> Dataset:
    roots = _roots(settings.path)
    files, names = _listing(roots.train)
    if not files:
        raise UserError(f"{roots.train} must hold a folder of images for each class, and has none", _PATH)
    first_val = len(files)
    if roots.val:
        splits.refuse_folds(settings, roots.val)
        val_files, val_names = _listing(roots.val)
        files, names = files + val_files, names + val_names
    known = stored.expected(fitted, ImagePreprocessor)
    if known and (task := known.info().task) != "classification":
        raise UserError(f"the model does {task}, and class folders are for classification", ("data", "type"))
    photos = Photos(survey_of(_rows(files), settings), settings, needs, known)

    usable = photos.usable
    class_names = photos.images.class_names or sorted({names[row] for row in usable[usable < first_val].tolist()})
    labels.warn_of_twins(class_names, roots.train)
    if len(class_names) < 2:
        raise UserError(
            f"{roots.train} must hold a folder of images for each of two or more classes, and has {list(class_names)}",
            _PATH,
        )
    targets = np.zeros(len(files), np.int64)
    targets[usable] = labels.numbered(
        [names[row] for row in usable.tolist()], class_names, lambda at: files[usable[at]]
    )
    if roots.val:
        train, val = usable[usable < first_val], usable[usable >= first_val]
        if not len(val):
            raise UserError(f"{roots.val} holds no class folders with readable images", _PATH)
    else:
        train, val = (usable[ids] for ids in splits.split(settings, seed, targets[usable]))
    test = _test_samples(roots.test, class_names) if roots.test else None
    images = replace(photos.images, class_names=class_names)
    dataset = photos.dataset({"train": train, "val": val}, targets, test, images, settings.path)
    dataset.brings_validation = roots.val is not None
    return dataset


def _rows(files: list[str]) -> np.ndarray:
    return np.array(files, object)[:, None]


def _test_samples(root: Path, class_names: Sequence[str]) -> Samples | None:
    """A test folder is often unlabelled, and must not keep a run from training."""
    files, names = _listing(root)
    if strange := sorted(set(names).difference(class_names)):
        logger.warning("%s is not the test split, as training has no class %s.", root, labels.listed(strange, 3))
    return (
        Samples(_rows(files), labels.numbered(names, class_names, files.__getitem__)) if files and not strange else None
    )


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in paths.entries(folder) if entry.is_dir()]


def _roots(path: Path) -> Roots:
    if not path.is_dir():
        problem = "is a file: give a folder, unpacking any archive first" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}", _PATH)
    while len(inside := _subfolders(path)) == 1 and _subfolders(inside[0]) and not inside[0].is_symlink():
        path = inside[0]  # an unpacked archive is often wrapped in one more folder
    by_name = {folder.name.lower(): folder for folder in inside}
    train, val, test = (
        next((by_name[name] for name in names if name in by_name), None)
        for names in (_TRAIN_NAMES, _VAL_NAMES, _TEST_NAMES)
    )
    if train is None or not (val or test or (_subfolders(train) and (len(inside) == 1 or _only_folders(train)))):
        return Roots(path)  # `train` may well be a class, beside `bus` and `car`
    if test and not _subfolders(test):
        test = None
    if test and not val:
        logger.info("There is no val folder, so %s is the validation set.", test)
        return Roots(train, test)
    return Roots(train, val, test)


def _only_folders(folder: Path) -> bool:
    return not any(is_image(entry.name) for entry in paths.entries(folder))


def _listing(root: Path) -> tuple[list[str], list[str]]:
    """The images' paths, and their classes."""
    images: list[str] = []
    names, others = [], []
    for folder in _subfolders(root):
        files = list(paths.files_under(folder))
        found = [file for file in files if is_image(file)]
        images += found
        names += [paths.plain_name(folder.name)] * len(found)
        if len(found) < len(files):
            others += [os.path.relpath(file, root) for file in files if not is_image(file)]
        if not found:
            logger.warning("%s holds no images, so it is not a class.", folder)
    if others:
        logger.info("Skipped, as not images: %s.", labels.listed(others, 3))
    if loose := [entry.name for entry in paths.entries(root) if entry.is_file() and is_image(entry.name)]:
        logger.warning("Skipped, as in %s but in no class folder: %s.", root, labels.listed(loose, 3))
    return images, names
