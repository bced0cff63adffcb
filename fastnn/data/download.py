"""Published files, downloaded once."""

import functools
import hashlib
import logging
import sys
from collections.abc import Sequence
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


def fetch(collection: str, files: Sequence[Download]) -> Path:
    """The cache folder that holds `files`, all of them checked."""
    folder = cache_root() / "data" / collection

    def write(file: Download, partial: Path) -> None:
        import pooch
        from requests import RequestException

        pooch.get_logger().setLevel(logging.WARNING)  # it would name the scratch folder
        failures = []
        for url in file.urls:
            logger.info("Downloading %s", url)
            downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 18, timeout=_TIMEOUT_S)
            try:
                pooch.retrieve(url, f"sha256:{file.sha256}", partial.name, partial.parent, downloader=downloader)
                return
            except (RequestException, ValueError) as error:  # the latter is a wrong hash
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
