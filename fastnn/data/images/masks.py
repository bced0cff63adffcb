"""`data.type: image_masks`: photos with a mask each, for segmentation."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastnn.data import labels, paths, splits, stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor, Split
from fastnn.data.images.legend import Legend, choose_legend, kinds_of_pixel
from fastnn.data.images.photos import Photos, survey_of
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import is_image
from fastnn.data.images.settings import ImageMasksSettings
from fastnn.data.images.survey import SMALL_SET, Survey, report_unreadable
from fastnn.data.resident import Samples
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")


def open_image_masks(
    settings: ImageMasksSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None
) -> Dataset:
    pairs = _pairs_by_split(settings)
    files = np.concatenate([pairs[split] for split in ("train", "val") if split in pairs])
    survey, known = survey_of(files, settings), stored.expected(fitted, ImagePreprocessor)
    if known and known.task != "segmentation":
        raise UserError(f"the model does {known.info().task}, and this data is for segmentation", ("data", "type"))
    legend, class_names = _legend(settings, survey, known)
    photos = Photos(survey, settings, needs, known and replace(known, legend=legend), legend)

    usable, first_val = photos.usable, len(pairs["train"])
    if "val" in pairs:
        splits.refuse_folds(settings, settings.val_images)
        train, val = usable[usable < first_val], usable[usable >= first_val]
    else:
        train, val = (usable[ids] for ids in splits.split(settings, seed, np.zeros(len(usable), np.int64)))
    test = Samples(pairs["test"], np.zeros(len(pairs["test"]), np.int64)) if "test" in pairs else None
    images = replace(photos.images, task="segmentation", class_names=class_names)
    return photos.dataset({"train": train, "val": val}, np.zeros(len(files), np.int64), test, images, settings.images)


def _legend(
    settings: ImageMasksSettings, survey: Survey, known: ImagePreprocessor | None
) -> tuple[Legend, Sequence[str]]:
    """A trained model keeps its own, unless the config gives each class a value."""
    classes, theirs = settings.classes, tuple(known.class_names or ()) if known else ()
    if theirs and classes and tuple(classes) != theirs:
        raise UserError(f"the model's classes are, in this order, {labels.listed(theirs)}", ("data", "classes"))
    if known and known.legend and not isinstance(classes, Mapping):
        return known.legend.ignoring(settings.ignore_index), theirs
    masks = survey.sample(np.arange(len(survey.files)), SMALL_SET)[:, 1]
    kinds = set().union(*survey.readable(kinds_of_pixel, masks))
    if not kinds:
        kinds_of_pixel(masks[0])  # which says why none can be read
    return choose_legend(kinds, classes or theirs, settings.ignore_index)


def _pairs_by_split(settings: ImageMasksSettings) -> dict[Split, np.ndarray]:
    pairs: dict[Split, np.ndarray] = {}
    unused: set[str] = set()
    prefixes: Mapping[Split, str] = {"train": "", "val": "val_", "test": "test_"}
    for split, prefix in prefixes.items():
        images, masks = getattr(settings, f"{prefix}images"), getattr(settings, f"{prefix}masks")
        if masks and not images:
            raise UserError(f"{prefix}masks needs data.{prefix}images", ("data", f"{prefix}masks"))
        if images:
            masks = masks or settings.masks
            photo_files, mask_files = _images_under(images, f"{prefix}images"), _images_under(masks, f"{prefix}masks")
            pairs[split] = _paired(images, photo_files, masks, mask_files, settings)
            unused.update(mask_files)
    if unused := unused.difference(*(each.flat for each in pairs.values())):
        logger.warning("Skipped, as masks of no photo: %s.", labels.listed(sorted(unused), 3))
    return pairs


def _images_under(folder: Path, key: str) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}", ("data", key))
    if not (files := [file for file in paths.files_under(folder) if is_image(file)]):
        raise UserError(f"{folder} holds no images", ("data", key))
    return files


def _paired(
    images: Path, photo_files: list[str], masks: Path, mask_files: list[str], settings: ImageMasksSettings
) -> np.ndarray:
    """By stem; and by subfolder too, if that is what tells files of one stem apart."""

    def stem(file: str, root: Path) -> str:
        return paths.plain_name(os.path.splitext(file.removeprefix(f"{root}{os.sep}"))[0])

    suffix = settings.mask_suffix
    if images == masks and not suffix:
        raise UserError("photos and masks in one folder need data.mask_suffix to tell them apart", ("data", "masks"))
    mask_files = [file for file in mask_files if stem(file, masks).endswith(suffix)]
    taken = set(mask_files)
    photo_files = [file for file in photo_files if file not in taken]
    keys = [stem(file, images) for file in photo_files], [stem(file, masks).removesuffix(suffix) for file in mask_files]
    if all(len({*map(os.path.basename, each)}) == len({*each}) for each in keys):
        keys = [*map(os.path.basename, keys[0])], [*map(os.path.basename, keys[1])]
    for each, files in zip(keys, (photo_files, mask_files), strict=True):
        first: dict[str, str] = {}
        for key, file in zip(each, files, strict=True):
            if first.setdefault(key, file) != file:
                raise UserError(f"{first[key]} and {file} have the same stem, so neither can be paired", ("data",))

    mask_of = dict(zip(keys[1], mask_files, strict=True))
    pairs = [(file, mask_of[key]) for key, file in zip(keys[0], photo_files, strict=True) if key in mask_of]
    if not pairs:
        examples = " and ".join(os.path.basename(files[0]) for files in (photo_files, mask_files) if files)
        raise UserError(
            f"no photo in {images} has a mask of the same stem in {masks}, which hold such as {examples}. If the "
            "masks' names go on after the stem, set data.mask_suffix",
            ("data", "masks"),
        )
    alone = [file for key, file in zip(keys[0], photo_files, strict=True) if key not in mask_of]
    report_unreadable([f"{file}: it has no mask in {masks}" for file in alone], settings.skip_unreadable)
    return np.array(pairs, object)
