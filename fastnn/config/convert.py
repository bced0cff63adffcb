"""Nodes to plain values, each read as its field's type asks. Whatever does not fit is left for pydantic to refuse."""

import glob
import logging
import os
import re
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fastnn import shipped
from fastnn.config import scalars
from fastnn.config.annotations import Accepts, accepts, fields, type_names
from fastnn.config.nodes import Block, Items, Node, Place, Text, Value, dotted
from fastnn.errors import Key


class Converter:
    def __init__(self) -> None:
        self.blocks: dict[Key, type[BaseModel]] = {}
        self.accepted: dict[Key, Accepts] = {}

    def convert(self, node: Node, annotation: object, key: Key = ()) -> object:
        wanted = self.accepted[key] = accepts(annotation)
        if isinstance(node, Items):
            return [self.convert(item, wanted.item(index), (*key, index)) for index, item in enumerate(node.items)]
        if isinstance(node, Block):
            return self._block(node, annotation, wanted, key)
        if _is_null(node):
            if wanted.blocks and not wanted.nothing:
                return self._block(Block({}, node.place), annotation, wanted, key)
            if isinstance(node, Value) or wanted.nothing or not node.text or str not in wanted.scalars:
                return None
        if isinstance(node, Value):
            return _python_value(node, wanted)
        if not (wanted.anything or wanted.scalars - {type(None)} or wanted.choices):
            if wanted.kind_key and re.fullmatch(r"[\w .-]+", node.text):
                return self._block(Block({}, node.place, shorthand=node), annotation, wanted, key)
            if wanted.lists and not wanted.blocks and "," not in node.text and _is_name(accepts(wanted.item(0))):
                return [self.convert(node, wanted.item(0), (*key, 0))]
        return _scalar(node, wanted)

    def _block(self, node: Block, annotation: object, wanted: Accepts, key: Key) -> dict[str, object]:
        entries = dict(node.entries)
        if node.shorthand and (kind := wanted.kind_key):
            entries.setdefault(kind, node.shorthand)
        for candidate in wanted.blocks:
            _drop_replaced(entries, candidate)
            _drop_older_type(entries, candidate, key)
        block = _choose(wanted.blocks, entries, _default_type(annotation), node.place)
        if block is None:
            inner = wanted.mappings[0] if wanted.mappings else Any
            return {name: self.convert(item, inner, (*key, name)) for name, item in entries.items()}
        self.blocks[key] = block
        known = fields(block)
        of_other_types = {name for other in wanted.blocks for name in fields(other)} - known.keys()
        dropped = [name for name in entries if name in node.leftovers and name in of_other_types]
        if dropped:
            logging.getLogger("fastnn").info(
                "%s.type was changed, and the new type has no %s: left out", dotted(key), ", ".join(dropped)
            )
            entries = {name: item for name, item in entries.items() if name not in dropped}
        return {name: self.convert(item, known.get(name, Any), (*key, name)) for name, item in entries.items()}


def _is_name(wanted: Accepts) -> bool:
    """One name stands for a list of one."""
    return wanted.scalars | {*map(type, wanted.choices)} == {str}


def _is_null(node: Node) -> bool:
    if isinstance(node, Text):
        return not node.quoted and node.text in scalars.NULLS
    return isinstance(node, Value) and node.value is None


def _drop_replaced(entries: dict[str, Node], block: type[BaseModel]) -> None:
    """Of alternative keys, the one that was set last stays."""
    for group in getattr(block, "alternatives", ()):
        ranks = {name: entries[name].place.rank for name in group if name in entries and not _is_null(entries[name])}
        newest = max(ranks.values(), default=0)
        replaced = [name for name, rank in ranks.items() if rank < newest]
        if replaced and block.model_config.get("extra") == "allow":  # a card's arguments go with its name
            old = max(ranks[name] for name in replaced)
            replaced += [name for name in entries.keys() - fields(block) if entries[name].place.rank <= old]
        for name in set(replaced):
            del entries[name]


def _drop_older_type(entries: dict[str, Node], block: type[BaseModel], key: Key) -> None:
    """A key that implies a type, as `file` does, replaces a block of another type that was written before it."""
    implier, tag = entries.get(getattr(block, "implied_by", "")), entries.get("type")
    if not (implier and isinstance(tag, Text)) or _is_null(implier) or _choice(tag.text, type_names(block)):
        return
    if tag.place.rank < implier.place.rank:
        older = [name for name, node in entries.items() if node.place.rank <= tag.place.rank]
        logging.getLogger("fastnn").info("%s is your own class; left out: %s", dotted(key), ", ".join(older))
        for name in older:
            del entries[name]


def _default_type(annotation: object) -> object:
    if isinstance(annotation, FieldInfo) and not annotation.is_required():
        return getattr(annotation.get_default(call_default_factory=True), "type", None)
    return None


def _choose(
    blocks: list[type[BaseModel]], entries: dict[str, Node], default_type: object, place: Place
) -> type[BaseModel] | None:
    """The block that `entries` is meant to be. A missing `type` is one that a key implies, or the default."""
    if len(blocks) <= 1:
        return blocks[0] if blocks else None
    if not all(map(type_names, blocks)):
        return max(blocks, key=lambda block: len(entries.keys() & fields(block)))
    for block in blocks:
        if getattr(block, "implied_by", None) in entries:
            default_type = type_names(block)[0]
    if isinstance(default_type, str):
        entries.setdefault("type", Text(default_type, True, place))
    tag = entries.get("type")
    if not isinstance(tag, Text):
        return None
    return next((block for block in blocks if _choice(tag.text, type_names(block)) is not None), None)


def _choice(text: str, choices: list[object]) -> str | None:
    if text in choices:
        return text
    spelled = scalars.spelling(text)
    return next((name for name in choices if isinstance(name, str) and scalars.spelling(name) == spelled), None)


def _python_value(node: Value, wanted: Accepts) -> object:
    if isinstance(node.value, PurePath):
        return _scalar(Text(str(node.value), True, node.place), wanted)
    if isinstance(node.value, bool) and wanted.scalars & {int, float} and bool not in wanted.scalars:
        return str(node.value).lower()  # or pydantic would take it for 1
    return node.value


def _scalar(node: Text, wanted: Accepts) -> object:
    text = node.text
    if (choice := _choice(text, wanted.choices)) is not None:
        return choice
    kinds = wanted.scalars | {type(choice) for choice in wanted.choices if not isinstance(choice, str)}
    takes_text = wanted.anything or bool(kinds & {str, Path})
    if not (node.quoted and takes_text):
        if bool in kinds and (switch := scalars.switch(text)) is not None:
            return switch
        if float in kinds and (number := scalars.number(text)) is not None:
            return number
        if int in kinds and (whole := scalars.whole_number(text)) is not None:
            return whole
        if wanted.nothing and not takes_text and text.lower() == "none":
            return None
        if wanted.anything:
            return scalars.untyped(text)
    if wanted.path:
        return _path(text, node.place.folder, may_be_name=str in kinds) if text.strip() else None
    return text


def _path(text: str, folder: Path | None, may_be_name: bool) -> str:
    # A shipped recipe may lie in site-packages, where nobody keeps data.
    folders = [folder, Path()] if folder == shipped.folder("configs") else [folder or Path()]
    spellings = dict.fromkeys([text, text.replace("\\", "/")])
    for start in filter(None, folders):
        for spelling in map(os.path.expanduser, spellings):
            path = os.path.abspath(start / spelling)
            if os.path.exists(path) or (len(folders) > 1 and next(glob.iglob(path), None)):
                return path
    return text if may_be_name else os.path.abspath((folders[-1] or Path()) / os.path.expanduser(text))
