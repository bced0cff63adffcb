"""`data.type: image_folder`: photos in a folder for each class."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastnn.core.cpu import usable_cores
from fastnn.data import cache, labels, order, paths, stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor, Split
from fastnn.data.images.dataset import ImageDataset
from fastnn.data.images.preprocessor import ImagePreprocessor, chosen_size, kept_size, measured_ids, statistics
from fastnn.data.images.reading import is_image, read_image
from fastnn.data.images.settings import ImageFolderSettings
from fastnn.data.images.streaming import StreamedImages
from fastnn.data.images.survey import survey
from fastnn.data.resident import Samples
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
RESIDENT_BYTES = 2 << 30
_MOST_WORKERS = 32  # by default
_PATH = ("data", "path")
_TRAIN_NAMES, _VAL_NAMES = ("train", "training"), ("val", "valid", "validation", "test", "testing")


def open_image_folder(
    settings: ImageFolderSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None
) -> Dataset:
    train_root, val_root = _roots(settings.path)
    listing = _classes(train_root)
    if not listing:
        raise UserError(f"{train_root} must hold a folder of images for each class, and has none", _PATH)
    first_val = len(listing)
    listing += _classes(val_root) if val_root else []
    files, names = [file for file, _ in listing], [name for _, name in listing]

    known = stored.expected(fitted, ImagePreprocessor)
    images = known or _geometry(settings, needs)
    size = len(files) * images.kept[0] * images.kept[1] * images.channels
    stream = size > RESIDENT_BYTES if settings.stream is None else settings.stream
    workers = min(_MOST_WORKERS, usable_cores()) if settings.workers is None else settings.workers
    found, problems = survey(settings.path, files, images, not stream, workers)
    _report_unreadable([f"{files[row]}: {problems[row]}" for row in sorted(problems)], settings.skip_unreadable)

    usable = np.flatnonzero(found.digests)
    class_names = images.class_names or sorted({names[row] for row in usable if row < first_val})
    labels.warn_of_twins(class_names, train_root)
    if len(class_names) < 2:
        raise UserError(
            f"{train_root} must hold a folder of images for each of two or more classes, and has {list(class_names)}",
            _PATH,
        )
    targets = np.zeros(len(files), np.int64)
    targets[usable] = labels.numbered([names[row] for row in usable], class_names, lambda at: files[usable[at]])
    if val_root:
        train, val = usable[usable < first_val], usable[usable >= first_val]
        if not len(val):
            raise UserError(f"{val_root} holds no class folders with readable images", _PATH)
    else:
        split_seed = seed if settings.split_seed is None else settings.split_seed
        train, val = (usable[ids] for ids in order.split(targets[usable], settings.val_fraction, split_seed))
    if (repeated := val[np.isin(found.digests[val], found.digests[train])]).size:
        logger.warning(
            "Validation images with an exact copy in training flatter the score: %s.",
            labels.listed([files[row] for row in repeated], 3),
        )

    if known is None:
        rows = train[measured_ids(len(train), images.kept)]
        if (settings.mean and settings.std) or needs.image:
            rows = rows[:1]
        pixels = np.stack([read_image(files[row], images) for row in rows]) if stream else found.pixels[rows]
        mean, std = statistics(settings, needs.image, pixels)
        images = replace(images, mean=mean, std=std, class_names=class_names)
    fingerprint = cache.fingerprint(found.digests[usable], targets[usable], usable.searchsorted(val), *class_names)
    everything = Samples(np.array(files, object) if stream else found.pixels, targets)
    splits: dict[Split, Samples] = {"train": everything.take(train), "val": everything.take(val)}
    arguments = splits, images, settings.augment, fingerprint, settings.path
    dataset = StreamedImages(*arguments, workers) if stream else ImageDataset(*arguments)
    dataset.names = {"val": [os.path.relpath(files[row], settings.path) for row in val]}
    return dataset


def _geometry(settings: ImageFolderSettings, needs: ModelNeeds) -> ImagePreprocessor:
    """All that decoding needs. Mean, std and classes come once the images have been read."""
    size = chosen_size(settings, needs.image, (224, 224))
    fraction = settings.crop_fraction or needs.image.get("crop_fraction")
    interpolation = needs.image.get("interpolation") or "bicubic"
    kept, squeeze = kept_size(size, fraction or 1.0), bool(needs.image) and not fraction
    return ImagePreprocessor(kept, size, size, (0.0,) * 3, (1.0,) * 3, None, interpolation, squeeze=squeeze)


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in paths.entries(folder) if entry.is_dir()]


def _roots(path: Path) -> tuple[Path, Path | None]:
    """The folders that hold the class folders of training and, if it has its own, of validation."""
    if not path.is_dir():
        problem = "is a file: give a folder, unpacking any archive first" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}", _PATH)
    while len(inside := _subfolders(path)) == 1 and _subfolders(inside[0]) and not inside[0].is_symlink():
        path = inside[0]  # an unpacked archive is often wrapped in one more folder
    by_name = {folder.name.lower(): folder for folder in inside}
    train = next((by_name[name] for name in _TRAIN_NAMES if name in by_name), None)
    vals = [by_name[name] for name in _VAL_NAMES if name in by_name]
    if train is None or not (_subfolders(train) or vals) or not (vals or len(inside) == 1 or _only_folders(train)):
        return path, None  # `train` may well be a class, beside `bus` and `car`
    val = next((folder for folder in vals if _subfolders(folder) or not folder.name.lower().startswith("test")), None)
    if val and val.name.lower().startswith("test"):
        logger.info("There is no val folder, so %s is the validation set.", val)
    return train, val


def _only_folders(folder: Path) -> bool:
    return not any(is_image(entry.name) for entry in paths.entries(folder))


def _classes(root: Path) -> list[tuple[str, str]]:
    """Each image's path and class."""
    listing, others = [], []
    for folder in _subfolders(root):
        files, name = list(paths.files_under(folder)), paths.plain_name(folder.name)
        listing += [(file, name) for file in files if is_image(file)]
        others += [os.path.relpath(file, root) for file in files if not is_image(file)]
        if not any(map(is_image, files)):
            logger.warning("%s holds no images, so it is not a class.", folder)
    if others:
        logger.info("Skipped, as not images: %s.", labels.listed(others, 3))
    if loose := [entry.name for entry in paths.entries(root) if entry.is_file() and is_image(entry.name)]:
        logger.warning("Skipped, as in %s but in no class folder: %s.", root, labels.listed(loose, 3))
    return listing


def _report_unreadable(problems: list[str], skip: bool) -> None:
    if not problems:
        return
    lines = "".join(f"\n  {problem}" for problem in problems[:20]) + "\n  ..." * (len(problems) > 20)
    count = f"{len(problems):,} image{'s' * (len(problems) > 1)}"
    if not skip:
        raise UserError(f"{count} cannot be read:{lines}\nMend or remove them, or set data.skip_unreadable=true", _PATH)
    logger.warning("Leaving out %s that cannot be read:%s", count, lines)
