"""Text for a terminal: tables, and users' text shown as text, never obeyed."""

import re
from collections.abc import Container, Sequence
from typing import TextIO

# Control characters but for tabs and line endings, the marks that reverse the text around them, and the
# surrogates that stand for stray bytes in a file name.
_OBEYED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")
_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})


def escaped(text: str) -> str:
    """With whatever a terminal would obey spelled as Python spells it."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], text)


class EscapingStream:
    """A text stream that escapes all that is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escaped(text))
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """A line for each row. `right` holds the numbers of the columns that are set to the right."""
    from tabulate import tabulate

    cells = [[escaped(cell).translate(_BREAKS) for cell in row] for row in rows]
    sides = ["right" if column in right else "left" for column in range(len(rows[0]))]
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True)
