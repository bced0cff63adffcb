"""`data.type: npz`: arrays that are already in NumPy's format."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastnn.data import arrays, cache, labels, splits, stored
from fastnn.data.base import DataInfo, Dataset, ModelNeeds, Preprocessor, Split
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.published import small_images
from fastnn.data.images.settings import AugmentSettings
from fastnn.data.labels import Targets
from fastnn.data.npz import targets
from fastnn.data.npz.preprocessor import ArrayPreprocessor, scale_of
from fastnn.data.npz.settings import NpzSettings
from fastnn.data.resident import ArrayDataset, Samples
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_PATH, _GROUP = ("data", "path"), ("data", "group")
_SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Pair(NamedTuple):
    """Samples of the arrays `x_NAME` and `y_NAME`."""

    name: str
    x: np.ndarray
    y: np.ndarray
    numbers: np.ndarray

    def take(self, ids: np.ndarray) -> "Pair":
        return Pair(self.name, self.x[ids], self.y[ids], self.numbers[ids])


def open_npz(settings: NpzSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    found = arrays.load(settings.path, lambda name: name.startswith(("x_", "y_")) or name == settings.group)
    pairs = _pairs(found, settings)
    read = {settings.group, *(f"{side}_{split}" for side in "xy" for split in _SPLITS if f"x_{split}" in found)}
    if unused := [name for name in found if name not in read]:
        logger.warning(
            "%s: not using %s. The splits are named train, val and test.", settings.path, labels.listed(unused)
        )
    whole, known = pairs["train"], _known_targets(fitted)
    pixels = _channels_last(whole.x, settings)
    size = None if pixels is None else pixels.shape[1:3]
    task = known.task if known else targets.chosen_task([pair.y for pair in pairs.values()], size, settings)
    _refuse_idle_keys(settings, task, whole, is_image=pixels is not None)

    if is_given := "val" in pairs:
        _refuse_split_keys(settings, f"x_{pairs['val'].name}")
    else:
        train, val = splits.split(settings, seed, targets.strata(whole.y, task), _groups(found, settings, len(whole.x)))
        pairs |= {"train": whole.take(train if len(train) else val), "val": whole.take(val)}
    outputs = known or targets.fitted((pairs["train"] if task == "regression" else whole).y, task, settings)
    names = dict.fromkeys(pair.name for pair in pairs.values())
    ys = {name: targets.encoded(found[f"y_{name}"], outputs, settings, f"{settings.path}, y_{name}") for name in names}
    samples = {split: Samples(pair.x, ys[pair.name][pair.numbers]) for split, pair in pairs.items()}
    if size is None:
        fingerprint = cache.fingerprint(pairs["train"].x, pairs["train"].y, pairs["val"].x, pairs["val"].y)
        dataset = _features(samples, outputs, settings, needs, fitted, fingerprint)
    elif task == "segmentation" and ys["train"].shape[1:] != size:
        raise UserError(f"{settings.path}: the images are {size}, and their masks {ys['train'].shape[1:]}", _PATH)
    else:
        dataset = _images(samples, outputs, settings, needs, fitted)
    held = {split: pair for split, pair in pairs.items() if split != "train"}
    dataset.names = {split: [f"x_{pair.name}[{at}]" for at in pair.numbers.tolist()] for split, pair in held.items()}
    dataset.brings_validation = is_given
    return dataset


def _pairs(found: Mapping[str, np.ndarray], settings: NpzSettings) -> dict[Split, Pair]:
    path, pairs = settings.path, {}
    for split in _SPLITS:
        absent = [name for name in (f"x_{split}", f"y_{split}") if name not in found]
        if absent and (split == "train" or (split == "val" and len(absent) == 1)):
            raise UserError(f"{path} has no {labels.listed(absent)}: it must hold x_{split} and y_{split}", _PATH)
        if not absent:
            x, y = found[f"x_{split}"], found[f"y_{split}"]
            y = y if y.dtype.kind in "US" and y.size else arrays.real_numbers(y, f"{path}, y_{split}")
            pairs[split] = Pair(split, arrays.real_numbers(x, f"{path}, x_{split}"), y, np.arange(len(x)))
    sample = pairs["train"].x.shape[1:], pairs["train"].y.shape[1:]
    if any(len(x) != len(y) or (x.shape[1:], y.shape[1:]) != sample for _, x, y, _ in pairs.values()):
        shapes = ", ".join(f"x_{name} {x.shape}, y_{name} {y.shape}" for name, x, y, _ in pairs.values())
        raise UserError(f"{path}: the shapes do not go together: {shapes}", _PATH)
    if "val" not in pairs and "test" in pairs and not _split_keys(settings):
        logger.info("%s has no x_val and y_val, so x_test and y_test are the validation set.", path)
        pairs["val"] = pairs.pop("test")
    return pairs


def _split_keys(settings: NpzSettings) -> list[str]:
    """Those that ask for samples to be held out of x_train."""
    given = [name for name in ("folds", "group") if getattr(settings, name) is not None]
    return [*given, "val_fraction"] if settings.has_own_fraction else given


def _refuse_split_keys(settings: NpzSettings, validation_set: str) -> None:
    for key in _split_keys(settings):
        raise UserError(f"{validation_set} is the validation set, so nothing is held out: remove {key}", ("data", key))


def _groups(found: Mapping[str, np.ndarray], settings: NpzSettings, samples: int) -> np.ndarray | None:
    if settings.group is None:
        return None
    if settings.group not in found or found[settings.group].shape != (samples,):
        raise UserError(f"{settings.path} has no array {settings.group!r} with a value for each of x_train", _GROUP)
    return found[settings.group]


def _known_targets(fitted: Preprocessor | None) -> Targets | None:
    if not isinstance(fitted, ArrayPreprocessor | ImagePreprocessor):
        return None
    task = "regression" if fitted.target_mean else fitted.task
    return Targets(task, (), fitted.class_names, tuple(fitted.target_mean), tuple(fitted.target_std))


def _refuse_idle_keys(settings: NpzSettings, task: str, train: Pair, is_image: bool) -> None:
    if settings.task not in ("auto", task):
        raise UserError(f"the model was trained for {task}, not {settings.task}", ("data", "task"))
    if settings.ignore_index is not None and task != "segmentation":
        raise UserError(f"ignore_index is for masks, and this is {task}", ("data", "ignore_index"))
    features = f"is for images, and x_train holds features of shape {train.x.shape}"
    if task == "segmentation" and not is_image:
        raise UserError(f"segmentation {features}", ("data", "task"))
    for name in () if is_image else ("size", "mean", "std", "augment"):
        if getattr(settings, name) not in (None, AugmentSettings()):
            raise UserError(f"{name} {features}", ("data", name))


def _channels_last(x: np.ndarray, settings: NpzSettings) -> np.ndarray | None:
    """`x` as (N, H, W, C), or None if it does not hold images."""
    layout = settings.layout
    if layout == "features" or (layout == "auto" and x.ndim not in (3, 4)):
        return None
    if x.ndim == 3:
        return x[..., None]
    if layout == "auto" and (x.shape[1] <= 4) != (x.shape[3] <= 4):
        layout = "nchw" if x.shape[1] <= 4 else "nhwc"
    if layout == "auto" or x.ndim != 4:
        raise UserError(
            f"cannot tell the channels of x_train, of shape {x.shape}: set data.layout to nchw, nhwc or features",
            ("data", "layout"),
        )
    return x.transpose(0, 2, 3, 1) if layout == "nchw" else x


def _images(
    samples: Mapping[Split, Samples],
    outputs: Targets,
    settings: NpzSettings,
    needs: ModelNeeds,
    fitted: Preprocessor | None,
) -> Dataset:
    dtype = np.uint8 if samples["train"].inputs.dtype == samples["val"].inputs.dtype == np.uint8 else np.float32
    if dtype == np.uint8 and "test" in samples and (other := samples["test"].inputs.dtype) != np.uint8:
        raise UserError(f"{settings.path}: x_train is uint8 and x_test is {other}. Save them alike", _PATH)
    kept = {
        split: Samples(np.ascontiguousarray(_channels_last(part.inputs, settings), dtype), part.targets)
        for split, part in samples.items()
    }
    if not settings.standardize:
        settings = settings.model_copy(update={"mean": settings.mean or (0.0,), "std": settings.std or (1.0,)})
    return small_images(kept, outputs, settings, needs, fitted, settings.path)


def _features(
    samples: Mapping[Split, Samples],
    outputs: Targets,
    settings: NpzSettings,
    needs: ModelNeeds,
    fitted: Preprocessor | None,
    fingerprint: str,
) -> Dataset:
    how = stored.expected(fitted, ArrayPreprocessor)
    if how is None:
        if isinstance(needs.earlier, ArrayPreprocessor):
            how = needs.earlier
        else:
            x = samples["train"].inputs
            x = x[:, None] if x.ndim == 1 else x
            how = ArrayPreprocessor(x.shape[1:], *(scale_of(x) if settings.standardize else ((0.0,), (1.0,))))
        how = replace(
            how, class_names=outputs.class_names, target_mean=outputs.mean, target_std=outputs.std, task=outputs.task
        )
    ready = {
        split: Samples(how.normalise(part.inputs, str(settings.path)), part.targets) for split, part in samples.items()
    }
    info = DataInfo(outputs.task, "features", tuple(how.shape), outputs.outputs)
    return ArrayDataset(info, ready, how, fingerprint, settings.path)
