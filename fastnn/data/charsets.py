"""Text files, as editors and spreadsheets save them."""

import gzip
import io
import logging
import zlib
from pathlib import Path

from fastnn.errors import UserError
from fastnn.files import decode

logger = logging.getLogger("fastnn")
_PATH, _ENCODING = ("data", "path"), ("data", "encoding")
MAX_BYTES = 2 << 30  # of any text that is read whole
_MOST_INFLATION = 1032  # of any deflate stream
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file: save it as CSV or as plain text",
    b"%PDF-": "a PDF: save it as plain text",
    b"PAR1\x15": "a Parquet file: save it as CSV",
}


class NotTextError(UserError):
    """A file holds something other than text."""


class TooLargeError(UserError):
    """A file, once unpacked, is past its reader's limit."""


def read_text(path: Path, encoding: str | None = None, limit: int | None = None) -> str:
    """The text of a file, gzipped or not, with no byte-order mark and with every line ending as a newline."""
    data = read_bytes(path, limit)
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise NotTextError(f"{path} is {what}", _PATH)
    text = (_decode_as(data, encoding, path) if encoding else _decode(data, path)).removeprefix("\ufeff")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """The contents of a file, gzipped or not. `limit` is on what it unpacks to."""
    limit = MAX_BYTES if limit is None else limit
    if path.stat().st_size > limit:
        raise _too_large(f"{path} has", limit)
    data = path.read_bytes()
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        if len(data) * _MOST_INFLATION > limit:  # count first, so that a refusal takes no memory
            with gzip.open(io.BytesIO(data)) as stream:
                while stream.read(1 << 20):
                    if stream.tell() > limit:
                        raise _too_large(f"{path} unpacks to", limit)
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short: {error}", _PATH) from error


def _too_large(subject: str, limit: int) -> TooLargeError:
    size = f"{limit / 2**30:.3g} GiB" if limit >= 1 << 28 else f"{limit:,} bytes"
    return TooLargeError(f"{subject} more than the limit of {size}: use a part of it", _PATH)


def _decode(data: bytes, path: Path) -> str:
    decoded = decode(data)
    if decoded is None and 0 in data:
        raise NotTextError(f"{path} is not a text file. If it is, set data.encoding", _PATH)
    if decoded is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252: save it as UTF-8, or set data.encoding", _PATH)
    if decoded.guess:
        logger.warning(
            "%s is not UTF-8, so it is read as %s. For another encoding, set data.encoding.", path, decoded.guess
        )
    return decoded.text


def _decode_as(data: bytes, encoding: str, path: Path) -> str:
    try:
        return data.decode(encoding)
    except LookupError as error:
        raise UserError(f"{encoding!r} is not a text encoding: try utf-8 or cp1252", _ENCODING) from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{path}, line {line}: the byte {data[error.start]:#04x} is not {encoding}: check data.encoding",
            _PATH,
        ) from error
