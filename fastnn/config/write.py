"""Settings back to YAML, such that loading it gives the same settings."""

from collections.abc import Iterator

import yaml
from pydantic import BaseModel

from fastnn.config import scalars
from fastnn.config.base import Settings
from fastnn.files import JsonObject


def to_mapping(settings: BaseModel, defaults: bool = True) -> JsonObject:
    """The values as JSON types: all of them or, without `defaults`, those that were given."""
    mapping = settings.model_dump(mode="json", by_alias=True, exclude_unset=not defaults)
    _drop_replaced(settings, mapping)
    return mapping


def _drop_replaced(settings: BaseModel, mapping: JsonObject) -> None:
    """Once `steps` is given, the default of `epochs` must not be written beside it."""
    if isinstance(settings, Settings):
        for group in settings.alternatives:
            if given := settings.given(group):
                for name in set(group) - set(given):
                    mapping.pop(name, None)
    for name, value in settings:
        if isinstance(value, BaseModel) and isinstance(mapping.get(name), dict):
            _drop_replaced(value, mapping[name])


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # PyYAML quotes what YAML 1.1 would misread; `1e3` and typographic quotes are ours to see to.
    misread = not isinstance(scalars.untyped(text), str) or text[:1] in "“‘„" or not text.isprintable()
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"' if misread else None)


def _list(dumper: yaml.SafeDumper, items: list[object]) -> yaml.Node:
    flat = not any(isinstance(item, list | dict) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(list, _list)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)


def dump(settings: BaseModel, defaults: bool = True) -> str:
    mapping = to_mapping(settings, defaults)
    readable = all(text.replace("\n", "").isprintable() for text in _texts(mapping))
    return yaml.dump(mapping, Dumper=_Dumper, sort_keys=False, allow_unicode=readable, width=1 << 20)
