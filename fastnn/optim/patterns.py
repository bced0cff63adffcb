"""Choosing parameters by name."""

import difflib
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from fastnn.errors import Key, UserError


def matching(names: Collection[str], patterns: str | Sequence[str], key: Key) -> set[str]:
    """The names that a shell-style pattern matches, whole or as a module: `head` matches `head.weight`."""
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            near = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
            raise UserError(f"the pattern {pattern!r} matches no parameter; the nearest names are {near}", key)
        chosen |= found
    return chosen
