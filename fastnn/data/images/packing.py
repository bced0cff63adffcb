"""How a batch's frames lie in the buffer that the workers fill. They run this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnn.data.images.frames import Frames
from fastnn.data.images.framing import Framing
from fastnn.data.images.reading import PlainJpeg, UnreadableImageError
from fastnn.data.images.workers import Buffer
from fastnn.ops.crops import Piece

_LARGEST_CROP = 4  # in inputs, that goes to the device at its own size


class Request(NamedTuple):
    files: Sequence[str]
    draws: Sequence[float] = ()  # for its random crop
    may_stay_jpeg: bool = False


@dataclass(frozen=True)
class Packing:
    """`count` places of `room` bytes for pixels, then as many for masks."""

    frames: Frames
    count: int
    framing: Framing  # of what the device renders from
    crop_areas: tuple[float, float] | None = None  # for random crops of whole frames
    device_resizes: bool = False

    @property
    def room(self) -> int:
        pixels = math.prod(self.framing.kept) * (_LARGEST_CROP if self.device_resizes else 1)
        return pixels * self.framing.channels * self.framing.dtype.itemsize

    @property
    def size(self) -> int:
        return self.count * (self.room + (2 * math.prod(self.framing.kept) if self.frames.legend else 0))

    def pixels(self, buffer: Buffer) -> np.ndarray:
        """Unless the device resizes."""
        values = buffer.bytes[: self.count * self.room].view(self.framing.dtype)
        return values.reshape(self.count, *self.framing.kept, -1)

    def masks(self, buffer: Buffer) -> np.ndarray:
        return buffer.bytes[self.count * self.room :].view(np.int16).reshape(-1, *self.framing.kept)

    def pack(self, buffer: Buffer, first: int, samples: Sequence[Request]) -> list[Piece | UnreadableImageError]:
        """Fill the places from `first` on, leaving no gaps."""
        results: list[Piece | UnreadableImageError] = []
        start = first * self.room
        for row, sample in enumerate(samples, first):
            try:
                values, piece, mask = self._piece(sample, start)
            except UnreadableImageError as error:
                results.append(error)
                continue
            buffer.bytes[start : start + piece.length].view(values.dtype).reshape(values.shape)[...] = values
            if mask is not None:
                self.masks(buffer)[row] = mask
            results.append(piece)
            start += piece.length
        return results

    def _piece(self, sample: Request, start: int) -> tuple[np.ndarray, Piece, np.ndarray | None]:
        frame = self.frames.load_or_leave(sample.files, self.room if sample.may_stay_jpeg else 0)
        if isinstance(frame, PlainJpeg):
            rows, columns = self._crop(frame.size, sample)
            crop = rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start
            return np.frombuffer(frame.data, np.uint8), Piece(start, len(frame.data), True, *frame.size, *crop), None
        pixels, mask, _ = frame
        if self.crop_areas:
            within = self._crop(pixels.shape[:2], sample)
            pixels, mask = pixels[within], None if mask is None else self.framing.fitted_mask(mask[within])
            if not self.device_resizes or pixels.nbytes > self.room:
                pixels = self.framing.refitted(pixels)
        height, width = pixels.shape[:2]
        return pixels, Piece(start, pixels.nbytes, False, height, width, 0, 0, height, width), mask

    def _crop(self, size: Sequence[int], sample: Request) -> tuple[slice, slice]:
        assert self.crop_areas
        return self.frames.framing.random_crop(size, self.crop_areas, sample.draws)
