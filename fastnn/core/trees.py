"""Arrays and the like, wherever they lie in nested tuples, lists, dicts and dataclasses."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

Leaf = TypeVar("Leaf")
Kinds = type[Leaf] | tuple[type[Leaf], ...]

_ATOMS = frozenset([int, float, bool, str, type(None)])


def mapped(function: Callable[[Leaf], object], tree: object, kinds: Kinds[Leaf]) -> Any:
    """`tree` with `function(leaf)` for each leaf of one of `kinds`. A branch with no change is not copied."""
    if type(tree) in _ATOMS:
        return tree
    if isinstance(tree, kinds):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [mapped(function, item, kinds) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        values = {name: mapped(function, value, kinds) for name, value in tree.items()}
        if all(values[name] is value for name, value in tree.items()):
            return tree
        return type(tree)(tree.default_factory, values) if isinstance(tree, defaultdict) else type(tree)(values)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree) if field.init}
        changed = mapped(function, fields, kinds)
        return tree if changed is fields else dataclasses.replace(tree, **changed)
    return tree


def leaves(tree: object, kinds: Kinds[Leaf]) -> list[Leaf]:
    found: list[Leaf] = []

    def note(leaf: Leaf) -> Leaf:
        found.append(leaf)
        return leaf

    mapped(note, tree, kinds)
    return found
