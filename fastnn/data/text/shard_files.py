"""Files of token ids: nanoGPT's, which are bare, and llm.c's, which start with a header."""

import logging
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_PATH = ("data", "path")
_HEADER_BYTES = 1024  # int32: magic number, version, tokens, then zeros
_SHORT: np.dtype = np.dtype("<u2")
_LONG: np.dtype = np.dtype("<u4")
_HEADERS = {(20240520, 1): _SHORT, (20240801, 7): _LONG}
_BLOCK = 1 << 22


class Span(NamedTuple):
    """Tokens `first` to `first + length` of a file."""

    path: Path
    dtype: np.dtype
    header: int  # bytes
    first: int
    length: int

    def part(self, start: int, length: int) -> "Span":
        return self._replace(first=self.first + start, length=min(length, self.length - start))

    def _mapped(self) -> mmap.mmap:
        """For a moment only: pages that stay mapped count as the process's memory, and each map holds a file open."""
        size = self.header + (self.first + self.length) * self.dtype.itemsize
        try:
            with self.path.open("rb") as file:
                return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise UserError(f"{self.path} was removed or cut short while in use: {error}", _PATH) from error

    def _tokens(self, memory: mmap.mmap) -> np.ndarray:
        return np.frombuffer(memory, self.dtype, self.length, self.header + self.first * self.dtype.itemsize)

    def _checked(self, rows: np.ndarray, starts: np.ndarray, vocabulary: int | None) -> np.ndarray:
        if vocabulary and rows.max() >= vocabulary:
            row, column = np.argwhere(rows >= vocabulary)[0]
            raise UserError(
                f"{self.path}: token {self.first + starts[row] + column:,} has the id {rows[row, column]}, and the "
                f"vocabulary has {vocabulary:,}. Check data.tokenizer, data.vocab_size and data.dtype",
                _PATH,
            )
        return rows

    def windows(self, starts: np.ndarray, length: int, vocabulary: int) -> np.ndarray:
        """A row of tokens from each of `starts`. Past the end, the last token repeats."""
        memory = self._mapped()
        if hasattr(mmap, "MADV_RANDOM") and starts[-1] - starts[0] != (len(starts) - 1) * (length - 1):
            memory.madvise(mmap.MADV_RANDOM)  # reading ahead would be wasted
        # `take` lets other threads run while it waits for the disk.
        rows = self._tokens(memory).take(starts[:, None] + np.arange(length), mode="clip")
        return self._checked(rows, starts, vocabulary)

    def blocks(self, vocabulary: int | None = None) -> Iterator[np.ndarray]:
        for start in range(0, self.length, _BLOCK):
            yield self._checked(self._tokens(self._mapped())[None, start:][:, :_BLOCK], np.array([start]), vocabulary)


def open_span(path: Path, dtype: str | None, vocabulary: int | None) -> Span:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(1 << 16)
    magic, version, count = np.frombuffer(head[:12].ljust(12), "<i4").tolist()
    if stated := _HEADERS.get((magic, version)):
        if size != _HEADER_BYTES + count * stated.itemsize:
            raise UserError(
                f"{path} has {size:,} bytes, and its header promises {count:,} tokens of {stated.itemsize} bytes: "
                "it is cut short or damaged",
                _PATH,
            )
        return Span(path, stated, _HEADER_BYTES, 0, count)
    if magic in {known for known, _ in _HEADERS} | {20240522}:  # the last is that of llm.c's multiple-choice sets
        raise UserError(f"{path} is an llm.c file ({magic}, version {version}), but not a shard of tokens", _PATH)
    if dtype:
        chosen = _SHORT if dtype == "uint16" else _LONG
    elif (vocabulary or 0) > 2**16:
        chosen = _LONG
    elif size % 4 == 0 and _has_high_halves(np.frombuffer(head, _SHORT)):
        logger.info("%s is read as uint32, since every second 16-bit value is about zero.", path)
        chosen = _LONG
    else:
        chosen = _SHORT
    if size % chosen.itemsize:
        raise UserError(f"{path} has {size:,} bytes, which is no whole number of {chosen.name}: see data.dtype", _PATH)
    return Span(path, chosen, 0, 0, size // chosen.itemsize)


def _has_high_halves(halves: np.ndarray) -> bool:
    low, high = halves[::2].max(initial=0), halves[1::2].max(initial=0)
    return len(halves) >= 32 and bool(low > 255 if 0 < high < 16 else high == 0 and low > 1)


def write_shard(path: Path, tokens: np.ndarray, vocabulary: int) -> None:
    dtype = _SHORT if vocabulary <= 2**16 else _LONG
    header = np.zeros(_HEADER_BYTES // 4, "<i4")
    header[:3] = *next(mark for mark, stated in _HEADERS.items() if stated == dtype), len(tokens)
    with path.open("wb") as file:
        file.write(header.data)
        file.write(tokens.astype(dtype, copy=False).data)
