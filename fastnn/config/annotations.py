"""What a field's type annotation accepts."""

import ast
import inspect
import itertools
import textwrap
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fastnn.config.base import RelativeToFile


@dataclass
class Accepts:
    """An annotation with its unions flattened."""

    anything: bool = False
    scalars: set[object] = field(default_factory=set)
    choices: list[object] = field(default_factory=list)
    blocks: list[type[BaseModel]] = field(default_factory=list)
    lists: list[object] = field(default_factory=list)
    mappings: list[object] = field(default_factory=list)
    path: bool = False

    def add(self, annotation: object) -> None:
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if isinstance(annotation, FieldInfo):
            self._add_marked(annotation.annotation, annotation.metadata)
        elif origin is Annotated:
            self._add_marked(arguments[0], arguments[1:])
        elif origin in (Union, types.UnionType):
            for member in arguments:
                self.add(member)
        elif origin is Literal:
            self.choices += arguments
        elif origin is Any or origin is object or not isinstance(origin, type):
            self.anything = True
        elif issubclass(origin, BaseModel):
            self.blocks.append(origin)
        elif issubclass(origin, Mapping):
            self.mappings.append(arguments[1] if arguments else Any)
        elif issubclass(origin, Sequence | set | frozenset) and not issubclass(origin, str | bytes):
            self.lists.append(annotation)
        else:
            self.scalars.add(origin)

    def _add_marked(self, annotation: object, marks: Sequence[object]) -> None:
        self.path |= any(isinstance(mark, RelativeToFile) for mark in marks)
        self.add(annotation)

    @property
    def nothing(self) -> bool:
        """Whether null is a value."""
        return self.anything or types.NoneType in self.scalars or None in self.choices

    @property
    def kind_key(self) -> str | None:
        """The key that a word alone sets: `type` in `optimizer: sgd`, and `name` in `model: resnet18`."""
        names = {name for block in self.blocks for name in fields(block)}
        return next((name for name in ("type", "name") if name in names), None)

    def item(self, index: int) -> object:
        """The annotation of a list's item."""
        options: list[object] = []
        for annotation in self.lists:
            arguments = get_args(annotation)
            if get_origin(annotation) is tuple and ... not in arguments:
                options += arguments[index : index + 1]
            else:
                options.append(arguments[0] if arguments else Any)
        return Union[tuple(options)] if options else Any  # noqa: UP007 - built from a list


def accepts(annotation: object) -> Accepts:
    result = Accepts()
    result.add(annotation)
    return result


def fields(block: type[BaseModel]) -> dict[str, FieldInfo]:
    """By the name that a config uses."""
    if not block.__pydantic_complete__:
        block.model_rebuild()
    return {info.alias or name: info for name, info in block.model_fields.items()}


def help_texts(block: type[BaseModel]) -> dict[str, str]:
    """The fields' docstrings, by the name that a config uses.

    Pydantic can find them too, but only as each class is made, which would take a sixth of a run's start.
    """
    texts = {}
    for base in reversed(block.__mro__[: block.__mro__.index(BaseModel)]):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError, SyntaxError):  # the class was made by a function, or in a notebook
            continue
        for pair in itertools.pairwise(getattr(definition, "body", ())):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))) if name in block.model_fields:
                    texts[block.model_fields[name].alias or name] = inspect.cleandoc(text)
    return texts


def type_names(block: type[BaseModel]) -> list[object]:
    """The values of `type` that choose this block."""
    return accepts(block.model_fields["type"]).choices if "type" in block.model_fields else []


def all_keys(annotation: object, within: tuple[type, ...] = ()) -> Iterator[tuple[str, ...]]:
    for block in accepts(annotation).blocks:
        if block not in within:
            for name, info in fields(block).items():
                yield (name,)
                yield from ((name, *rest) for rest in all_keys(info, (*within, block)))
