"""YAML to nodes. PyYAML parses and composes, and its constructors are never used, so a file cannot run code."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from fastnn.config.nodes import MAX_DEPTH, MAX_VALUES, Block, Items, Node, Place, Text
from fastnn.config.problems import ConfigError, Problem
from fastnn.errors import Key
from fastnn.files import decode

MAX_FILE_BYTES = 1 << 20

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_CORE_TAG = "tag:yaml.org,2002:"
_NO_TAG = "?"
_HARMLESS_TAGS = {_NO_TAG, *(_CORE_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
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


class _Composer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """It leaves scalars untyped, for the settings to type. libyaml's own would overflow the stack on deep nesting."""

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        # Only libyaml takes tabs between values. Only PyYAML's own parser takes the escapes with which JSON writes
        # an emoji, and Python a file name that is not UTF-8.
        in_c = yaml.__with_libyaml__ and not _SURROGATE_ESCAPE.search(text)
        parser = yaml.CBaseLoader(text) if in_c else yaml.BaseLoader(text)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event

    def documents(self) -> Iterator[yaml.Node]:
        """But for empty ones."""
        while self.check_node():
            node = self.get_node()
            if node and not (isinstance(node, yaml.ScalarNode) and not node.value and not node.style):
                yield node

    def resolve(self, kind: object, value: object, implicit: object) -> str:
        return _NO_TAG

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if isinstance(event := self.peek_event(), yaml.ScalarEvent | yaml.CollectionStartEvent) and event.anchor:
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again; PyYAML does not
        return super().compose_node(parent, index)


class _Reader:
    """From PyYAML's nodes to ours, with aliases written out and `<<` merged."""

    def __init__(self, place: Place, numbered: bool) -> None:
        self.origin = place
        self.numbered = numbered
        self.problems: list[Problem] = []
        self.values = 0

    def place(self, node: yaml.Node) -> Place:
        return replace(self.origin, line=node.start_mark.line + 1) if self.numbered else self.origin

    def document(self, text: str) -> Node | None:
        documents = list(_Composer(text).documents())
        if len(documents) > 1:
            raise _refuse("a second document starts here: remove the `---`", self.place(documents[1]))
        return self.node(documents[0], ()) if documents else None

    def node(self, node: yaml.Node, key: Key) -> Node:
        place = self.place(node)
        self.values += 1
        if self.values > MAX_VALUES:
            raise _refuse(f"more than {MAX_VALUES:,} values, counting each use of an alias", place)
        if len(key) > MAX_DEPTH:
            raise _refuse(f"{_TOO_DEEP}, or contains itself", place)
        if node.tag not in _HARMLESS_TAGS:
            tag = node.tag.replace(_CORE_TAG, "!!")
            raise _refuse(f"the tag {tag} is not allowed: a config holds plain values, and never runs code", place, key)
        if isinstance(node, yaml.ScalarNode):
            return _text(node, place)
        if isinstance(node, yaml.SequenceNode):
            return Items(tuple(self.node(item, (*key, index)) for index, item in enumerate(node.value)), place)
        return self.block(node.value, place, key)

    def block(self, pairs: list[tuple[yaml.Node, yaml.Node]], place: Place, key: Key) -> Block:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for written_name, written_value in pairs:
            name = self.node(written_name, (*key, "?"))
            if not isinstance(name, Text):
                raise _refuse("a key must be a plain name; quote text that holds {braces}", name.place, key)
            value = replace(self.node(written_value, (*key, name.text)), place=name.place)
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


def _text(node: yaml.ScalarNode, place: Place) -> Text:
    text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # joins JSON's pairs
    if not node.style and len(text) > 1 and text[0] + text[-1] in ("“”", "‘’", "„“"):
        return Text(text[1:-1], True, place)
    return Text(text, bool(node.style) or node.tag == _CORE_TAG + "str", place)


def parse(text: str, place: Place, problems: list[Problem], numbered: bool = True) -> Node | None:
    """None for an empty document. Faults that do not stop the reading are added to `problems`."""
    if control := _CONTROL.search(text):
        at = replace(place, line=text.count("\n", 0, control.start()) + 1) if numbered else place
        raise _refuse(f"holds the control character {control[0]!r}: a config is plain text", at)
    reader = _Reader(place, numbered)
    try:
        root = reader.document(text)
    except RecursionError:
        raise _refuse(_TOO_DEEP, place) from None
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
