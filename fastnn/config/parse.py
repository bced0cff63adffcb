"""YAML to nodes. Only PyYAML's parser is used, never its constructors, so a file cannot run code."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fastnn.config.nodes import MAX_DEPTH, MAX_VALUES, Block, Items, Node, Place, Text
from fastnn.config.problems import ConfigError, Problem
from fastnn.errors import Key
from fastnn.files import decode

MAX_FILE_BYTES = 1 << 20

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {None, "!", *(_CORE_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_INVISIBLE = re.compile("[\ufeff\u200b\u2060]")
_WIDE_SPACES = re.compile(r"(?<!\w)[\xa0\u202f\u3000]|[\xa0\u202f\u3000](?!\w)")  # but not inside a name
_QUOTED_OR_NOT = re.compile(r"""((?<![^\s\[{,:])(?:"[^"\n]*"|'[^'\n]*'))""")


def _refuse(message: str, place: Place, key: Key = ()) -> ConfigError:
    return ConfigError([Problem(key, message, place)])


def read_text(path: Path, place: Place) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _refuse(f"cannot be read: {error.strerror}", place) from None
    if len(raw) > MAX_FILE_BYTES:
        raise _refuse(
            f"is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a config: is it the right file?", place
        )
    decoded = decode(raw)
    if decoded is None:
        raise _refuse("is not a text file, or is cut short: a config is YAML, best saved as UTF-8", place)
    if decoded.guess and not re.sub("#.*", "", decoded.text).isascii():
        logging.getLogger("fastnn").warning("%s is not UTF-8; it was read as %s", place, decoded.guess)
    return _tidy(decoded.text)


def _tidy(text: str) -> str:
    """Undo what editors and web pages do to text, outside quotes and without moving any line."""
    text = re.sub(r"\r\r?\n|\r", "\n", text.rstrip("\x1a\x00"))
    pieces = _QUOTED_OR_NOT.split(text)
    pieces[::2] = (_WIDE_SPACES.sub(" ", _INVISIBLE.sub("", piece)) for piece in pieces[::2])
    return "".join(pieces)


class _Sized(NamedTuple):
    node: Node
    values: int
    depth: int


class _Reader:
    def __init__(self, text: str, place: Place, numbered: bool) -> None:
        self.events: Iterator[Any] = yaml.parse(text, Loader=_Parser)
        self.origin = place
        self.numbered = numbered
        self.problems: list[Problem] = []
        self.anchors: dict[str, _Sized] = {}
        self.values = 0
        self.deepest = 0

    def place(self, mark: Any) -> Place:
        return replace(self.origin, line=mark.line + 1) if self.numbered else self.origin

    def document(self) -> Node | None:
        found = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent) and not (isinstance(event, yaml.ScalarEvent) and _is_empty(event)):
                if found is not None:
                    raise _refuse("a second document starts here: remove the `---`", self.place(event.start_mark))
                found = self.node(event, ())
        return found

    def count(self, values: int, depth: int, place: Place) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if self.values > MAX_VALUES:
            raise _refuse(f"more than {MAX_VALUES:,} values, counting each use of an alias", place)
        if depth > MAX_DEPTH:
            raise _refuse(_TOO_DEEP, place)

    def node(self, event: Any, key: Key) -> Node:
        place = self.place(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _refuse(f"no &{event.anchor} ends before this alias; quote text that starts with *", place, key)
            anchored = self.anchors[str(event.anchor)]
            self.count(anchored.values, len(key) + anchored.depth, place)
            return anchored.node
        if event.tag not in _HARMLESS_TAGS:
            tag = event.tag.replace(_CORE_TAG, "!!")
            raise _refuse(f"the tag {tag} is not allowed: a config holds plain values, and never runs code", place, key)
        values_before, deepest_before, self.deepest = self.values, self.deepest, 0
        self.count(1, len(key), place)
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = _text(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Items(tuple(self.node(item, (*key, index)) for index, item in enumerate(self.children())), place)
        else:
            node = self.block(place, key)
        if event.anchor:
            self.anchors[event.anchor] = _Sized(node, self.values - values_before, self.deepest - len(key))
        self.deepest = max(self.deepest, deepest_before)
        return node

    def children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def block(self, place: Place, key: Key) -> Block:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self.children():
            name = self.node(event, (*key, "?"))
            if not isinstance(name, Text):
                raise _refuse("a key must be a plain name; quote text that holds {braces}", name.place, key)
            value = replace(self.node(next(self.events), (*key, name.text)), place=name.place)
            if name.text == "<<" and not name.quoted:
                for other in value.items if isinstance(value, Items) else [value]:
                    if not isinstance(other, Block):
                        raise _refuse("<< takes a block, such as *anchor, or a list of blocks", name.place, key)
                    merged = {**other.entries, **merged}
            elif name.text in entries:
                first, second = entries[name.text].place.line, name.place.line
                lines = f", on lines {first} and {second}" if first != second else ""
                self.problems.append(Problem((*key, name.text), f"is given twice{lines}: keep one", name.place))
            else:
                entries[name.text] = value
        return Block({**merged, **entries}, place)


def _is_empty(event: yaml.ScalarEvent) -> bool:
    return not event.value and not event.style


def _text(event: yaml.ScalarEvent, place: Place) -> Text:
    text = event.value
    if not event.style and len(text) > 1 and text[0] + text[-1] in ("“”", "‘’", "„“"):
        return Text(text[1:-1], True, place)
    return Text(text, bool(event.style) or event.tag in ("!", _CORE_TAG + "str"), place)


def parse(text: str, place: Place, problems: list[Problem], numbered: bool = True) -> Node | None:
    """None for an empty document. Faults that do not stop the reading are added to `problems`."""
    if control := _CONTROL.search(text):
        at = replace(place, line=text.count("\n", 0, control.start()) + 1) if numbered else place
        raise _refuse(f"holds the control character {control[0]!r}: a config is plain text", at)
    reader = _Reader(text, place, numbered)
    try:
        root = reader.document()
    except yaml.MarkedYAMLError as error:
        # YAML allows no tab on an empty line or before a comment. They go only now, since a | block may hold them.
        if (untabbed := re.sub(r"(?m)^ *\t[ \t]*+(?=#|$)", "", text)) != text:
            return parse(untabbed, place, problems, numbered)
        line, message = _syntax_fault(error, text.split("\n"))
        raise _refuse(message, replace(place, line=line + 1) if numbered else place) from None
    problems += reader.problems
    return root


# What a line that YAML cannot read most likely meant.
_HINTS = (
    (r"^ *\t", "indent with spaces, not tabs"),
    (r"^(<{7}|={7}|>{7})", "this is a merge conflict's marker"),
    (r"^\s*```", "remove this Markdown fence"),
    (r"^\s*(//|;)", "a comment starts with #"),
    (r"^\s*(- )?[\w.]+:[^\s/\\]", "put a space after the colon"),
    (r"^\s*(- )?[\w.]+\s*=", "write `key: value`, with a colon"),
    (r"^\s*-[A-Za-z]", "put a space after the dash"),
    (r'"[^"]*\\', "inside double quotes a backslash starts an escape: use single quotes, or /"),
    (r"(: |- |\[|, )[*@`%]", "quote text that starts with *, @, ` or %"),
)


def _syntax_fault(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    noticed = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    began = min(error.context_mark.line if error.context_mark else noticed, len(lines) - 1)
    if "nesting" in (error.problem or ""):
        return noticed, _TOO_DEEP
    # A fault is often noticed a line late.
    for line in (noticed, began, max(noticed - 1, 0)):
        for pattern, hint in _HINTS:
            if re.search(pattern, lines[line][:200]):
                return line, f"not valid YAML: {hint}\n    {lines[line].strip()[:120]}"
    line, hint = noticed, "check the indentation, and quote text that holds `: `"
    if re.search("flow (mapping|sequence)|quoted scalar", error.context or ""):
        line, hint = began, "close the bracket or the quote that opens here, and put commas between items"
    elif "simple key" in (error.context or ""):
        line, hint = began, "write `key: value`"
    return line, f"not valid YAML ({error.problem}): {hint}\n    {lines[line].strip()[:120]}"
