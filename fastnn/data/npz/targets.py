"""What the `y` arrays of an .npz file are: classes, rows of labels, masks or amounts."""

import logging
from collections.abc import Sequence

import numpy as np

from fastnn.data import labels
from fastnn.data.arrays import real_numbers
from fastnn.data.base import IGNORED
from fastnn.data.labels import Targets
from fastnn.data.npz.preprocessor import scale_of, standardized
from fastnn.data.npz.settings import NpzSettings
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_PATH, _TASK = ("data", "path"), ("data", "task")
_MOST_MASK_CLASSES = 200  # a picture has more shades
_WHITE = 255


def chosen_task(ys: Sequence[np.ndarray], image_size: tuple[int, ...] | None, settings: NpzSettings) -> str:
    """`ys` starts with the training targets."""
    if settings.task != "auto":
        return settings.task
    if not settings.standardize_targets:
        return "regression"
    y, rows = ys[0], [each.reshape(len(each), -1) for each in ys]
    if y.dtype.kind in "US":
        return "classification"
    if image_size and _masks(y).shape[1:] == image_size and _are_classes(y, settings):
        task, what = "segmentation", "a class for each pixel"
    elif rows[0].shape[1] > 1 and all(map(_is_one_hot, rows)):
        return "classification"
    elif rows[0].shape[1] > 1 and np.isin(y, (0, 1)).all():
        task, what = "multi_label", "rows of 0 and 1"
    elif rows[0].shape[1] > 1:
        task, what = "regression", f"{rows[0].shape[1]:,} numbers a sample"
    elif settings.classes:
        return "classification"
    else:
        distinct = np.unique(y)
        task = "regression" if y.dtype.kind == "f" else "classification"
        if labels.look_like_classes(distinct, len(y)) == (task == "classification"):
            return task
        what = f"{len(distinct):,} different whole numbers, as {y.dtype}"
    logger.info("y_train holds %s, so this is %s. If it is not, set data.task.", what, task)
    return task


def _are_classes(y: np.ndarray, settings: NpzSettings) -> bool:
    distinct = np.unique(y)
    return bool(settings.classes) or (len(distinct) <= _MOST_MASK_CLASSES and not (distinct.astype(float) % 1).any())


def _is_one_hot(y: np.ndarray) -> bool:
    return y.dtype.kind in "biuf" and y.shape[1] > 1 and bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


def _masks(y: np.ndarray) -> np.ndarray:
    """Without an axis for one channel."""
    return y if y.ndim != 4 else y[:, 0] if y.shape[1] == 1 else y[..., 0] if y.shape[3] == 1 else y


def strata(y: np.ndarray, task: str) -> np.ndarray:
    rows = y.reshape(len(y), -1)
    if task == "classification":
        return rows.argmax(1) if rows.shape[1] > 1 else np.unique(rows[:, 0], return_inverse=True)[1]
    return labels.rarest(rows != 0) if task == "multi_label" else np.zeros(len(y))


def fitted(y: np.ndarray, task: str, settings: NpzSettings) -> Targets:
    """From the training targets."""
    rows, place = y.reshape(len(y), -1), f"{settings.path}, y_train"
    if task == "regression":
        width = real_numbers(rows, place).shape[1]
        mean, std = scale_of(rows) if settings.standardize_targets else ((0.0,) * width, (1.0,) * width)
        return Targets(task, (), None, mean, std)
    if task == "classification" and y.dtype.kind in "US":
        return Targets(task, (), sorted(set(_words(rows[:, 0]))))
    if task == "multi_label" or (task == "classification" and rows.shape[1] > 1):
        if settings.classes not in (None, rows.shape[1]):
            raise UserError(f"{place} has a column for each of {rows.shape[1]} classes", ("data", "classes"))
        return Targets(task, (), [str(number) for number in range(rows.shape[1])])
    values = np.unique(real_numbers(y, place))
    if task == "segmentation":
        if settings.ignore_index is None and values.tolist() == [0, _WHITE] and settings.classes in (None, 2):
            return Targets(task, (), ["0", str(_WHITE)])
        values = values[values != _ignored(settings)]
        if settings.ignore_index is None and _WHITE in values and len(values) < _WHITE and not settings.classes:
            raise UserError(f"{place} holds {_WHITE}: if it marks pixels without a class, set data.ignore_index", _PATH)
    classes = settings.classes or int(values.max(initial=0)) + 1
    if not 2 <= classes <= labels.MAX_CLASSES:
        raise UserError(
            f"{place} gives {classes:,} classes, and there must be 2 to {labels.MAX_CLASSES:,}, numbered from 0. "
            "If these are amounts, set data.task to regression",
            _PATH,
        )
    if not settings.classes and 2 * len(values) < classes:
        message = "%s has %d different numbers, up to %d, so most of its classes are empty. For amounts, set data.task."
        logger.warning(message, place, len(values), classes - 1)
    return Targets(task, (), [str(number) for number in range(classes)])


def _ignored(settings: NpzSettings) -> int:
    return IGNORED if settings.ignore_index is None else settings.ignore_index


def _words(y: np.ndarray) -> list[str]:
    return [each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each) for each in y.tolist()]


def encoded(y: np.ndarray, targets: Targets, settings: NpzSettings, place: str) -> np.ndarray:
    rows, classes = y.reshape(len(y), -1), targets.class_names or ()
    if targets.task == "classification":
        return _class_numbers(rows, classes, place)
    real_numbers(y, place)
    if targets.task == "segmentation":
        return _mask_numbers(_masks(y), classes, settings, place)
    if rows.shape[1] != targets.outputs:
        raise UserError("the model was trained on other targets than these", _PATH)
    if targets.task == "regression":
        return standardized(rows, targets.mean, targets.std)
    _refuse((rows != 0) & (rows != 1), rows, place, "and a label is 0 or 1")
    return rows.astype(np.float32)


def _class_numbers(rows: np.ndarray, classes: Sequence[str], place: str) -> np.ndarray:
    if rows.shape[1] > 1:
        if not _is_one_hot(rows):
            raise UserError(f"{place} has {rows.shape[1]} values a sample, and is not one-hot", _TASK)
        rows = rows.argmax(1)[:, None]
    if rows.dtype.kind in "US":
        return labels.numbered(_words(rows[:, 0]), classes, lambda sample: f"{place}, sample {sample}")
    _refuse(rows % 1 != 0, rows, place, "not a class")
    return labels.checked(rows[:, 0], len(classes), place)


def _mask_numbers(masks: np.ndarray, classes: Sequence[str], settings: NpzSettings, place: str) -> np.ndarray:
    if masks.ndim != 3:
        raise UserError(f"{place} has the shape {masks.shape}, and masks are (samples, height, width)", _TASK)
    if classes[1] == str(_WHITE):  # black and white
        _refuse((masks != 0) & (masks != _WHITE), masks, place, f"and the classes are 0 and {_WHITE}")
        return (masks == _WHITE).astype(np.int32)
    counts = masks != _ignored(settings)
    wrong = counts & ((masks % 1 != 0) | (masks < 0) | (masks >= len(classes)))
    _refuse(wrong, masks, place, f"and the classes are numbered 0 to {len(classes) - 1}. See data.ignore_index")
    return np.where(counts, masks.astype(np.int32), np.int32(IGNORED))


def _refuse(wrong: np.ndarray, y: np.ndarray, place: str, problem: str) -> None:
    if wrong.any():
        at = np.unravel_index(wrong.argmax(), y.shape)
        raise UserError(f"{place}: sample {at[0]} has the label {y[at]}, {problem}", _PATH)
