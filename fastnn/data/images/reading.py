"""Image files, as cameras and editors write them."""

from __future__ import annotations

import functools
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fastnn.data import paths
from fastnn.errors import UserError

if TYPE_CHECKING:
    from fastnn.data.images.preprocessor import ImagePreprocessor

logger = logging.getLogger("fastnn")
MAX_PIXELS = 300_000_000
_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif",
    "GIF": ".gif",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "PPM": ".ppm .pgm .pbm .pnm",
}
SUFFIXES = tuple(" ".join(_FORMATS.values()).split())
_DRAFT_MARGIN = 2  # a JPEG is decoded small, which is many times faster, but to at least this times what is kept


class UnreadableImageError(UserError):
    """The message says why, and leaves the file for the caller to name."""


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@functools.cache
def _formats() -> list[str]:
    """Those that Pillow may try. Some of its others start outside programs."""
    if Image.MAX_IMAGE_PIXELS is not None:  # its own limit is below what a phone takes
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, and with no file named
    try:
        import pillow_heif

        pillow_heif.register_heif_opener()
    except ImportError:
        pass
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def file_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UnreadableImageError(str(error.strerror)) from error


def decode(data: bytes, how: ImagePreprocessor) -> np.ndarray:
    """Upright uint8 pixels of shape (*how.kept, how.channels)."""
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImageError(too_large)
        image.draft(None, (_DRAFT_MARGIN * max(how.kept),) * 2)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _fitted(_eight_bit(image, "L" if how.channels == 1 else "RGB"), how)
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp" and "HEIF" not in _formats():
            raise UnreadableImageError("HEIC needs pillow-heif: run `pip install pillow-heif`") from None
        raise UnreadableImageError("it is not an image in a known format" if data else "it is empty") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(too_large) from None
    except (MemoryError, UnreadableImageError):
        raise
    except Exception as error:  # decoders raise every kind on damaged files
        raise UnreadableImageError(str(error).strip()) from error


def read_image(path: str, how: ImagePreprocessor) -> np.ndarray:
    try:
        return decode(file_bytes(path), how)
    except UnreadableImageError as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _eight_bit(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        ranges = (1, 255, 65535) if image.mode == "F" else (65535,)
        white = next((limit for limit in ranges if values.max() <= limit), values.max())
        image = Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:  # on white, as viewers show it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _fitted(image: Image.Image, how: ImagePreprocessor) -> np.ndarray:
    """The centre of this is what resizing the shorter side, and then cropping, gives in timm and torchvision."""
    sides, spans = (image.height, image.width), []
    tight = int(how.kept[1] * sides[0] > how.kept[0] * sides[1])  # the axis that is kept whole
    for side, kept, seen, margin in zip(sides, how.kept, how.seen, how.rendering().box, strict=False):
        scaled = kept if how.squeeze else side * how.kept[tight] // sides[tight]
        start = min(max(round((scaled - seen) / 2) - margin, 0), scaled - kept)
        spans.append((start * side / scaled, (start + kept) * side / scaled))
    (top, bottom), (left, right) = spans
    resized = image.resize(how.kept[::-1], Image.Resampling[how.interpolation.upper()], (left, top, right, bottom))
    return np.asarray(resized).reshape(*how.kept, -1)


def named_pixels(
    inputs: Sequence[str],
    are_arrays: bool,
    how: ImagePreprocessor,
    batch_size: int,
    pool: Executor,
    skip_unreadable: bool,
) -> Iterator[tuple[list[str], np.ndarray]]:
    """For `predict`: batches of kept pixels, from image files, folders and globs, or from NumPy files."""
    if are_arrays:
        from fastnn.data.npz.dataset import numbered_batches, read_inputs

        for name in inputs:
            yield from numbered_batches(name, _as_kept(read_inputs(Path(name)), how, name), batch_size)
        return
    if how.full_scale != 255 or how.channels not in (1, 3):
        raise UserError("this model was trained on arrays that are not 8-bit pictures: give a .npy file like them")
    files = []
    for name in inputs:
        found = [name] if os.path.isfile(name) else [str(f) for f in paths.matching(Path(name)) if is_image(f.name)]
        if not found:
            raise UserError(f"{name} holds no images ({' '.join(SUFFIXES)})")
        files += found
    any_read = False
    for start in range(0, len(files), batch_size):
        names, pixels = [], []
        for name, job in [(name, pool.submit(read_image, name, how)) for name in files[start : start + batch_size]]:
            try:
                pixels.append(job.result())
                names.append(name)
            except UserError as error:
                if not skip_unreadable:
                    mend = (
                        "Mend or remove it, or pass --skip-unreadable" if is_image(name) else "This model takes images"
                    )
                    raise UserError(f"{error}\n{mend}") from error
                logger.warning("%s", error)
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
    if how.full_scale == 255 and x.dtype.kind == "f":
        raise UserError(f"{name} is {x.dtype}, and the model was trained on uint8 pixels from 0 to 255: convert it")
    return np.ascontiguousarray(pixels, np.float32)
