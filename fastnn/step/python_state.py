"""The Python state that a function can reach: attributes, containers, closures, globals and random generators.

A recording runs the function's Python once, and replays only its tensor work. So a recording must leave that state as
it found it, and must notice a function whose next call would differ.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnn.core.tensor import Tensor

_MOST_ITEMS = 10_000  # of one container: only the length of a larger one is watched
_MOST_BYTES = 1 << 20  # of a NumPy array
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype)
_OUR_STATEFUL = ("fastnn.nn", "fastnn.optim", "fastnn.tasks", "fastnn.zoo", "fastnn.amp")
_LIBRARIES = {*sys.stdlib_module_names, "fastnn", "numpy", "pydantic", "torch", "tqdm"} - {"__main__"}
_ABSENT = object()


class Change(NamedTuple):
    name: str
    old: Any
    new: Any
    holder: object = None


class _Place(NamedTuple):
    """Something that holds values by key. `put` is None where they cannot be put back."""

    name: str
    holder: object
    read: Callable[[], dict[Any, Any]]
    put: Callable[[dict[Any, Any]], None] | None
    form: str = "{}[{!r}]"


def _is_users(kind: Any) -> bool:
    module = getattr(kind, "__module__", None) or getattr(kind, "__name__", "")
    return module.partition(".")[0] not in _LIBRARIES


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, _PLAIN) and type(old) is type(new) and bool(old == new))


class Snapshot:
    """Of all that `roots` reach. It does not look into objects of the `closed` kinds."""

    def __init__(self, roots: Sequence[object], closed: tuple[type, ...] = (), generators: bool = True) -> None:
        self._places: list[tuple[_Place, dict[Any, Any]]] = []
        seen: set[int] = set()
        queue = collections.deque((_name_of(root), root) for root in roots)
        if generators:
            queue += [("Python's generator", random._inst), ("NumPy's generator", np.random.mtrand._rand)]  # type: ignore[attr-defined]
        self._alive = []  # so that no id is used twice
        while queue:
            name, value = queue.popleft()
            if isinstance(value, (*_PLAIN, Tensor, *closed)) or id(value) in seen:
                continue
            seen.add(id(value))
            self._alive.append(value)
            for place in _places_of(name, value):
                contents = place.read()
                self._places.append((place, contents))
                queue += [(place.form.format(place.name, key), each) for key, each in contents.items()]

    def changes(self) -> Iterator[Change]:
        for place, before in self._places:
            now = place.read()
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for key in {**before, **now}:
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if not _is_same(old, new):
                    old = getattr(type(place.holder), key, None) if old is _ABSENT and isinstance(key, str) else old
                    yield Change(place.form.format(place.name, key), None if old is _ABSENT else old, new, place.holder)

    def is_current(self) -> bool:
        return next(self.changes(), None) is None

    def restore(self) -> None:
        changed = {id(change.holder) for change in self.changes()}
        for place, before in self._places:
            if place.put and id(place.holder) in changed:
                place.put(before)


def _name_of(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _places_of(name: str, value: Any) -> Iterator[_Place]:
    if isinstance(value, dict | list | set | collections.deque | tuple | frozenset):
        yield _container(name, value)
    elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        yield _generator(name, value)
    elif isinstance(value, np.ndarray):
        if value.nbytes <= _MOST_BYTES and value.flags.writeable and not value.dtype.hasobject:
            put = lambda old: np.copyto(value, np.frombuffer(old[0], value.dtype).reshape(value.shape))  # noqa: E731
            yield _Place(name, value, lambda: {0: value.tobytes()}, put, "{}")
    elif isinstance(value, types.MethodType | functools.partial | staticmethod | classmethod | property):
        parts = {key: getattr(value, key, None) for key in ("__self__", "__func__", "func", "args", "keywords", "fget")}
        yield _Place(name, value, lambda: parts, None, "{}")
    elif hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
        yield _Place(
            name,
            value,
            lambda: {0: value.cache_info().currsize, 1: value.__wrapped__},
            lambda _: value.cache_clear(),
            "{}",
        )
    elif isinstance(value, types.FunctionType):
        yield from _function(value) if _is_users(value) or hasattr(value, "__wrapped__") else ()
    elif isinstance(value, itertools.count):
        yield _Place(name, value, lambda: {0: repr(value)}, None, "{}")
    elif isinstance(value, types.GeneratorType):
        yield _Place(
            name,
            value,
            lambda: {**value.gi_frame.f_locals, 0: value.gi_frame.f_lasti} if value.gi_frame else {},
            None,
            "{}",
        )
    elif isinstance(value, type | types.ModuleType):
        yield from [_attributes(value.__name__, value, lambda: _own_names(value))] if _is_users(value) else ()
    if _is_stateful(value):
        kind = type(value)
        slots = [each for base in kind.__mro__ for each in getattr(base, "__slots__", ()) if not each.startswith("__")]
        own = lambda: {**getattr(value, "__dict__", {}), **{each: getattr(value, each, None) for each in slots}}  # noqa: E731
        yield _attributes(kind.__name__, value, own)
        classes = dict(enumerate(kind.__mro__))
        yield _Place(name, kind, lambda: classes, None)


def _is_stateful(value: object) -> bool:
    kind = type(value)
    is_ours = kind.__module__.startswith(_OUR_STATEFUL) and kind.__name__ != "FlatBuffers"
    is_record = kind.__name__ in ("SimpleNamespace", "Namespace")
    return not isinstance(value, type) and (is_ours or is_record or _is_users(kind))


def _own_names(holder: Any) -> dict[str, Any]:
    return {
        key: value for key, value in vars(holder).items() if not key.startswith(("__", "_abc")) or key == "__call__"
    }


def _attributes(name: str, holder: Any, read: Callable[[], dict[str, Any]]) -> _Place:
    def put(before: dict[str, Any]) -> None:
        base: Any = type if isinstance(holder, type) else object
        for key in read().keys() - before.keys():
            base.__delattr__(holder, key)
        for key, now in ((key, read().get(key, _ABSENT)) for key in before):
            if now is not before[key]:
                base.__setattr__(holder, key, before[key])

    return _Place(name, holder, read, put, "{}.{}")


def _container(name: str, value: Any) -> _Place:
    if len(value) > _MOST_ITEMS:
        return _Place(name, value, lambda: {0: len(value)}, None, "{}")
    if isinstance(value, tuple | frozenset):
        return _Place(name, value, lambda: dict(enumerate(value)), None)

    def put(before: dict[Any, Any]) -> None:
        value.clear()
        if isinstance(value, dict):
            dict.update(value, before) if not isinstance(value, collections.OrderedDict) else value.update(before)
        else:
            (value.update if isinstance(value, set) else value.extend)(before.values())

    return _Place(name, value, lambda: dict(value.items() if isinstance(value, dict) else enumerate(value)), put)


def _generator(name: str, value: Any) -> _Place:
    import pickle

    def read() -> dict[Any, Any]:
        return {0: pickle.dumps(value.getstate() if isinstance(value, random.Random) else _bits_of(value).state)}

    def put(before: dict[Any, Any]) -> None:
        state = pickle.loads(before[0])
        value.setstate(state) if isinstance(value, random.Random) else setattr(_bits_of(value), "state", state)

    return _Place(name, value, read, put, "{}")


def _bits_of(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator


def _function(function: Any) -> Iterator[_Place]:
    """Only the globals that its code names."""
    codes, names = [function.__code__], set[str]()
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    space, ordered = function.__globals__, sorted(names if _is_users(function) else ())
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def put_globals(before: dict[str, Any]) -> None:
        for key in set(ordered) - before.keys():
            space.pop(key, None)
        space.update(before)

    def read_cells() -> dict[str, Any]:
        return {key: cell.cell_contents for key, cell in cells.items() if cell != types.CellType()}

    def put_cells(before: dict[str, Any]) -> None:
        for key, value in before.items():
            cells[key].cell_contents = value

    defaults = {0: function.__defaults__, 1: function.__kwdefaults__}
    yield _Place("", function, lambda: {key: space[key] for key in ordered if key in space}, put_globals, "{}{}")
    yield _Place("", function, read_cells, put_cells, "{}{}")
    yield _Place(f"a default argument of {function.__name__}", function, lambda: defaults, None, "{}")
    yield _attributes(function.__name__, function, lambda: dict(vars(function)))
