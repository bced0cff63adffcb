"""What is wrong with a config, all at once."""

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastnn.config.nodes import Place, dotted
from fastnn.config.scalars import spelling
from fastnn.errors import Key, UserError

_MOST_SHOWN = 30


class Problem(NamedTuple):
    key: Key
    message: str
    place: Place | None = None

    def __str__(self) -> str:
        name = dotted(self.key)
        if self.message.startswith((f"{name}:", f"{name} ", f"`{name}`")):
            name = ""
        return ": ".join(filter(None, [str(self.place or ""), name, self.message]))


class ConfigError(UserError):
    """One problem or several. `key` is that of the first."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(describe(self.problems), self.problems[0].key)

    def __reduce__(self) -> tuple[type, tuple[list[Problem]]]:
        return type(self), (self.problems,)


def describe(problems: Sequence[Problem]) -> str:
    if len(problems) == 1:
        return str(problems[0])
    lines = [f"{len(problems)} problems in the config:", *map(str, problems[:_MOST_SHOWN])]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"and {len(problems) - _MOST_SHOWN} more")
    return "\n  ".join(lines)


def likely(word: str, names: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The name that `word` is most probably a misspelling of."""
    spelled = {spelling(name): name for name in names}
    close = difflib.get_close_matches(spelling(word[:100]), spelled, n=1, cutoff=cutoff)
    return spelled[close[0]] if close else None
