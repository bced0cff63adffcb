"""Text files, as editors and spreadsheets save them."""

import codecs
import gzip
import logging
import zlib
from pathlib import Path

from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_PATH = ("data", "path")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark starts the same
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file: save it as CSV or as plain text",
    b"%PDF-": "a PDF: save it as plain text",
    b"PAR1\x15": "a Parquet file: save it as CSV",
}


class NotTextError(UserError):
    """A file holds something other than text."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, gzipped or not, with no byte-order mark and with every line ending as a newline."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{path} is damaged or cut short: {error}", _PATH) from error
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise NotTextError(f"{path} is {what}", _PATH)
    encoding = encoding or _encoding_of(data, path)
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise UserError(f"{encoding!r} is not a text encoding: try utf-8 or cp1252", ("data", "encoding")) from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{path}, line {line}: the byte {data[error.start]:#04x} is not {encoding}. "
            "Save the file as UTF-8, or set data.encoding",
            _PATH,
        ) from error
    text = text.removeprefix("\ufeff")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _is_readable(text: str) -> bool:
    """A text may have a stray control character, but not many."""
    return sum(each < " " and each not in "\t\n\r\f" for each in text) <= len(text) // 50


def _encoding_of(data: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    if 0 in head and not _is_readable(head.decode("latin-1")):
        even, odd = head[::2].count(0), head[1::2].count(0)
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if max(even, odd) < len(head) / 4 or not _is_readable(head.decode(encoding, "replace")):
            raise NotTextError(f"{path} is not a text file. If it is, set data.encoding", _PATH)
        return encoding
    if data.isascii():
        return "utf-8"
    text = data.decode("utf-8", "replace")
    wrong = text.count("\ufffd") - data.count("\ufffd".encode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if 2 * wrong <= beyond_ascii:  # UTF-8, perhaps with a bad byte, whose line is then named
        return "utf-8"
    logger.warning("%s is not UTF-8, so it is read as Windows-1252. For another encoding, set data.encoding.", path)
    return "cp1252"
