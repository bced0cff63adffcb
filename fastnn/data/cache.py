"""The cache of downloads and decoded data, which several processes may fill at once."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnn.core.cache import cache_root
from fastnn.errors import RunError
from fastnn.files import atomic, remove_leftovers


def entry(name: str, write: Callable[[Path], object]) -> Path:
    """The cached file `name`. If it is absent, one process calls `write`; the file appears whole or not at all."""
    path = cache_root() / "data" / name
    if path.exists():
        return path
    from fastnn import locks  # filelock is slow to import

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locks.wait_for(Path(f"{path}.lock"), path):
            if not path.exists():
                remove_leftovers(path)
                with atomic(path) as partial:
                    write(partial)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error}. Make room, or set FASTNN_CACHE to another folder") from error
    return path


class Blocks(NamedTuple):
    """An array that is never whole in memory, as runs of its rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    parts: Iterable[np.ndarray]


def fingerprint(*parts: np.ndarray | Blocks | bytes | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | Blocks):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            for block in part.parts if isinstance(part, Blocks) else [part]:
                digest.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        else:
            data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
            digest.update(f"{len(data)}:".encode())
            digest.update(data)
    return digest.hexdigest()[:32]
