"""What `predict` is given: image files, folders and globs, NumPy files, and images in memory."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from fastnn.core.cpu import usable_cores
from fastnn.data import labels, paths
from fastnn.data.arrays import numbered_batches, read_inputs
from fastnn.data.base import Sample
from fastnn.data.images.frames import Frames
from fastnn.data.images.reading import SUFFIXES, UnreadableImageError, blamed_on, file_bytes, is_image
from fastnn.data.images.workers import Workers
from fastnn.errors import UserError

if TYPE_CHECKING:
    from fastnn.data.images.preprocessor import ImagePreprocessor

logger = logging.getLogger("fastnn")


def named_pixels(
    inputs: Sequence[str], how: ImagePreprocessor, batch_size: int, skip_unreadable: bool
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Batches of kept pixels."""
    for are_arrays, names in itertools.groupby(inputs, lambda name: name.lower().endswith((".npy", ".npz"))):
        if are_arrays:
            for name in names:
                yield from numbered_batches(name, _as_kept(read_inputs(Path(name)), how, name), batch_size)
        else:
            _require_photos(how, "a .npy file")
            files = [file for name in names for file in _image_files(name, how, skip_unreadable)]
            yield from _photo_batches(files, Frames(how.framing), batch_size, skip_unreadable)


def _takes_photos(how: ImagePreprocessor) -> bool:
    return how.full_scale == 255 and how.channels in (1, 3)


def _require_photos(how: ImagePreprocessor, instead: str) -> None:
    if not _takes_photos(how):
        raise UserError(f"this model was trained on arrays that are not 8-bit pictures: give {instead} like them")


def _image_files(name: str, how: ImagePreprocessor, skip_unreadable: bool) -> list[str]:
    if how.file_column and os.path.isfile(name) and not is_image(name):
        from fastnn.data.images.table import files_in_table  # these import pyarrow, which is slow
        from fastnn.data.tables.reading import SUFFIXES as TABLE_SUFFIXES

        if name.lower().endswith(TABLE_SUFFIXES):
            return files_in_table(Path(name), how.file_column, how.file_root, skip_unreadable)
    if os.path.isfile(name):
        return [name]
    files = list(map(str, paths.matching(Path(name))))
    if not (found := list(filter(is_image, files))):
        raise UserError(f"{name} holds no images ({' '.join(SUFFIXES)})")
    if len(found) < len(files):
        logger.info("Skipped, as not images: %s.", labels.listed([file for file in files if not is_image(file)], 3))
    return found


def _photo_batches(
    files: Sequence[str], frames: Frames, batch_size: int, skip_unreadable: bool
) -> Iterator[tuple[list[str], np.ndarray]]:
    workers, any_read = Workers(usable_cores(), in_processes=False), False
    for start in range(0, len(files), batch_size):
        names, pixels, wanted = [], [], files[start : start + batch_size]
        for name, frame in zip(wanted, workers.each(frames.load, [[name] for name in wanted]), strict=True):
            if not isinstance(frame, UnreadableImageError):
                names.append(name)
                pixels.append(frame.pixels)
            elif skip_unreadable:
                logger.warning("%s", frame)
            else:
                mend = "Mend or remove it, or pass --skip-unreadable" if is_image(name) else "This model takes images"
                raise UserError(f"{frame}\n{mend}")
        if names:
            any_read = True
            yield names, np.stack(pixels)
    if not any_read:
        raise UserError("none of the images can be read")


def _as_kept(x: np.ndarray, how: ImagePreprocessor, name: str) -> np.ndarray:
    shape = (*how.kept, how.channels)
    if x.shape[-3:] == shape:
        pixels = x.reshape(-1, *shape)
    elif x.shape[-3:] == (how.channels, *how.kept):
        pixels = x.reshape(-1, how.channels, *how.kept).transpose(0, 2, 3, 1)
    elif x.shape[-2:] == how.kept:
        pixels = x.reshape(-1, *how.kept, 1).repeat(how.channels, axis=3)
    else:
        raise UserError(f"{name} has shape {x.shape}, and the model takes images of height, width and channels {shape}")
    if how.value_range and x.dtype != np.uint8:
        pixels = how.framing.scaled(pixels)
    elif how.full_scale == 255 and x.dtype.kind == "f":
        raise UserError(f"{name} is {x.dtype}, and the model was trained on uint8 pixels from 0 to 255: convert it")
    return np.ascontiguousarray(pixels, np.float32)


def sample_pixels(sample: Sample, how: ImagePreprocessor) -> np.ndarray:
    """Kept pixels, as the same image gives from a file."""
    if (photo := _as_photo(sample, how)) is not None:
        return how.framing.fitted(how.framing.planes(photo))
    if len(pixels := _as_kept(np.asarray(sample), how, "the array")) > 1:
        raise UserError(f"the array holds {len(pixels)} images: give a list of single ones")
    return pixels[0]


def _as_photo(sample: Sample, how: ImagePreprocessor) -> Image.Image | np.ndarray | None:
    """An upright image or deep values; None for an array that is not taken as a photo."""
    if isinstance(sample, Image.Image):
        _require_photos(how, "an array")
        return ImageOps.exif_transpose(sample)
    values = np.asarray(sample)
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if not _takes_photos(how) or values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)) or not values.size:
        return None
    if values.dtype == np.uint8:
        return Image.fromarray(values)
    return np.atleast_3d(values)[..., :3] if how.value_range else None


def own_size(source: str | Sample, how: ImagePreprocessor) -> tuple[int, ...]:
    """The upright height and width of a sample, or of what `named_pixels` named."""
    photo: Image.Image | np.ndarray | None = None
    if not isinstance(source, str):
        photo = _as_photo(source, how)
    elif os.path.isfile(source):  # and not a place in a NumPy file
        with blamed_on(source):
            photo = how.framing.decode(file_bytes(source))[0]
    if photo is None:
        return how.kept
    return photo.shape[:2] if isinstance(photo, np.ndarray) else photo.size[::-1]
