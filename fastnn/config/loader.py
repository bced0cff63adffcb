"""From a file, a recipe's name or a mapping, with overrides, to settings."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast, overload

from pydantic import BaseModel, TypeAdapter, ValidationError

from fastnn import shipped
from fastnn.config.convert import Converter
from fastnn.config.explain import explain
from fastnn.config.merge import merge, override, parse_override, undone
from fastnn.config.nodes import Block, Items, Node, Place, Text, Value, from_python, place_of
from fastnn.config.parse import parse, read_text
from fastnn.config.problems import ConfigError, Problem, describe, likely
from fastnn.errors import Key, UserError
from fastnn.files import JsonObject

MAX_FILES = 32
OVERRIDES = MAX_FILES + 2  # the rank of the first

S = TypeVar("S", bound=BaseModel)
Source = str | os.PathLike[str] | Mapping[str, object] | BaseModel
Overrides = Iterable[str] | Mapping[str, object] | None


@dataclass(frozen=True)
class Loaded(Generic[S]):
    settings: S
    path: Path | None  # of the file that was asked for
    _root: Node

    def rank(self, key: Key) -> int:
        """Of the file or the override that gives `key`: a higher one has the last word."""
        node: Node | None = self._root
        for part in key:
            node = node.entries.get(str(part)) if isinstance(node, Block) else None
        return -1 if node is None else node.place.rank

    @contextmanager
    def located(self) -> Iterator[None]:
        """Add the file and line to a `UserError` that is raised inside with a key."""
        try:
            yield
        except UserError as error:
            problems = getattr(error, "problems", [Problem(error.key, str(error))])
            if any(problem.key and problem.place is None for problem in problems):
                problems = _locate(problems, self._root)
                error.args = (describe(problems),)
                vars(error)["problems"] = problems
            raise


def load(source: Source, schema: type[S], overrides: Overrides = ()) -> Loaded[S]:
    """Raises a `UserError` that lists everything that is wrong."""
    tree = _Tree()
    path = None
    if isinstance(source, Mapping | BaseModel):
        root = tree.extended(from_python(source, Place(rank=MAX_FILES + 1)), ())
    else:
        path = find(os.fspath(source))
        root = tree.file(path, ())
    earlier: dict[str, Place] = {}
    for place, key, value in tree.overrides(overrides):
        tree.problems += undone(earlier, key, value)
        earlier[key] = place
        try:
            root = override(root, key, value, place)
        except ConfigError as error:
            tree.problems += error.problems
    settings, problems = _check(root, schema)
    if problems := tree.problems + _locate(problems, root):
        raise ConfigError(sorted(problems, key=_reading_order))
    return Loaded(settings, path and path.absolute(), root)


def read_mapping(path: Path) -> JsonObject:
    """A config as it is written, checked against no settings."""
    return cast(JsonObject, Converter().convert(_Tree().file(path, ()), Any))


@overload
def validate(schema: type[S], mapping: object, key: Key = ()) -> S: ...
@overload
def validate(schema: Any, mapping: object, key: Key = ()) -> Any: ...
def validate(schema: object, mapping: object, key: Key = ()) -> Any:
    """Check values that lie at `key` in a config against a class of settings, or any other annotation."""
    settings, problems = _check(from_python(mapping, Place()), schema)
    if problems:
        raise ConfigError([problem._replace(key=(*key, *problem.key)) for problem in problems])
    return settings


@functools.cache
def _adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _check(root: Node, schema: object) -> tuple[Any, list[Problem]]:
    converter = Converter()
    data = converter.convert(root, schema)
    try:
        return _adapter(schema).validate_python(data), []
    except ValidationError as error:
        return None, explain(error, data, schema, converter)


def _locate(problems: list[Problem], root: Node) -> list[Problem]:
    return [problem._replace(place=problem.place or place_of(root, problem.key)) for problem in problems]


def _reading_order(problem: Problem) -> tuple[bool, int, int]:
    place = problem.place or Place()
    return place.line is None, place.rank, place.line or 0


def find(name: str, folder: Path | None = None) -> Path:
    """The file that `--config` or `extends` names: a path, or else a shipped recipe."""
    path = Path(os.path.normpath((folder or Path()) / os.path.expanduser(name)))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    recipes = shipped.files("configs")
    if recipe := recipes.get(name):
        return recipe
    if os.path.isdir(path):
        inside = f"; did you mean {path / 'config.yaml'}?" if os.path.isfile(path / "config.yaml") else ""
        raise UserError(f"{path} is a folder, not a config file{inside}")
    nearby = [str(other) for other in path.parent.glob("*.y*ml*")] if os.path.isdir(path.parent) else []
    guess = likely(str(path), nearby) or likely(name, recipes) or likely(path.stem, recipes, cutoff=0.9)
    mend = f"did you mean {guess}?" if guess else "`fastnn models` lists the recipes"
    raise UserError(f"there is no config file or recipe {str(path)!r}; {mend}")


class _Tree:
    """Reads a config and all that it extends, and gathers the faults that need not stop it."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.files = 0

    def file(self, path: Path, children: tuple[Path, ...]) -> Node:
        # Files are read from the highest rank down: a file, then its bases from last to first.
        place = Place(str(path), folder=path.absolute().parent, rank=MAX_FILES - self.files)
        self.files += 1
        root = parse(read_text(path, place), place, self.problems)
        if not isinstance(root, Block):
            found = "is empty" if root is None else "is a list" if isinstance(root, Items) else "has no keys"
            raise ConfigError([Problem((), f"{found}: a config is `key: value` lines, with a space after :", place)])
        return self.extended(root, (*children, path.resolve()))

    def extended(self, root: Node, children: tuple[Path, ...]) -> Node:
        assert isinstance(root, Block)
        entries = dict(root.entries)
        entries.pop("$schema", None)  # for editors
        extends = entries.pop("extends", Items((), root.place))
        names = extends.items if isinstance(extends, Items) else (extends,)
        bases = [self.base(name, children) for name in reversed(names)]
        return functools.reduce(merge, [*reversed(bases), Block(entries, root.place)])

    def base(self, name: Node, children: tuple[Path, ...]) -> Node:
        if isinstance(name, Value) and isinstance(name.value, os.PathLike):
            name = Text(os.fspath(name.value), True, name.place)
        try:
            if not isinstance(name, Text) or not name.text:
                raise UserError("must be a file, a recipe's name, or a list of them")
            path = find(name.text.replace("\\", "/"), Path(name.place.source).parent)
            if path.resolve() in children:
                raise UserError(f"goes round in a circle: {' → '.join(file.name for file in (*children, path))}")
            if self.files >= MAX_FILES:
                raise UserError(f"a config may be made of at most {MAX_FILES} files")
        except UserError as error:
            raise ConfigError([Problem(("extends",), str(error), name.place)]) from None
        return self.file(path, children)

    def overrides(self, overrides: Overrides) -> Iterator[tuple[Place, str, Node | None]]:
        items = [overrides] if isinstance(overrides, str) else overrides or ()
        for rank, item in enumerate(items, start=OVERRIDES):
            if isinstance(overrides, Mapping):
                place = Place("overrides", rank=rank)
                yield place, str(item), from_python(overrides[item], place)
                continue
            place = Place(f"override '{item[:80]}'", rank=rank)
            try:
                yield place, *parse_override(item, place, self.problems)
            except ConfigError as error:
                self.problems += error.problems
