"""A config before it has types: a tree whose every value remembers how and where it was written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from fastnn.errors import Key, UserError

MAX_DEPTH = 64
MAX_VALUES = 100_000


@dataclass(frozen=True)
class Place:
    source: str = ""  # a file's name or an override's text; empty for values from Python
    line: int | None = None
    folder: Path | None = None  # what relative paths start from, if not the working folder
    rank: int = 0  # a file outranks those that it extends, and an override outranks all before it

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(frozen=True)
class Text:
    """A scalar as typed. Whether `010` is a number is for the field's type to say."""

    text: str
    quoted: bool
    place: Place


@dataclass(frozen=True)
class Value:
    """Anything from Python but a string, a list or a mapping."""

    value: object
    place: Place


@dataclass(frozen=True)
class Items:
    items: tuple["Node", ...]
    place: Place


@dataclass(frozen=True)
class Block:
    entries: Mapping[str, "Node"]
    place: Place
    shorthand: Text | None = None  # the `adamw` of `optimizer: adamw`
    leftovers: frozenset[str] = field(default_factory=frozenset)  # keys written for a `type` since replaced


Node = Text | Value | Items | Block


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def from_python(value: object, place: Place) -> Node:
    count = 0

    def convert(value: object, depth: int) -> Node:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH:
            raise UserError(f"the config is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if count > MAX_VALUES:
            raise UserError(f"the config has more than {MAX_VALUES:,} values")
        if isinstance(value, BaseModel):
            from fastnn.config.write import to_mapping

            value = to_mapping(value)
        if isinstance(value, Mapping):
            return Block({str(name): convert(item, depth + 1) for name, item in value.items()}, place)
        if isinstance(value, list | tuple):
            return Items(tuple(convert(item, depth + 1) for item in value), place)
        if isinstance(value, str):
            return Text(value, True, place)
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return convert(value.tolist(), depth + 1)
        return Value(value, place)

    return convert(value, 0)


def place_of(node: Node, key: Key) -> Place:
    """Where `key` was written or, if it was not, the nearest block around it."""
    root = node
    for part in key:
        if isinstance(node, Block) and str(part) in node.entries:
            node = node.entries[str(part)]
        elif isinstance(node, Items) and isinstance(part, int) and 0 <= part < len(node.items):
            node = node.items[part]
        else:
            break
    return Place(node.place.source) if node is root else node.place
