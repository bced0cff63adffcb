"""The look that photos get before training. Of a large set it takes in only a sample, so that the start stays quick."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from fastnn.data.images.frames import Frames
from fastnn.data.images.reading import Header, UnreadableImageError, blamed_on, deep_values, file_bytes, header
from fastnn.data.images.workers import Workers
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
R = TypeVar("R")

SMALL_SET = 4096  # photos
_SMALL_SET_PIXELS = 10**9
_FEW = 1000  # photos, for which processes would not repay their start
_HEADERS = 256
_SAMPLE_PIXELS = 2 * 10**8  # decoded to measure something
_DEEP_SHARE = 0.1  # below this, deep files are strays in an 8-bit set
_SIZES = 100_000  # of files, that go into a large set's fingerprint


def spread(count: int, most: int) -> np.ndarray:
    return np.arange(min(count, most)) * count // max(min(count, most), 1)


class Survey:
    """`files` has a row for each sample: its photo, and any mask."""

    def __init__(self, files: np.ndarray, workers: int) -> None:
        self.files, self.workers = files, Workers(workers, in_processes=len(files) > _FEW)
        peeked = list(self.readable(_peek, files[spread(len(files), _HEADERS), 0]))
        self.headers = [each for each, _ in peeked]
        self.file_bytes = sum(size for _, size in peeked) / max(len(peeked), 1)  # a photo's, on average
        self.pixels = sum(each.height * each.width for each in self.headers) / max(len(peeked), 1)
        self.is_small = len(files) <= SMALL_SET and len(files) * self.pixels <= _SMALL_SET_PIXELS

    def readable(self, function: Callable[..., R], items: np.ndarray) -> Iterator[R]:
        """A file that fails here is named when its frame is loaded."""
        return (each for each in self.workers.each(function, items) if not isinstance(each, UnreadableImageError))

    def sample(self, rows: np.ndarray, most: int) -> np.ndarray:
        """Evenly spread `rows` of the files: fewer of large photos, which are slow to decode."""
        return self.files[rows[spread(len(rows), min(most, max(32, int(_SAMPLE_PIXELS / (self.pixels or 1)))))]]

    def value_range(self) -> tuple[float, float] | None:
        """Black and white for all deep photos: whole bits, 0 to 1, or else the extremes. None for an 8-bit set."""
        deep = sum(each.is_deep for each in self.headers)
        if deep <= _DEEP_SHARE * len(self.headers):
            if deep:
                logger.info("A few photos have more than 8 bits, and lose the rest. data.value_range would keep them.")
            return None
        extremes = list(self.readable(_extremes, self.sample(np.arange(len(self.files)), SMALL_SET // 4)[:, 0]))
        low, high = min([0, *(each[0] for each in extremes)]), max([0, *(each[1] for each in extremes)])
        if isinstance(high, int) and not low:
            high = 2 ** max(high.bit_length(), 8) - 1
        elif not low and (not high or 0.1 <= high <= 1):
            high = 1
        logger.info("The photos keep their depth, from black at %g to white at %g (data.value_range).", low, high)
        return float(low), float(high)

    def digests(self, frames: Frames, skip_unreadable: bool) -> np.ndarray:
        """Decode every sample. Returns uint64 digests of their files, with 0 for one that is unreadable."""
        digests, problems = np.zeros(len(self.files), np.uint64), []
        results = self.workers.each(frames.digest, self.files)
        for row, result in enumerate(
            tqdm(results, "Reading images", len(digests), False, unit="", disable=None, delay=1)
        ):
            if isinstance(result, UnreadableImageError):
                problems.append(f"{result.file}: {result.reason}")
            else:
                digests[row] = result
        report_unreadable(problems, skip_unreadable)
        return digests

    def outline(self) -> list[np.ndarray | bytes]:
        """What stands for the content of a set that is too large to read: names, sizes, and a few files' bytes."""
        sizes = [_size(file) for file in self.files[spread(len(self.files), _SIZES)].flat]
        names = "\0".join([file.rpartition(os.sep)[2] for file in self.files[:, 0]])
        few = [*self.readable(_head, self.files[spread(len(self.files), _HEADERS)].ravel())]
        return [np.array(sizes, np.int64), os.fsencode(names), *few]


def _peek(path: str) -> tuple[Header, int]:
    with blamed_on(path):
        return header(data := file_bytes(path)), len(data)


def _extremes(path: str) -> tuple[float, float]:
    with blamed_on(path):
        values = deep_values(file_bytes(path))
        if values is None:
            return 0, 0
        values = values[np.isfinite(values)]
        return values.min().item(), values.max().item()


def _size(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_size
    return -1


def _head(path: str) -> bytes:
    with blamed_on(path), open(path, "rb") as file:
        return file.read(1 << 16)


def share_shown(headers: Sequence[Header], size: Sequence[int]) -> float:
    """Of the median photo, by the largest crop with the shape of `size`."""
    turns = [abs(math.log(each.width * size[0] / (each.height * size[1]))) for each in headers]
    return math.exp(-np.median(turns)) if turns else 1.0


def report_unreadable(problems: Sequence[str], skip: bool, to_skip: str = "set data.skip_unreadable=true") -> None:
    if not problems:
        return
    lines = "".join(f"\n  {problem}" for problem in problems[:20]) + "\n  ..." * (len(problems) > 20)
    count = f"{len(problems):,} image{'s' * (len(problems) > 1)}"
    if not skip:
        raise UserError(f"{count} cannot be read:{lines}\nMend or remove them, or {to_skip}", ("data",))
    logger.warning("Leaving out %s that cannot be read:%s", count, lines)
