"""Rotation, RandAugment and TrivialAugment. Each is a policy: a table of changes, of which every image draws one."""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np

from fastnn.core.backend import Kernel
from fastnn.core.random import Noise
from fastnn.ops.augment import IGNORED, LUMA

MAX_MAGNITUDE = 30
_ANGLES = 1024  # that a rotation chooses from

# `cuda/kernels/augment_policy.cu` lists them in the same order.
Change = IntEnum(
    "Change", "NONE WARP BRIGHTNESS SATURATION CONTRAST SHARPNESS POSTERIZE SOLARIZE AUTOCONTRAST EQUALIZE", start=0
)
# A change and its amount. A warp has six: the 2×3 matrix from a pixel's (y, x) to its source's, both from the centre.
Row = tuple[float, ...]


def table(rows: Iterable[Row]) -> np.ndarray:
    return np.array([(*row, *[0] * (7 - len(row))) for row in rows], np.float32)


def rotation(degrees: float) -> np.ndarray:
    """By up to so much, either way."""
    return table(map(_turn, np.linspace(-degrees, degrees, _ANGLES)))


def rand_augment(magnitude: float, size: Sequence[int]) -> np.ndarray:
    """One draw of RandAugment (Cubuk et al., 2020), with torchvision's ranges."""
    shifts = [side * 150 / 331 for side in size]
    return table(_changes(magnitude / MAX_MAGNITUDE, shear=0.3, shifts=shifts, degrees=30, blend=0.9, bits=4))


def trivial_augment() -> np.ndarray:
    """TrivialAugment (Müller and Hutter, 2021), with its wide ranges: any change, at any magnitude."""
    levels = np.linspace(0, 1, MAX_MAGNITUDE + 1)
    return table(row for at in levels for row in _changes(at, 0.99, (32, 32), degrees=135, blend=0.99, bits=6))


def _turn(degrees: float) -> Row:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return Change.WARP, cos, sin, 0, -sin, cos, 0


def _changes(level: float, shear: float, shifts: Sequence[float], degrees: float, blend: float, bits: int) -> list[Row]:
    """The 14 changes, each in both directions, at `level` (0 to 1) of the largest amounts."""
    rows: list[Row] = []
    for signed in (-level, level):
        rows += [
            (Change.NONE,),
            (Change.WARP, 1, 0, 0, signed * shear, 1, 0),
            (Change.WARP, 1, signed * shear, 0, 0, 1, 0),
            (Change.WARP, 1, 0, int(signed * shifts[0]), 0, 1, 0),
            (Change.WARP, 1, 0, 0, 0, 1, int(signed * shifts[1])),
            _turn(signed * degrees),
            (Change.BRIGHTNESS, 1 + signed * blend),
            (Change.SATURATION, 1 + signed * blend),
            (Change.CONTRAST, 1 + signed * blend),
            (Change.SHARPNESS, 1 + signed * blend),
            (Change.POSTERIZE, 2 ** round(level * bits)),
            (Change.SOLARIZE, 255 * (1 - level)),
            (Change.AUTOCONTRAST,),
            (Change.EQUALIZE,),
        ]
    return rows


@Kernel
def apply_policy(
    pixels: np.ndarray, masks: np.ndarray | None, policy: np.ndarray, noise: Noise, first_sample: int, fill: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """Float32 (N, H, W, C) from 0 to 255, and their int64 masks if any, each after the change that it draws.

    `noise` has a number for each sample of the whole batch. What a warp brings in from outside is `fill`, and ignored.
    """
    draws = noise.to_numpy()[(first_sample + np.arange(len(pixels))) % noise.shape[0]]
    pixels, masks = pixels.copy(), None if masks is None else masks.copy()
    for sample, row in enumerate(policy[(draws * np.float32(len(policy))).astype(np.int64)]):
        if row[0] == Change.WARP:
            down, across = _warped_places(row[1:].reshape(2, 3), *pixels.shape[1:3])
            pixels[sample] = _bilinear(pixels[sample], down, across, fill)
            if masks is not None:
                masks[sample] = _at(masks[sample], np.floor(down + 0.5), np.floor(across + 0.5), IGNORED)
        elif row[0] != Change.NONE:
            pixels[sample] = np.clip(_recoloured(pixels[sample], Change(int(row[0])), row[1]), 0, 255)
    return pixels, masks


def _warped_places(matrix: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    centre = (height - 1) / 2, (width - 1) / 2
    y, x = np.arange(height, dtype=np.float32)[:, None] - centre[0], np.arange(width, dtype=np.float32) - centre[1]
    return [row[0] * y + row[1] * x + (row[2] + middle) for row, middle in zip(matrix, centre, strict=True)]


def _at(image: np.ndarray, rows: np.ndarray, columns: np.ndarray, fill: float) -> np.ndarray:
    height, width = image.shape[:2]
    found = image.reshape(height * width, *image.shape[2:]).take((rows * width + columns).astype(int), 0, mode="clip")
    found[(rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)] = fill
    return found


def _bilinear(image: np.ndarray, down: np.ndarray, across: np.ndarray, fill: float) -> np.ndarray:
    above, before, lines = np.floor(down), np.floor(across), []
    for rows in (above, above + 1):
        first = _at(image, rows, before, fill)
        lines.append(first + (_at(image, rows, before + 1, fill) - first) * (across - before)[..., None])
    return lines[0] + (lines[1] - lines[0]) * (down - above)[..., None]


def _recoloured(image: np.ndarray, change: Change, amount: float) -> np.ndarray:
    """As Pillow's ImageOps and ImageEnhance, with no rounding between changes."""
    levels = np.clip(image + 0.5, 0, 255).astype(np.uint8)
    match change:
        case Change.POSTERIZE:
            return levels // int(amount) * int(amount)
        case Change.SOLARIZE:
            return np.where(levels < amount, image, 255 - image)
        case Change.AUTOCONTRAST:
            low, span = levels.min((0, 1)), np.ptp(levels, (0, 1))
            return np.where(span, (image - low) * (255 / np.maximum(span, 1)), image)
        case Change.EQUALIZE:
            return np.stack([_equalized(image[..., c], levels[..., c]) for c in range(image.shape[2])], -1)
        case Change.SATURATION:
            plain = _grey(image)
        case Change.CONTRAST:
            plain = _grey(levels.mean((0, 1)))
        case Change.SHARPNESS:
            plain, rows = image.copy(), image[:-2] + image[1:-1] + image[2:]
            plain[1:-1, 1:-1] = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * image[1:-1, 1:-1]) / 13
        case _:
            plain = np.zeros(1, np.float32)
    return plain + (image - plain) * amount


def _grey(colours: np.ndarray) -> np.ndarray:
    return (colours @ LUMA)[..., None] if colours.shape[-1] == 3 else colours


def _equalized(channel: np.ndarray, levels: np.ndarray) -> np.ndarray:
    counts = np.bincount(levels.ravel())
    step = counts[:-1].sum() // 255
    return ((np.cumsum(counts) - counts + step // 2) // step)[levels] if step else channel
