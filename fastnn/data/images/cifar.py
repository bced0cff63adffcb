"""CIFAR-10 and CIFAR-100: the binary and the Python version, packed or not."""

import io
import itertools
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnn.data import cache, labels, unpickled
from fastnn.data.resident import Samples
from fastnn.errors import UserError

_PATH = ("data", "path")
_PIXELS = 3 * 32 * 32


class _Version(NamedTuple):
    folder: str
    archive: str
    files: tuple[str, ...]  # training batches, then the test batch, then the class names
    label_bytes: int = 0  # of the binary version: the last one is the class
    key_prefix: str = ""  # of the Python version


_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_VERSIONS = {
    "cifar10": (
        _Version(
            "cifar-10-batches-bin", "cifar-10-binary.tar.gz", (*(f"{n}.bin" for n in _BATCHES), "batches.meta.txt"), 1
        ),
        _Version("cifar-10-batches-py", "cifar-10-python.tar.gz", (*_BATCHES, "batches.meta")),
    ),
    "cifar100": (
        _Version("cifar-100-binary", "cifar-100-binary.tar.gz", ("train.bin", "test.bin", "fine_label_names.txt"), 2),
        _Version("cifar-100-python", "cifar-100-python.tar.gz", ("train", "test", "meta"), 0, "fine_"),
    ),
}


def read_cifar(path: Path, name: str) -> tuple[Samples, Samples, list[str]]:
    versions = _VERSIONS[name]
    for version, folder in itertools.product(versions, (False, True)):
        place = path / version.folder if folder else path
        if all((place / file).is_file() for file in version.files):
            return _parse({file: (place / file).read_bytes() for file in version.files}, version, place)
    archives = [path] if path.is_file() else [path / version.archive for version in versions]
    for archive in filter(Path.is_file, archives):
        found = _unpack(archive, {file for version in versions for file in version.files})
        for version in versions:
            if set(version.files) <= set(found):
                return _parse(found, version, archive)
    raise UserError(
        f"{path} does not hold {name}. Give a folder with {versions[0].archive} or {versions[1].archive}, packed or "
        f"not; the first holds {', '.join(versions[0].files)}",
        _PATH,
    )


def _unpack(archive: Path, wanted: set[str]) -> dict[str, bytes]:
    """Inflating takes seconds, so the wanted members are cached as a plain archive."""

    def inflate(partial: Path) -> None:
        with tarfile.open(archive) as source, tarfile.open(partial, "w") as plain:
            for member in source:
                if member.isfile() and Path(member.name).name in wanted:
                    plain.addfile(member, source.extractfile(member))

    status = archive.stat()
    key = cache.fingerprint(str(archive), f"{status.st_size} {status.st_mtime_ns}", *sorted(wanted))
    try:
        with tarfile.open(cache.entry(f"unpacked/{key}.tar", inflate)) as plain:
            return {Path(member.name).name: (plain.extractfile(member) or io.BytesIO()).read() for member in plain}
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(f"{archive} is damaged or cut short: fetch it again", _PATH) from error


def _parse(contents: dict[str, bytes], version: _Version, place: Path) -> tuple[Samples, Samples, list[str]]:
    *batches, meta = version.files
    if version.label_bytes:
        class_names = contents[meta].decode(errors="replace").split()
    else:
        values = unpickled.after(
            unpickled.literals(contents[meta], f"{place / meta}"), f"{version.key_prefix}label_names"
        )
        class_names = list(itertools.takewhile(lambda value: isinstance(value, str), values))
    if not class_names:
        raise UserError(f"{place / meta} names no classes: fetch it again", _PATH)
    parts = [_batch(contents[file], version, len(class_names), str(place / file)) for file in batches]
    train = Samples(
        np.concatenate([each.inputs for each in parts[:-1]]), np.concatenate([each.targets for each in parts[:-1]])
    )
    return train, parts[-1], class_names


def _batch(data: bytes, version: _Version, classes: int, name: str) -> Samples:
    width = version.label_bytes + _PIXELS
    if not version.label_bytes:
        values = unpickled.literals(data, name)
        listed = unpickled.after(values, f"{version.key_prefix}labels")
        numbers = [n for n in itertools.takewhile(lambda v: not isinstance(v, str), listed) if n is not unpickled.END]
        data = max((value for value in values if isinstance(value, str)), key=len, default="").encode(
            "latin-1", "replace"
        )
    if not data or len(data) % width or (not version.label_bytes and len(data) != len(numbers) * width):
        raise UserError(f"{name} is damaged or cut short: fetch it again", _PATH)
    rows = np.frombuffer(data, np.uint8).reshape(-1, width)
    found = rows[:, version.label_bytes - 1] if version.label_bytes else np.array(numbers)
    pixels = np.empty((len(rows), 32, 32, 3), np.uint8)
    for channel, plane in enumerate(np.split(rows[:, version.label_bytes :], 3, axis=1)):  # faster than a transpose
        pixels[..., channel] = plane.reshape(-1, 32, 32)
    return Samples(pixels, labels.checked(found, classes, name))
