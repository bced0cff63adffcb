"""One tree laid over another: `extends` and overrides."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fastnn.config import scalars
from fastnn.config.nodes import MAX_DEPTH, Block, Items, Node, Place, Text, dotted
from fastnn.config.parse import parse
from fastnn.config.problems import ConfigError, Problem, likely
from fastnn.errors import Key

_KEY = re.compile(r"[^.\[\]\s=]+(\.[^.\[\]\s=]+|\[-?[0-9]+\])*")


def merge(base: Node | None, top: Node) -> Node:
    """Blocks merge key by key; a list or a scalar replaces what was there."""
    if isinstance(base, Block) and isinstance(top, Text) and not top.text and not top.quoted:
        return base  # `train:` with all its lines commented out
    if not isinstance(top, Block):
        return top
    if isinstance(base, Text) and not _is_null(base):
        return replace(top, shorthand=base)
    if not isinstance(base, Block):
        return top
    entries = {**base.entries, **{name: merge(base.entries.get(name), node) for name, node in top.entries.items()}}
    return replace(base, entries=entries, place=top.place, leftovers=_leftovers(base, top))


def _is_null(text: Text) -> bool:
    return not text.quoted and text.text in scalars.NULLS


def _leftovers(base: Block, top: Block) -> frozenset[str]:
    old, new = base.entries.get("type"), top.entries.get("type")
    same = isinstance(old, Text) and isinstance(new, Text) and scalars.spelling(old.text) == scalars.spelling(new.text)
    return frozenset(base.leftovers if new is None or same else base.entries) - set(top.entries)


def parse_override(text: str, place: Place, problems: list[Problem]) -> tuple[str, Node | None]:
    """The key and value of `KEY=VALUE`. `~KEY` removes a key, and has no value."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if key.startswith("~") and not equals:
        return key[1:], None
    if not equals:
        raise ConfigError([Problem((), "write KEY=VALUE with no spaces, as in optimizer.lr=3e-4", place)])
    if not value:
        raise ConfigError([Problem((), f"no value follows the =; to remove the key, write '~{key}'", place)])
    if value[0] in "[{'\"":
        return key, parse(value, place, problems, numbered=False)
    return key, Text(value, False, place)  # not YAML, so that # and * and ": " need no second layer of quotes


def undone(earlier: Mapping[str, Place], key: str, value: Node | None) -> Iterator[Problem]:
    """Overrides that a later one would wipe out by the way, as `optimizer=sgd` would `optimizer.lr=1`."""
    if isinstance(value, Items) or (isinstance(value, Text) and not _is_null(value)):
        for other, place in earlier.items():
            if other.startswith((f"{key}.", f"{key}[")):
                yield Problem((), f"would be undone, since all of {key} is replaced after it: put it last", place)


def override(root: Node, key: str, value: Node | None, place: Place) -> Node:
    """`root` with `value` at the dotted `key`, or without that key if `value` is None."""
    parts = re.findall(r"[^.\[\]]+", key)
    if not _KEY.fullmatch(key) or len(parts) > MAX_DEPTH:
        raise ConfigError([Problem((), f"{key!r} is not a dotted key, such as train.steps or model.layers.0", place)])

    def refuse(at: Key, message: str) -> ConfigError:
        return ConfigError([Problem(at, message, place)])

    def change(node: Node | None, parts: list[str], at: Key) -> Node | None:
        if not parts:
            if value is None:
                return None
            return value if isinstance(at[-1], int) else merge(node, value)
        name, rest = parts[0], parts[1:]
        if isinstance(node, Items):
            size = len(node.items)
            appends = not rest and value is not None
            if not re.fullmatch(r"-?[0-9]{1,9}", name) or not -size <= int(name) < size + appends:
                raise refuse(at, f"is a list of {size} items, numbered from 0, and has no item {name}")
            index = int(name) + (size if int(name) < 0 else 0)
            item, rest = _through_item_name(node.items[index], rest) if index < size else (None, rest)
            item = change(item, rest, (*at, index))
            return replace(node, items=(*node.items[:index], *([item] if item else []), *node.items[index + 1 :]))
        if not isinstance(node, Block):
            if name.lstrip("-").isdigit():
                raise refuse(at, f"holds no list here: give the whole of it, as in {dotted(at)}=[A,B]")
            node = merge(node, Block({}, node.place if node else place))
            assert isinstance(node, Block)
        if value is None and name not in node.entries:
            guess = likely(name, node.entries)
            raise refuse(
                (*at, name), "is not set, so cannot be removed" + (f"; did you mean {guess}?" if guess else "")
            )
        child = change(node.entries.get(name), rest, (*at, name))
        if child is None:
            return replace(node, entries={other: item for other, item in node.entries.items() if other != name})
        leftovers = _leftovers(node, Block({name: child}, place))
        return replace(node, entries={**node.entries, name: child}, leftovers=leftovers)

    return change(root, parts, ()) or root


def _through_item_name(item: Node, rest: list[str]) -> tuple[Node, list[str]]:
    """A layer is `- relu` or `- conv2d: {...}`. Its arguments can be set with or without its name in the key."""
    if rest and isinstance(item, Text):
        item = Block({item.text: Block({}, item.place)}, item.place)
    if rest and isinstance(item, Block) and len(item.entries) == 1 and rest[0] not in item.entries:
        ((name, arguments),) = item.entries.items()
        if isinstance(arguments, Block | Items) or (isinstance(arguments, Text) and _is_null(arguments)):
            return item, [name, *rest]
    return item, rest
