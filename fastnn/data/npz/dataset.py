"""`data.type: npz`: arrays that are already in NumPy's format."""

from __future__ import annotations

import logging
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.data import cache, labels, stored
from fastnn.data.base import DataInfo, Dataset, ModelNeeds, Preprocessor
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.published import small_images
from fastnn.data.images.settings import AugmentSettings
from fastnn.data.npz.settings import NpzSettings
from fastnn.data.resident import ArrayDataset, Samples
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
Scale = tuple[tuple[float, ...], tuple[float, ...]]  # means and standard deviations
_PATH = ("data", "path")
_NAMES = ("x_train", "y_train", "x_val", "y_val")


@dataclass(frozen=True)
class ArrayPreprocessor(Preprocessor):
    """`mean` and `std` are for the last axis."""

    shape: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    class_names: Sequence[str] | None = None
    target_mean: Sequence[float] = ()
    target_std: Sequence[float] = ()

    @classmethod
    def load(cls, folder: Path, values: dict[str, Any]) -> ArrayPreprocessor:
        return cls(**values)

    def files(self) -> dict[str, bytes]:
        return stored.files("array", **asdict(self))

    def normalise(self, x: np.ndarray, place: str) -> np.ndarray:
        if x.shape[1:] != tuple(self.shape):
            raise UserError(f"{place} has samples of shape {x.shape[1:]}, and the model takes {tuple(self.shape)}")
        return standardized(x, self.mean, self.std)

    def target_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.array(self.target_std) + np.array(self.target_mean) if self.target_mean else outputs

    def read(self, inputs: Sequence[str], batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
        for name in inputs:
            x = read_inputs(Path(name))
            if x.shape == tuple(self.shape):
                x = x[None]
            elif x.ndim == 1 and tuple(self.shape) == (1,):
                x = x[:, None]
            for names, part in numbered_batches(name, x, batch_size):
                yield names, self.normalise(part, name)


def numbered_batches(name: str, x: np.ndarray, batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
    for start in range(0, len(x), batch_size):
        part = x[start : start + batch_size]
        yield [f"{name}[{start + row}]" for row in range(len(part))], part


def scale_of(values: np.ndarray) -> Scale:
    """Along the last axis. A constant gets a deviation of 1."""
    rows = values.reshape(-1, values.shape[-1])
    std = np.where(rows.max(0) > rows.min(0), rows.std(0, dtype=np.float64), 1.0)
    return tuple(rows.mean(0, dtype=np.float64).tolist()), tuple(std.tolist())


def standardized(values: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """Worked out in float64, so that a small spread about a large mean survives."""
    centred = values - np.array(mean, np.float64)
    centred /= np.array(std)
    return centred.astype(np.float32)


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"x": loaded}
        with loaded:
            return {name: loaded[name] for name in loaded.files if name.startswith(("x", "y")) or len(loaded) == 1}
    except FileNotFoundError:
        raise UserError(f"{path} does not exist", _PATH) from None
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is not a whole NumPy file of numbers or strings. Python objects are never unpickled: "
            "convert them with `astype`, and save with `numpy.savez`",
            _PATH,
        ) from error


def read_inputs(path: Path) -> np.ndarray:
    """For `predict`: a .npy file, or a .npz file's only array, else its `x`, `x_test` or `x_val`."""
    found = _load(path)
    name = next(iter(found)) if len(found) == 1 else next((n for n in ("x", "x_test", "x_val") if n in found), None)
    if name is None:
        raise UserError(f"{path} has no array called x, x_test or x_val")
    return _numbers(np.atleast_1d(found[name]), str(path))


def _numbers(array: np.ndarray, place: str) -> np.ndarray:
    if array.dtype.kind not in "biuf" or not array.size:
        raise UserError(f"{place} must hold real numbers, and is {array.dtype} of shape {array.shape}", _PATH)
    if array.dtype.kind == "f" and not (fits := np.abs(array) <= np.finfo(np.float32).max).all():
        at = np.unravel_index(fits.argmin(), array.shape)
        raise UserError(f"{place}: sample {at[0]} holds {array[at]}, which is not a finite float32", _PATH)
    return array


def _read_four(path: Path) -> list[np.ndarray]:
    found = _load(path)
    if not {"x_val", "y_val"} & set(found) and {"x_test", "y_test"} <= set(found):
        logger.info("%s has no x_val and y_val, so x_test and y_test are the validation set.", path)
        found |= {"x_val": found["x_test"], "y_val": found["y_test"]}
    if missing := [name for name in _NAMES if name not in found]:
        raise UserError(f"{path} has no {labels.listed(missing)}: it must hold {labels.listed(_NAMES)}", _PATH)
    x, y, x_val, y_val = four = [np.atleast_1d(found[name]) for name in _NAMES]
    if (len(x), len(x_val), x.shape[1:], y.shape[1:]) != (len(y), len(y_val), x_val.shape[1:], y_val.shape[1:]):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in zip(_NAMES, four, strict=True))
        raise UserError(f"{path}: the shapes do not go together: {shapes}", _PATH)
    return [
        array if name[0] == "y" and array.dtype.kind in "US" and array.size else _numbers(array, f"{path}, {name}")
        for name, array in zip(_NAMES, four, strict=True)
    ]


def _class_numbers(
    ys: Sequence[np.ndarray], settings: NpzSettings, known: Sequence[str] | None
) -> tuple[list[np.ndarray], Sequence[str]]:
    places = [f"{settings.path}, {name}" for name in ("y_train", "y_val")]
    if ys[0].shape[1] > 1:
        if not all(_is_one_hot(y) for y in ys):
            raise UserError(f"{places[0]} has {ys[0].shape[1]} values a sample, and is not one-hot", ("data", "task"))
        known = known or [str(number) for number in range(ys[0].shape[1])]
        ys = [y.argmax(1)[:, None] for y in ys]
    if any(y.dtype.kind in "US" for y in ys):
        words = [y[:, 0].astype(str).tolist() for y in ys]
        known = known or sorted(set(words[0]))
        return [labels.numbered(words[n], known, f"{places[n]}, sample {{}}".format) for n in range(2)], known
    for y, place in zip(ys, places, strict=True):
        if y.dtype.kind == "f" and (broken := y[:, 0] % 1 != 0).any():
            raise UserError(f"{place}: sample {broken.argmax()} has the label {y[broken][0, 0]}, not a class", _PATH)
    classes = len(known) if known else settings.classes or int(ys[0].max()) + 1
    if not 2 <= classes <= labels.MAX_CLASSES:
        raise UserError(
            f"{places[0]} gives {classes:,} classes, and there must be 2 to {labels.MAX_CLASSES:,}, numbered from 0. "
            "If these are amounts, set data.task to regression",
            _PATH,
        )
    numbers = [labels.checked(y[:, 0], classes, place) for y, place in zip(ys, places, strict=True)]
    return numbers, known or [str(number) for number in range(classes)]


def _is_one_hot(y: np.ndarray) -> bool:
    return y.dtype.kind in "biuf" and y.shape[1] > 1 and bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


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


def open_npz(settings: NpzSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    x, y, x_val, y_val = four = _read_four(settings.path)
    xs, ys = [x, x_val], [part.reshape(len(part), -1) for part in (y, y_val)]
    task = settings.task
    if task == "auto":
        is_class = (y.dtype.kind != "f" and ys[0].shape[1] == 1) or _is_one_hot(ys[0]) or settings.classes
        task = "classification" if is_class and settings.standardize_targets else "regression"
    class_names: Sequence[str] | None = None
    scale: Scale = ((), ())
    if task == "classification":
        ys, class_names = _class_numbers(ys, settings, fitted.class_names if fitted else None)
    else:
        ys = [_numbers(part, f"{settings.path}, y") for part in ys]
        scale = scale_of(ys[0]) if settings.standardize_targets else ((0.0,) * ys[0].shape[1], (1.0,) * ys[0].shape[1])
        if isinstance(fitted, ArrayPreprocessor | ImagePreprocessor):
            scale = tuple(fitted.target_mean), tuple(fitted.target_std)
            if len(scale[0]) != ys[0].shape[1]:
                raise UserError("the model was trained on other targets than these", _PATH)
        ys = [standardized(part, *scale) for part in ys]

    images = [pixels for part in xs if (pixels := _channels_last(part, settings)) is not None]
    if images:
        dtype = np.uint8 if x.dtype == x_val.dtype == np.uint8 else np.float32
        train, val = (Samples(np.ascontiguousarray(images[n], dtype), ys[n]) for n in range(2))
        if not settings.standardize:
            settings = settings.model_copy(update={"mean": settings.mean or (0.0,), "std": settings.std or (1.0,)})
        return small_images(train, val, class_names, settings, needs, fitted, settings.path, scale)

    for name in ("size", "mean", "std", "augment"):
        if getattr(settings, name) not in (None, AugmentSettings()):
            raise UserError(f"{name} is for images, and x_train holds features of shape {x.shape}", ("data", name))
    xs = [part[:, None] if part.ndim == 1 else part for part in xs]
    mean, std = scale_of(xs[0]) if settings.standardize else ((0.0,), (1.0,))
    arrays = stored.expected(fitted, ArrayPreprocessor)
    arrays = arrays or ArrayPreprocessor(xs[0].shape[1:], mean, std, class_names, *scale)
    train, val = (Samples(arrays.normalise(xs[n], str(settings.path)), ys[n]) for n in range(2))
    info = DataInfo(task, "features", tuple(arrays.shape), len(class_names or scale[0]))
    return ArrayDataset(info, {"train": train, "val": val}, arrays, cache.fingerprint(*four), settings.path)
