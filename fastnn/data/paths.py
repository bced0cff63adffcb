"""Finding the user's files, in an order that is the same on every system."""

import glob
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fastnn.errors import UserError

_LITTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def holds_records(path: Path) -> bool:
    """By its name: JSON, JSON Lines or Parquet."""
    return path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson", ".parquet"))


def plain_name(name: str) -> str:
    """macOS spells accents in file names apart from their letters."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """What a folder holds, less hidden files and what operating systems leave behind."""
    with os.scandir(folder) as found:
        wanted = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _LITTER]
    return sorted(wanted, key=lambda entry: plain_name(entry.name))


def files_under(folder: Path | str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links are followed, except back to a folder above."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in entries(folder):
            if entry.is_dir():
                yield from files_under(entry.path, (*above, real))
            else:
                yield entry.path


def matching(path: Path) -> list[Path]:
    """The files that a file, a folder or a glob stands for."""
    if path.is_dir():
        found = list(files_under(path))
    elif path.exists():
        return [path]
    else:
        root = next(parent for parent in path.absolute().parents if parent.exists())  # its name may hold brackets
        names = glob.glob(str(path.absolute().relative_to(root)), root_dir=root, recursive=True)
        found = [str(root / name) for name in sorted(names, key=plain_name) if (root / name).is_file()]
    if not found:
        problem = "holds no files" if path.is_dir() else "matches no file" if "*" in str(path) else "does not exist"
        raise UserError(f"{path} {problem}", ("data", "path"))
    return [Path(name) for name in found]
