"""Loading frames: from the cache on disk, or else from their files. Worker processes run this."""

import functools
import hashlib
import math
import os
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnn.data.images.framing import WHOLE_AREA, Framing
from fastnn.data.images.legend import Legend
from fastnn.data.images.reading import MissingImageError, PlainJpeg, blamed_on, file_bytes, plain_jpeg

_VERSION = 2  # of what a frame holds
# An entry: a checksum of the rest; its files' stamp and digest; height, width and channels; the pixels; the mask.
_HEADER = struct.Struct("<6Q")


class Frame(NamedTuple):
    pixels: np.ndarray  # (H, W, C); a deep grey one may have one channel
    mask: np.ndarray | None  # int16 (H, W)
    digest: int = 0  # of its files' content, so that a copy of them is the same data


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) or 1


@dataclass(frozen=True)
class Frames:
    """A sample's `files` are a photo and, with a `legend`, its mask. The cache changes no frame."""

    framing: Framing
    legend: Legend | None = None
    whole: bool = False  # for random crops, instead of fitted
    cache: str | None = None  # the folder
    fills_cache: bool = False

    def load(self, files: Sequence[str]) -> Frame:
        frame = self.load_or_leave(files, 0)
        assert isinstance(frame, Frame)
        return frame

    def load_or_leave(self, files: Sequence[str], largest_jpeg: int) -> Frame | PlainJpeg:
        """A plain JPEG of up to so many bytes, which would not be shrunk, is left for a GPU to decode."""
        entry, stamp = (self._entry(files, largest_jpeg), _stamp(files)) if self.cache else ("", 0)
        if entry and (frame := self._read(entry, stamp)):
            return frame
        contents = [file_bytes(file) for file in files]
        with blamed_on(files[0]):
            jpeg = len(contents[0]) <= largest_jpeg and plain_jpeg(contents[0])
        if jpeg and self.framing.shrinkage(jpeg.size) == 1:
            return jpeg
        frame = self._decoded(files, contents)
        if entry and self.fills_cache:
            _write(entry, stamp, frame)
        return frame

    def _entry(self, files: Sequence[str], largest_jpeg: int) -> str:
        """A file that a GPU would decode must have no entry, or the cache would decide who does."""
        name = hashlib.sha256(os.fsencode("\0".join([*files, str(largest_jpeg)]))).hexdigest()
        return f"{self.cache}/{self._kind}/{name[:2]}/{name[2:32]}"

    @functools.cached_property
    def _kind(self) -> str:
        return f"{_hash(repr((_VERSION, self.framing, self.legend, self.whole)).encode()):016x}"

    def _decoded(self, files: Sequence[str], contents: Sequence[bytes]) -> Frame:
        mask = None
        with blamed_on(files[0]):
            planes = self.framing.decode(contents[0])
        if self.legend:
            with blamed_on(files[1]):
                mask = self.legend.classes_in(contents[1])
                if mask.shape[::-1] != planes[0].size:
                    sizes = ("{}×{}".format(*size) for size in (mask.shape[::-1], planes[0].size))
                    raise ValueError("it is {}, and its photo, upright, is {}".format(*sizes))
        digest = _hash(b"".join(contents))
        if self.whole:
            return Frame(*self.framing.whole(planes, mask), digest)
        return Frame(self.framing.fitted(planes), None if mask is None else self.framing.fitted_mask(mask), digest)

    def _read(self, entry: str, stamp: int) -> Frame | None:
        """An entry is not synced, so a power cut may leave it damaged."""
        try:
            data = file_bytes(entry)
            checksum, stored_stamp, digest, height, width, channels = _HEADER.unpack_from(data)
            if stored_stamp != stamp or checksum != _checksum(memoryview(data)[8:]):
                return None
            pixels = np.frombuffer(data, self.framing.dtype, height * width * channels, _HEADER.size)
            mask = np.frombuffer(data, np.int16, height * width, _HEADER.size + pixels.nbytes) if self.legend else None
        except (ValueError, struct.error):
            return None
        return Frame(pixels.reshape(height, width, -1), None if mask is None else mask.reshape(height, width), digest)

    def bytes_for(self, photo_pixels: float) -> float:
        """About how large the frame of such a photo is."""
        framing = self.framing
        pixels = min(photo_pixels, WHOLE_AREA * math.prod(framing.seen)) if self.whole else math.prod(framing.kept)
        return pixels * (framing.channels * framing.dtype.itemsize + (2 if self.legend else 0))

    def digest(self, files: Sequence[str]) -> int:
        return self.load(files).digest


def _stamp(files: Sequence[str]) -> int:
    """It changes when one of the files does."""
    try:
        return _hash(
            repr([(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, files)]).encode()
        )
    except OSError as error:
        raise MissingImageError(error.filename, str(error.strerror)) from error


def _checksum(data: memoryview) -> int:
    """A sum of words, since a CRC would take longer than reading them does."""
    return int(np.frombuffer(data, np.uint64).sum())


def _write(entry: str, stamp: int, frame: Frame) -> None:
    parts = [_HEADER.pack(0, stamp, frame.digest, *frame.pixels.shape)]
    parts += [np.ascontiguousarray(part).data for part in frame[:2] if part is not None]  # type: ignore[misc]
    data = bytearray().join(parts)
    data += bytes(-len(data) % 8)
    data[:8] = _checksum(memoryview(data)[8:]).to_bytes(8, "little")
    # Not `files.atomic`: its scratch folder and checks are too slow for thousands of entries a second.
    partial = f"{entry}.{os.getpid()}-{threading.get_ident()}"
    try:
        os.makedirs(os.path.dirname(entry), exist_ok=True)
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, entry)
    except OSError:  # with no room for it, the frame is decoded again the next time
        with suppress(OSError):
            os.unlink(partial)
