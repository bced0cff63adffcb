"""Small pictures of samples, for the report."""

import base64
import colorsys
import io

import numpy as np

from fastnn.data.base import Preprocessor
from fastnn.data.images.preprocessor import ImagePreprocessor

_THUMBNAIL = (128, 128)
_GOLDEN = 0.618034  # of a turn between one class's hue and the next, which keeps any number of them apart


def png(picture: np.ndarray | None) -> str | None:
    """A uint8 (H, W, C) image as base64."""
    if picture is None:
        return None
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(picture[..., :3] if picture.shape[-1] >= 3 else picture[..., 0]))
    image.thumbnail(_THUMBNAIL)
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def as_pictures(images: np.ndarray, preprocessor: Preprocessor) -> np.ndarray:
    """A model's (N, C, H, W) inputs as uint8 (N, H, W, C), with their normalisation undone where it is known."""
    images = images.transpose(0, 2, 3, 1).astype(np.float32)
    if isinstance(preprocessor, ImagePreprocessor) and preprocessor.full_scale == 255:
        shares = images * preprocessor.std + preprocessor.mean
    else:
        shares = (images - images.min()) / (np.ptp(images) or 1)
    return np.rint(255 * shares.clip(0, 1)).astype(np.uint8)


def class_colours(classes: int) -> np.ndarray:
    """(classes, 3), uint8."""
    hues = (0.58 + _GOLDEN * np.arange(classes)) % 1
    return np.rint(255 * np.array([colorsys.hsv_to_rgb(hue, 0.8, 0.95) for hue in hues])).astype(np.uint8)


def with_mask(picture: np.ndarray | None, mask: np.ndarray, classes: int) -> np.ndarray:
    """The picture, tinted with the colour of each pixel's class. `mask` may be smaller, and negative where ignored."""
    picture = np.zeros((*mask.shape, 1), np.uint8) if picture is None else picture
    rows, columns = (np.arange(side) * small // side for side, small in zip(picture.shape, mask.shape, strict=False))
    mask = mask[np.ix_(rows, columns)]
    seen = picture[..., :3] if picture.shape[-1] >= 3 else picture[..., :1]
    return np.where(mask[..., None] >= 0, seen // 2 + class_colours(classes)[mask.clip(0)] // 2, seen)
