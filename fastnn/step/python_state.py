"""The Python state that a function can reach: attributes, containers, closures, globals and random generators.

A recording runs the function's Python once, and replays only its tensor work. So a recording must leave that state as
it found it, and must notice a function whose next call would differ.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastnn.core import trees
from fastnn.core.tensor import Tensor

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

_MOST_ITEMS = 10_000  # of one container: only the length of a larger one is watched
_MOST_BYTES = 1 << 20  # of a NumPy array
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype)
_OUR_STATEFUL = ("fastnn.nn", "fastnn.optim", "fastnn.tasks", "fastnn.zoo", "fastnn.amp")
_LIBRARIES = {*sys.stdlib_module_names, "fastnn", "numpy", "pydantic", "torch", "tqdm"} - {"__main__"}
_ABSENT = object()

Contents = dict[Any, Any]


@dataclass
class _Place:
    """Something that holds values by key. This one only leads to others, and cannot change."""

    name: str
    holder: Any
    fixed: Contents | None = None

    def read(self) -> Contents:
        return self.fixed or {}

    def put(self, contents: Contents) -> None:
        """Where that is possible."""

    def name_of(self, key: object) -> str:
        return self.name


class _Items(_Place):
    def read(self) -> Contents:
        return dict(self.holder.items() if isinstance(self.holder, dict) else enumerate(self.holder))

    def put(self, contents: Contents) -> None:
        self.holder.clear()
        if isinstance(self.holder, dict):
            for key, value in contents.items():
                self.holder[key] = value
        else:
            (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(contents.values())

    def name_of(self, key: object) -> str:
        return f"{self.name}[{'a tensor' if isinstance(key, Tensor) else repr(key)}]"  # its repr would read it


class _Attributes(_Place):
    """Of an instance, a class or a module."""

    def read(self) -> Contents:
        own = getattr(self.holder, "__dict__", {})
        if isinstance(self.holder, type | types.ModuleType):
            return {key: value for key, value in own.items() if not key.startswith(("__", "_abc")) or key == "__call__"}
        kind: type = type(self.holder)
        return {**own, **{slot: getattr(self.holder, slot, None) for slot in _slots_of(kind)}}

    def put(self, contents: Contents) -> None:
        base: Any = type if isinstance(self.holder, type) else object
        now = self.read()
        for key in now.keys() - contents.keys():
            base.__delattr__(self.holder, key)
        for key, value in contents.items():
            if now.get(key, _ABSENT) is not value:
                base.__setattr__(self.holder, key, value)

    def name_of(self, key: object) -> str:
        return f"{self.name}.{key}"


class _Variables(_Place):
    """A function's closure, and the globals that its code names."""

    @functools.cached_property
    def _cells(self) -> dict[str, types.CellType]:
        return dict(zip(self.holder.__code__.co_freevars, self.holder.__closure__ or (), strict=True))

    @functools.cached_property
    def _globals(self) -> list[str]:
        codes = [self.holder.__code__] if _is_users(self.holder) else []
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        return sorted({name for code in codes for name in code.co_names} - self._cells.keys())

    def read(self) -> Contents:
        space, closed = self.holder.__globals__, {}
        for key, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # it has no value yet
                closed[key] = cell.cell_contents
        return {key: space[key] for key in self._globals if key in space} | closed

    def put(self, contents: Contents) -> None:
        for key in set(self._globals) - contents.keys():
            self.holder.__globals__.pop(key, None)
        for key, value in contents.items():
            if key in self._cells:
                self._cells[key].cell_contents = value
            else:
                self.holder.__globals__[key] = value

    def name_of(self, key: object) -> str:
        return str(key)


class _Whole(_Place):
    """What is watched as one value: an array, a generator, an iterator, a function's cache, a long container."""

    def read(self) -> Contents:
        match value := self.holder:
            case np.ndarray():
                return {0: value.tobytes()}
            case random.Random():
                return {0: pickle.dumps(value.getstate())}
            case np.random.RandomState() | np.random.Generator():
                return {0: pickle.dumps(_bits_of(value).state)}
            case types.GeneratorType():
                return {**value.gi_frame.f_locals, 0: value.gi_frame.f_lasti} if value.gi_frame else {}
            case itertools.count():
                return {0: repr(value)}
        return {0: value.cache_info().currsize, 1: value.__wrapped__} if callable(value) else {0: len(value)}

    def put(self, contents: Contents) -> None:
        match value := self.holder:
            case np.ndarray():
                value[...] = np.frombuffer(contents[0], value.dtype).reshape(value.shape)
            case random.Random():
                value.setstate(pickle.loads(contents[0]))
            case np.random.RandomState() | np.random.Generator():
                _bits_of(value).state = pickle.loads(contents[0])
            case _ if callable(value):
                value.cache_clear()


class Change(NamedTuple):
    place: _Place
    key: Any
    old: object
    new: object

    @property
    def name(self) -> str:
        return self.place.name_of(self.key)

    @property
    def holder(self) -> object:
        return self.place.holder

    @property
    def swaps_tensors(self) -> bool:
        """Whether only tensors differ between the old value and the new."""
        if self.old is _ABSENT:
            return False
        old, new = (trees.mapped(lambda tensor: Tensor, value, Tensor) for value in (self.old, self.new))
        return repr(old) == repr(new) and bool(trees.leaves(self.new, Tensor))

    @property
    def can_assign(self) -> bool:
        return isinstance(self.holder, dict) or isinstance(self.place, _Attributes)

    def assign(self, value: object) -> None:
        self.place.put({**self.place.read(), self.key: value})


class Snapshot:
    """Of all that `roots` reach. It does not look into objects of the `closed` kinds."""

    def __init__(self, roots: Sequence[object], closed: tuple[type, ...] = (), generators: bool = True) -> None:
        self.tensors: list[Tensor] = []
        self._places: list[tuple[_Place, Contents]] = []
        seen: dict[int, object] = {}
        shared = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]] * generators
        queue = collections.deque((type(root).__name__, root) for root in (*roots, *shared))
        while queue:
            name, value = queue.popleft()
            if isinstance(value, (*_PLAIN, *closed)) or id(value) in seen:
                continue
            seen[id(value)] = value
            self.tensors += [value] if isinstance(value, Tensor) else []
            for place in () if isinstance(value, Tensor) else _places_of(name, value):
                contents = place.read()
                self._places += [(place, contents)] * (place.fixed is None)
                queue += [(place.name_of(key), each) for key, each in contents.items()]

    def changes(self) -> Iterator[Change]:
        for place, before in self._places:
            now = place.read()
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for key in {**before, **now}:
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if not (old is new or (isinstance(old, _PLAIN) and type(old) is type(new) and old == new)):
                    yield Change(place, key, old, new)

    def restore(self) -> None:
        changed = {id(change.place) for change in self.changes()}
        for place, before in self._places:
            if id(place) in changed:
                place.put(before)


def _places_of(name: str, value: object) -> Iterator[_Place]:
    if isinstance(value, dict | list | set | collections.deque):
        yield (_Items if len(value) <= _MOST_ITEMS else _Whole)(name, value)
    elif isinstance(value, tuple | frozenset):
        yield _Place(name, value, dict(enumerate(value)))
    elif isinstance(value, np.ndarray):
        if value.nbytes <= _MOST_BYTES and value.flags.writeable and not value.dtype.hasobject:
            yield _Whole(name, value)
    elif isinstance(value, (*GENERATORS, types.GeneratorType, itertools.count)) or hasattr(type(value), "cache_info"):
        yield _Whole(name, value)
    elif isinstance(value, types.MethodType | functools.partial | staticmethod | classmethod | property):
        parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
        yield _Place(name, value, {part: getattr(value, part, None) for part in parts})
    elif isinstance(value, types.FunctionType) and (_is_users(value) or "<locals>" in value.__code__.co_qualname):
        defaults = {0: value.__defaults__, 1: value.__kwdefaults__}
        yield from (_Variables(name, value), _Attributes(value.__name__, value))
        yield _Place(f"a default argument of {value.__name__}", value, defaults)
    elif isinstance(value, type | types.ModuleType) and _is_users(value):
        yield _Attributes(value.__name__, value)
    kind: type = type(value)
    if not isinstance(value, type) and _is_stateful(kind):
        yield from (_Attributes(kind.__name__, value), _Place(name, kind, dict(enumerate(kind.__mro__))))


def _is_users(definition: object) -> bool:
    module = getattr(definition, "__module__", None) or getattr(definition, "__name__", "")
    return module.partition(".")[0] not in _LIBRARIES


@functools.lru_cache(1024)
def _is_stateful(kind: type) -> bool:
    is_ours = any(base.__module__.startswith(_OUR_STATEFUL) for base in kind.__mro__) and kind.__name__ != "FlatBuffers"
    return is_ours or kind.__name__ in ("SimpleNamespace", "Namespace") or _is_users(kind)


@functools.lru_cache(1024)
def _slots_of(kind: type) -> list[str]:
    return [slot for base in kind.__mro__ for slot in getattr(base, "__slots__", ()) if not slot.startswith("__")]


def _bits_of(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
