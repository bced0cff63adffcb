"""Published files, downloaded once."""

import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fastnn.core.cache import cache_root
from fastnn.data import cache
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_TIMEOUT_S = 30


class Download(NamedTuple):
    name: str
    urls: tuple[str, ...]  # tried in turn
    sha256: str


class _TransferError(Exception):
    """One address did not give the right bytes."""


def fetch(collection: str, files: Sequence[Download]) -> Path:
    """The cache folder that holds `files`, all of them checked."""
    folder = cache_root() / "data" / collection

    def write(file: Download, partial: Path) -> None:
        failures = []
        for url in file.urls:
            try:
                return _transfer(url, file, partial)
            except _TransferError as error:
                failures.append(f"  {url}: {error}")
        wanted = [f"  {each.urls[0]} as {each.name}" for each in files if not (folder / each.name).exists()]
        mend = f"Without a network, copy these into {folder}, or set data.path to a copy of your own:"
        raise UserError("\n".join([f"cannot download {file.name}:", *failures, mend, *wanted]), ("data", "path"))

    for file in files:
        path = cache.entry(f"{collection}/{file.name}", functools.partial(write, file))
        if not _is_intact(path, file):
            raise UserError(
                f"{path} is not the published file (SHA-256 {file.sha256}): delete it, to download it again. "
                "To train on a changed copy, set data.path",
                ("data", "path"),
            )
    return folder


def _is_intact(path: Path, file: Download) -> bool:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256


def _transfer(url: str, file: Download, partial: Path) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    from tqdm import tqdm

    def chunks() -> Iterator[bytes]:  # apart from the writing, so that a full disk is not blamed on the network
        try:
            with (
                urlopen(url, timeout=_TIMEOUT_S) as response,
                tqdm(total=response.length, desc=file.name, unit="B", unit_scale=True, disable=None) as bar,
            ):
                while chunk := response.read(1 << 18):
                    bar.update(len(chunk))
                    yield chunk
        except (OSError, HTTPException) as error:
            raise _TransferError(error) from error

    logger.info("Downloading %s", url)
    with partial.open("wb") as out:
        out.writelines(chunks())
    if not _is_intact(partial, file):
        raise _TransferError(f"the {partial.stat().st_size:,} bytes that came do not have the SHA-256 {file.sha256}")
