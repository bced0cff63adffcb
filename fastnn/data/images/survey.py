"""One pass over a folder's images before training: each is checked, hashed and, if it is to be resident, kept."""

import hashlib
import os
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fastnn.data import cache
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import UnreadableImageError, decode, file_bytes

_VERSION = "1"  # of what `decode` gives
_AT_ONCE = 256


class Survey(NamedTuple):
    """One row for each file."""

    stamps: np.ndarray  # uint64, of name, size and time: cheap, and tells what must be read again
    digests: np.ndarray  # uint64, of the content, so that a copy of the folder is the same data; 0 if unreadable
    pixels: np.ndarray  # with no width, if they are not kept


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) or 1


def _stamp(file: str) -> int:
    with suppress(OSError):
        status = os.stat(file)
        return _hash(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))
    return 0


def _load(path: Path) -> Survey | None:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Survey(*(arrays[name] for name in Survey._fields))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def survey(
    root: Path, files: Sequence[str], how: ImagePreprocessor, keep: bool, workers: int
) -> tuple[Survey, dict[int, str]]:
    """The survey, and why each unreadable file is so. Files that have not changed since the last are not read."""
    stamps = np.array([_stamp(file) for file in files], np.uint64)
    geometry = repr((how.kept, how.seen, how.channels, how.interpolation, how.squeeze)) if keep else ""
    name = f"images/{cache.fingerprint(_VERSION, str(root), geometry)}/{cache.fingerprint(stamps)}.npz"
    shape = (*how.kept, how.channels) if keep else (0,)
    problems: dict[int, str] = {}

    def read(found: Survey, row: int) -> None:
        try:
            data = file_bytes(files[row])
            pixels = decode(data, how)
        except UnreadableImageError as error:
            problems[row] = str(error)
        else:
            found.digests[row] = _hash(data)
            if keep:
                found.pixels[row] = pixels

    def complete(found: Survey) -> Survey:
        rows = [row for row in np.flatnonzero(found.digests == 0).tolist() if row not in problems]
        with (
            ThreadPoolExecutor(max(workers, 1)) as pool,
            tqdm(total=len(rows), desc="Reading images", unit="", disable=None, delay=1, leave=False) as bar,
        ):
            for start in range(0, len(rows), _AT_ONCE):
                for _ in pool.map(lambda row: read(found, row), rows[start : start + _AT_ONCE]):
                    bar.update()
        return found

    def write(partial: Path) -> None:
        found = Survey(stamps, np.zeros_like(stamps), np.zeros((len(files), *shape), np.uint8))
        outdated = sorted(partial.parent.glob("*.npz"))
        if outdated and (before := _load(outdated[0])):
            _, rows, rows_before = np.intersect1d(stamps, before.stamps, return_indices=True)
            found.digests[rows], found.pixels[rows] = before.digests[rows_before], before.pixels[rows_before]
        with partial.open("wb") as out:
            np.savez(out, **complete(found)._asdict())
        for path in outdated:
            path.unlink(missing_ok=True)

    while (found := _load(path := cache.entry(name, write))) is None:
        path.unlink(missing_ok=True)
    return complete(found), problems  # unreadable files are tried again: a missing decoder may have been installed
