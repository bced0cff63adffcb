"""From stored pixels to a training batch in one kernel: gather, crop, flip, colour, normalise, erase and mix."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fastnn.core.backend import Kernel
from fastnn.core.random import Noise

IGNORED = -100  # in a mask, a pixel that does not count
QUANTILES = 1024  # in each row of the table from which mixing shares are drawn
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
CROP_RATIO, ERASE_RATIO = 4 / 3, 3.3  # the most that one side of a box exceeds the other

# The columns of a sample's noise. `cuda/kernels/augment.cu` lists them in the same order.
Draw = IntEnum(
    "Draw",
    "CROP_Y CROP_X CROP_AREA CROP_RATIO FLIP BRIGHTNESS CONTRAST SATURATION HUE "
    "ERASE ERASE_Y ERASE_X ERASE_AREA ERASE_RATIO MIX MIX_KIND MIX_SHARE MIX_Y MIX_X",
    start=0,
)


@dataclass(frozen=True)
class Rendering:
    """What is done to each image. The fields from `crop_padding` on are those of the `augment` settings."""

    size: tuple[int, int]  # height and width of the result
    box: tuple[int, int, int, int]  # top, left, height and width of what is seen of a stored image
    classes: int = 0
    grey: float = 127.5  # the level that contrast turns about
    crop_padding: int = 0
    padding_mode: str = "zeros"
    resized_crop: tuple[float, float] | None = None
    flip: bool = False
    vertical_flip: bool = False
    color_jitter: float = 0.0
    hue: float = 0.0
    erase: float = 0.0
    erase_area: tuple[float, float] = (0.02, 0.33)
    mixup: float = 0.0
    cutmix: float = 0.0
    mix_probability: float = 1.0

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def resamples(self) -> bool:
        return bool(self.resized_crop) or self.size != self.box[2:]

    @property
    def recolours(self) -> bool:
        return bool(self.color_jitter or self.hue)

    @property
    def cutmix_share(self) -> float:
        return 0.5 if self.mixup and self.cutmix else float(bool(self.cutmix))

    def mix_quantiles(self) -> np.ndarray:
        """(2, QUANTILES): evenly spaced quantiles of the Beta distributions of mixup and of cutmix."""
        wanted = (np.arange(QUANTILES) + 0.5) / QUANTILES
        rows = np.ones((2, QUANTILES), np.float32)
        for row, alpha in zip(rows, (self.mixup, self.cutmix), strict=True):
            if alpha:  # over logits, where the density has no poles
                logits = np.linspace(-1, 1, 20001) * (12 / alpha + 6 / alpha**0.5)
                density = np.exp(-alpha * (np.logaddexp(0, logits) + np.logaddexp(0, -logits) - np.log(4)))
                cumulative = (np.cumsum(density) - density / 2) / density.sum()
                row[:] = 0.5 + 0.5 * np.tanh(np.interp(wanted, cumulative, logits) / 2)
        return rows


@Kernel
def render_batch(
    images: np.ndarray,
    targets: np.ndarray | None,
    ids: np.ndarray,
    noise: Noise[np.ndarray],
    first_sample: int,
    affine: np.ndarray,
    quantiles: np.ndarray | None,
    how: Rendering,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Float32 (N, H, W, C) from `images`, which are uint8 or float32 in that layout; and their targets, if any.

    `targets` are int64 labels, float32 rows, or masks of the images' size, which move with them and become int64.
    `ids` is a ring of rows of sample numbers, one for each step. `noise` is (whole batch, len(Draw)), and these
    samples start at `first_sample` in it. `affine` is (2, C): a scale and a shift. If `how.mixes`, each sample is mixed
    with the next, so a row of `ids` has N + 1 numbers, and the labels become float32 (N, classes).
    """
    ids = ids[noise.key[1] % len(ids)]
    draws = noise.to_numpy()[(first_sample + np.arange(len(ids))) % noise.shape[0]].T
    pixels = render_pixels(images, ids, draws, affine, how)
    if targets is not None:
        targets = _moved_masks(targets, ids, draws, how) if targets.ndim == 3 else targets[ids]
    if how.erase:
        pixels[_erased(draws, how)] = 0
    if not how.mixes:
        return pixels, targets
    assert targets is not None and quantiles is not None
    return _mix(pixels, targets, draws[:, :-1], quantiles, how)


@Kernel
def render_pixels(
    images: np.ndarray, ids: np.ndarray, draws: np.ndarray, affine: np.ndarray, how: Rendering
) -> np.ndarray:
    """The part of `render_batch` on the CPU that passes over every pixel: crop, recolour and normalise."""
    pixels = (_resample if how.resamples else _crop)(images, ids, draws, how).astype(np.float32, copy=False)
    if how.recolours:
        pixels = np.clip(recolour(pixels, draws, how), 0, 255)
    rows = pixels.reshape(-1, how.size[1] * images.shape[3])  # long rows: NumPy is slow on an inner axis of 3
    rows *= np.tile(affine[0], how.size[1])
    rows += np.tile(affine[1], how.size[1])
    return rows.reshape(pixels.shape)


def _between(bounds: tuple[float, float], draw: np.ndarray) -> np.ndarray:
    return bounds[0] + (bounds[1] - bounds[0]) * draw


def _whole_below(limit: np.ndarray | int, draw: np.ndarray) -> np.ndarray:
    return (draw * np.asarray(limit, np.float32)).astype(np.int64)


def _sides(area: np.ndarray, draw: np.ndarray, ratio: float, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Of a box with a share `area` of the image. Where one side would not fit, the other makes up for it."""
    pixels = area * (height * width)
    box_height = np.sqrt(pixels * np.exp((2 * draw - 1) * np.float32(np.log(ratio))))
    box_height = np.minimum(np.maximum(box_height, pixels / width), height)
    return box_height, np.minimum(pixels / box_height, width)


def _places(draws: np.ndarray, how: Rendering) -> list[tuple[np.ndarray, np.ndarray]]:
    """For rows, then columns: where each lies before the shift and the flip, and whether it is inside the image."""
    places = []
    quarter = _whole_below(4, draws[Draw.FLIP, :, None])  # one draw decides both flips
    flips = how.vertical_flip & (quarter % 2 == 0), how.flip & (quarter < 2)
    for size, draw, flipped in zip(how.size, (Draw.CROP_Y, Draw.CROP_X), flips, strict=True):
        place = np.arange(size) + _whole_below(2 * how.crop_padding + 1, draws[draw])[:, None] - how.crop_padding
        place = np.where(flipped, place[:, ::-1], place)
        reflected = size - 1 - np.abs(size - 1 - np.abs(place))
        places.append((reflected, (reflected == place) | (how.padding_mode == "reflect")))
    return places


def _lookup(images: np.ndarray, ids: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    _, height, width, channels = images.shape
    starts = (ids[:, None] * height + rows) * width
    return images.reshape(-1, channels).take(starts[:, :, None] + columns[:, None, :], axis=0)


def _blank_outside(
    pixels: np.ndarray, rows_inside: np.ndarray, columns_inside: np.ndarray, blank: int = 0
) -> np.ndarray:
    pixels[~rows_inside] = blank
    pixels.swapaxes(1, 2)[~columns_inside] = blank
    return pixels


def _crop(images: np.ndarray, ids: np.ndarray, draws: np.ndarray, how: Rendering) -> np.ndarray:
    top, left, height, width = how.box
    if not (how.crop_padding or how.flip or how.vertical_flip):
        return images[ids, top : top + height, left : left + width]
    (rows, rows_inside), (columns, columns_inside) = _places(draws, how)
    return _blank_outside(_lookup(images, ids, top + rows, left + columns), rows_inside, columns_inside)


def sources_of(stored: tuple[int, ...], draws: np.ndarray, how: Rendering) -> list[tuple[np.ndarray, np.ndarray]]:
    """As `_places`, but in the stored image, and between its pixels. Pixel centres are at halves."""
    box = [np.full(draws.shape[1], value, np.float32) for value in how.box]
    if how.resized_crop:
        area = _between(how.resized_crop, draws[Draw.CROP_AREA])
        height, width = _sides(area, draws[Draw.CROP_RATIO], CROP_RATIO, *stored)
        box = [draws[Draw.CROP_Y] * (stored[0] - height), draws[Draw.CROP_X] * (stored[1] - width), height, width]
    places, sources = _places(draws, how), []
    for (place, inside), start, side, size, limit in zip(places, box[:2], box[2:], how.size, stored, strict=True):
        exact = start[:, None] + (place.astype(np.float32) + 0.5) * (side / size)[:, None] - 0.5
        sources.append((np.clip(exact, 0, limit - 1), inside))
    return sources


def _moved_masks(masks: np.ndarray, ids: np.ndarray, draws: np.ndarray, how: Rendering) -> np.ndarray:
    (rows, rows_inside), (columns, columns_inside) = sources_of(masks.shape[1:], draws, how)
    nearest = _lookup(masks[..., None], ids, (rows + 0.5).astype(np.int64), (columns + 0.5).astype(np.int64))
    return _blank_outside(nearest[..., 0].astype(np.int64), rows_inside, columns_inside, IGNORED)


def _resample(images: np.ndarray, ids: np.ndarray, draws: np.ndarray, how: Rendering) -> np.ndarray:
    """Bilinear."""
    places, taps = sources_of(images.shape[1:3], draws, how), []
    for (exact, _), limit in zip(places, images.shape[1:3], strict=True):
        low = exact.astype(np.int64)
        taps.append((low, np.minimum(low + 1, limit - 1), exact - np.floor(exact)))
    (above, below, down), (before, after, across) = taps
    lines = []
    for rows in (above, below):
        first = _lookup(images, ids, rows, before).astype(np.float32)
        lines.append(first + (_lookup(images, ids, rows, after) - first) * across[:, None, :, None])
    return _blank_outside(lines[0] + (lines[1] - lines[0]) * down[:, :, None, None], places[0][1], places[1][1])


def recolour(pixels: np.ndarray, draws: np.ndarray, how: Rendering) -> np.ndarray:
    spread = (1 - how.color_jitter, 1 + how.color_jitter)
    brightness, contrast, saturation = _between(spread, draws[Draw.BRIGHTNESS : Draw.HUE, :, None, None, None])
    if pixels.shape[-1] == 3:
        luma = (pixels @ LUMA)[..., None]
        chroma = pixels - luma
        if how.hue:  # a turn about the grey axis, which then gets its luma back
            angle = _between((-how.hue, how.hue), draws[Draw.HUE, :, None, None, None]) * (2 * np.pi)
            across = (np.roll(chroma, 1, -1) - np.roll(chroma, -1, -1)) * 3**-0.5
            chroma = chroma * np.cos(angle) + across * np.sin(angle)
            chroma -= (chroma @ LUMA)[..., None]
        pixels = luma + chroma * saturation
    return (how.grey + (pixels - how.grey) * contrast) * brightness


def _boxes(size: tuple[int, int], sides: tuple[np.ndarray, ...], corners: np.ndarray) -> np.ndarray:
    """A mask (N, H, W) of one box for each sample, wholly inside the image."""
    spans = []
    for limit, side, draw in zip(size, sides, corners, strict=True):
        whole = (side + 0.5).astype(np.int64)
        offset = np.arange(limit) - _whole_below(limit - whole + 1, draw)[:, None]
        spans.append((offset >= 0) & (offset < whole[:, None]))
    return spans[0][:, :, None] & spans[1][:, None, :]


def _erased(draws: np.ndarray, how: Rendering) -> np.ndarray:
    sides = _sides(_between(how.erase_area, draws[Draw.ERASE_AREA]), draws[Draw.ERASE_RATIO], ERASE_RATIO, *how.size)
    return _boxes(how.size, sides, draws[Draw.ERASE_Y :][:2]) & (draws[Draw.ERASE] < how.erase)[:, None, None]


def _mix(
    pixels: np.ndarray, targets: np.ndarray, draws: np.ndarray, quantiles: np.ndarray, how: Rendering
) -> tuple[np.ndarray, np.ndarray]:
    cuts = draws[Draw.MIX_KIND] < how.cutmix_share
    share = quantiles[cuts.astype(np.int64), _whole_below(QUANTILES, draws[Draw.MIX_SHARE])]  # the partner's
    share *= draws[Draw.MIX] < how.mix_probability
    pasted = _boxes(how.size, tuple(np.sqrt(share) * side for side in how.size), draws[Draw.MIX_Y :])
    weights = np.where(cuts[:, None, None], pasted, share[:, None, None])[..., None]
    pixels = pixels[:-1] * (1 - weights) + pixels[1:] * weights
    if targets.ndim == 3:
        return pixels, np.where(pasted, targets[1:], targets[:-1])
    share = np.where(cuts, pasted.mean((1, 2), dtype=np.float32), share)[:, None]
    rows = targets if targets.ndim == 2 else targets[:, None] == np.arange(how.classes)
    return pixels, rows[:-1] * (1 - share) + rows[1:] * share
