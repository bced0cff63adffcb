"""Bytes to text, and writing a file whole or not at all."""

import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

JsonObject = dict[str, Any]  # as a JSON or YAML file holds it: its reader checks the values

PARTIAL = ".partial-"  # starts the name of whatever is half written or half removed

# Of those that fit, the lowest wins: the library's own ranking takes some short UTF-8 files for UTF-16.
# Left to choose among all that it knows, it misreads small Windows-1252 tables.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}


class Decoded(NamedTuple):
    text: str
    guess: str | None  # the encoding's name, unless the bytes prove it


def decode(data: bytes) -> Decoded | None:
    """None for bytes that are not text in Unicode or Windows-1252."""
    from charset_normalizer import from_bytes

    fits = from_bytes(data, cp_isolation=list(_ENCODINGS), threshold=2, preemptive_behaviour=False)
    best = min(fits, key=lambda fit: _ENCODINGS[fit.encoding], default=None)
    if best is None:
        return None
    return Decoded(str(best), [None, "Windows-1252", "UTF-16"][_ENCODINGS[best.encoding]])


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Where to write the file or folder `path`, and any files that go beside it. If the block ends well they are
    renamed into place; otherwise what was there stays. With `durable`, that holds across a power cut too.
    """
    path = path.resolve() if path.is_dir() else path  # `.` has no name. A link to a file is replaced, never followed.
    scratch = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=_scratch_prefix(path), dir=path.parent))
        (probe := scratch / "mode").touch()
        usual_mode = probe.stat().st_mode
        probe.unlink()
        yield scratch / path.name
        for written in scratch.rglob("*"):
            if written.is_file() and written.stat().st_mode != usual_mode:  # safetensors and onnx make theirs private
                written.chmod(usual_mode)
            if durable:
                sync(written)
        for written in sorted(scratch.iterdir(), key=lambda each: each.name == path.name):  # `path` itself comes last
            if written.is_dir() and path.is_dir():  # keep the folder itself: it may be someone's working folder
                for file in written.iterdir():
                    file.replace(path / file.name)
            else:
                written.replace(path.with_name(written.name))
        if durable:
            sync(path.parent)
    except OSError as error:
        if error.errno and PARTIAL in str(error.filename or PARTIAL):
            error.filename = str(path)  # the user knows nothing of the scratch folder
        raise
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


def _scratch_prefix(path: Path) -> str:
    return f"{PARTIAL}{path.name[:48]}-"


def remove_leftovers(path: Path) -> None:
    """Of writes to `path` that were killed. No other process may be writing it."""
    for scratch in path.parent.glob(glob.escape(_scratch_prefix(path)) + "?" * 8):
        shutil.rmtree(scratch, ignore_errors=True)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, are on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems do not offer it
            raise
    finally:
        os.close(descriptor)
