"""From a photo of any size and depth to a frame: the pixels that a batch is rendered from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from fastnn.data.base import IGNORED
from fastnn.data.images.reading import deep_values, eight_bit, has_deep_mode, open_image, upright
from fastnn.ops.augment import CROP_RATIO

Fit = Literal["crop", "pad", "stretch"]
Size = tuple[int, int]  # height and width
Planes = list[Image.Image]  # one 8-bit image; or one of floats for each channel, since Pillow has no deep colour

_CROP_TRIES = 10
CROP_DRAWS = 2 * _CROP_TRIES + 2
WHOLE_AREA = 12  # the most that a whole frame has, in inputs: the usual smallest crop, 8%, then fills one


class Span(NamedTuple):
    """Along one axis: the photo from `start` to `end` becomes `length` pixels of the frame, from `first` on."""

    start: float
    end: float
    first: int
    length: int


@dataclass(frozen=True)
class Framing:
    """A photo is brought to the size `kept`, by `fit`. Validation sees the middle `seen` of that."""

    kept: Size
    seen: Size
    channels: int = 3
    interpolation: str = "bicubic"
    fit: Fit = "crop"
    value_range: tuple[float, float] | None = None  # the deep values that become 0 and 255; None for 8-bit frames
    draft: bool = False  # a JPEG is decoded at reduced size, which gives other pixels than decoding it whole
    rounds_down: bool = False  # an odd margin around the middle, as transformers does; torchvision rounds to even

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.value_range else np.uint8)

    def decode(self, data: bytes) -> Planes:
        if self.value_range and (values := deep_values(data)) is not None:
            return self.planes(values)
        image = open_image(data)
        if isinstance(image, np.ndarray):
            return self.planes(image)
        if self.draft:
            image.draft(None, (2 * max(self.kept),) * 2)
        return self.planes(upright(image))

    def planes(self, image: Image.Image | np.ndarray) -> Planes:
        """From an upright image, or from deep values."""
        if self.value_range and (isinstance(image, np.ndarray) or has_deep_mode(image)):
            return _planes_of(np.atleast_3d(self.scaled(np.asarray(image))))
        image = eight_bit(image, "L" if self.channels == 1 else "RGB")
        return [band.convert("F") for band in image.split()] if self.value_range else [image]

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Deep values, on the scale of 8-bit ones. None is clipped; NaN counts as black."""
        assert self.value_range
        low, high = self.value_range
        values = (values.astype(np.float32) - low) * (255 / (high - low))
        return np.nan_to_num(values, copy=False, posinf=255, neginf=0)

    def spans(self, photo: Sequence[int]) -> list[Span]:
        """With `crop`, the middle is what resizing the shorter side and then cropping gives in timm and torchvision."""
        tight = int((self.kept[1] * photo[0] > self.kept[0] * photo[1]) != (self.fit == "pad"))  # fits exactly
        spans = []
        for side, kept, seen in zip(photo, self.kept, self.seen, strict=True):
            scaled = kept if self.fit == "stretch" else max(side * self.kept[tight] // photo[tight], 1)
            if scaled < kept:
                spans.append(Span(0, side, (kept - scaled) // 2, scaled))
            else:
                start = min(max(self._margin(scaled, seen) - self._margin(kept, seen), 0), scaled - kept)
                spans.append(Span(start * side / scaled, (start + kept) * side / scaled, 0, kept))
        return spans

    def _margin(self, outer: int, inner: int) -> int:
        return (outer - inner) // 2 if self.rounds_down else round((outer - inner) / 2)

    def fitted(self, planes: Planes) -> np.ndarray:
        """(*kept, channels), padded with black."""
        rows, columns = spans = self.spans(planes[0].size[::-1])
        size, box = (columns.length, rows.length), (columns.start, rows.start, columns.end, rows.end)
        pixels = _values_of([plane.resize(size, Image.Resampling[self.interpolation.upper()], box) for plane in planes])
        return np.broadcast_to(self._padded(pixels, spans, 0), (*self.kept, self.channels))

    def fitted_mask(self, mask: np.ndarray) -> np.ndarray:
        spans = self.spans(mask.shape)
        return self._padded(_nearest(mask, spans), spans, IGNORED)

    def _padded(self, values: np.ndarray, spans: Sequence[Span], fill: int) -> np.ndarray:
        if values.shape[:2] == self.kept:
            return values
        padded = np.full((*self.kept, *values.shape[2:]), fill, values.dtype)
        padded[tuple(slice(span.first, span.first + span.length) for span in spans)] = values
        return padded

    def refitted(self, pixels: np.ndarray) -> np.ndarray:
        return self.fitted(_planes_of(pixels))

    def shrinkage(self, photo: Sequence[int]) -> int:
        """The whole factor by which `whole` shrinks a photo: whole, since that is quick."""
        return math.ceil(math.sqrt(math.prod(photo) / (WHOLE_AREA * math.prod(self.seen))))

    def whole(self, planes: Planes, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """All of the photo, for random crops."""
        factor = self.shrinkage(planes[0].size)
        if factor == 1:
            return _values_of(planes), mask
        pixels = _values_of([plane.reduce(factor) for plane in planes])
        spans = [Span(0, side * factor, 0, side) for side in pixels.shape[:2]]
        return pixels, None if mask is None else _nearest(mask, spans)

    def random_crop(self, frame: Sequence[int], areas: Sequence[float], draws: Sequence[float]) -> tuple[slice, slice]:
        """torchvision's RandomResizedCrop, by `CROP_DRAWS` uniform numbers. A crop's shape varies about that of what
        validation sees. If no try fits, the crop is the largest that does: anywhere, where torchvision's is central.
        """
        shape = self.seen if self.fit == "crop" else frame
        aspect, area = shape[1] / shape[0], frame[0] * frame[1]
        for share, turn in zip(draws[2::2], draws[3::2], strict=True):
            pixels, ratio = area * (areas[0] + (areas[1] - areas[0]) * share), aspect * CROP_RATIO ** (2 * turn - 1)
            sides = round(math.sqrt(pixels / ratio)), round(math.sqrt(pixels * ratio))
            if 0 < sides[0] <= frame[0] and 0 < sides[1] <= frame[1]:
                break
        else:
            tallest, widest = frame[1] / aspect * CROP_RATIO, frame[0] * aspect * CROP_RATIO
            sides = min(frame[0], math.ceil(tallest)), min(frame[1], math.ceil(widest))
        top, left = (int(draws[axis] * (frame[axis] - sides[axis] + 1)) for axis in (0, 1))
        return slice(top, top + sides[0]), slice(left, left + sides[1])

    def class_map(self, scores: np.ndarray, photo: Sequence[int], unseen: int) -> np.ndarray:
        """The best class at each of the photo's own pixels, from (classes, h, w) scores of what validation sees."""
        covered, box = [], []
        for span, side, kept, seen, size in zip(
            self.spans(photo), photo, self.kept, self.seen, scores.shape[1:], strict=True
        ):
            scale, origin = span.length / (span.end - span.start), self._margin(kept, seen) - span.first
            ends = np.clip(np.rint(span.start + (origin + np.array([0, seen])) / scale), 0, side).astype(int)
            covered.append(slice(ends[0], max(ends[1], ends[0] + 1)))
            box.append(np.clip(((ends - span.start) * scale - origin) * (size / seen), 0, size).tolist())
        classes = np.full(photo, unseen)
        window = classes[tuple(covered)]
        best = np.full(window.shape, -np.inf, np.float32)
        area = box[1][0], box[0][0], box[1][1], box[0][1]
        for number, plane in enumerate(scores.astype(np.float32)):  # one at a time: a photo may be large
            resized = np.asarray(Image.fromarray(plane).resize(window.shape[::-1], Image.Resampling.BILINEAR, area))
            window[resized > best] = number
            np.maximum(best, resized, out=best)
        return classes


def _planes_of(pixels: np.ndarray) -> Planes:
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return [Image.fromarray(pixels)]
    return [Image.fromarray(pixels[..., channel]) for channel in range(pixels.shape[2])]


def _values_of(planes: Planes) -> np.ndarray:
    return np.atleast_3d(np.asarray(planes[0])) if len(planes) == 1 else np.dstack([*map(np.asarray, planes)])


def _nearest(mask: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    for axis, span in enumerate(spans):
        centres = span.start + (np.arange(span.length) + 0.5) * ((span.end - span.start) / span.length)
        mask = mask.take(centres.astype(np.int64), axis, mode="clip")
    return mask
