"""What a function does, as nodes in the order of its calls. That order is always a valid one to run them in.

A `Map`, `Reduce` or `Concat` is a value: it never changes, and the passes decide whether it reaches memory at all.
A `Memory` is real from the start, and a `Store` or a `Call` may write to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from fastnn.compiler import index as indices
from fastnn.compiler.index import Index
from fastnn.core import trees
from fastnn.core.arrays import Reduction
from fastnn.core.backend import Array, Backend, Shape
from fastnn.core.dtypes import DType
from fastnn.core.expression import Formula, Scalar


class Origin(NamedTuple):
    op: str = ""
    line: str = ""  # of the model


@dataclass(eq=False, kw_only=True, repr=False)
class Node:
    position: int = 0
    origin: Origin = field(default_factory=Origin)
    side: bool = False  # recorded on the side stream

    def __repr__(self) -> str:
        return f"%{self.position}"

    def sources(self) -> list[Read]:
        """What it reads, by its own position."""
        return []

    def substitute(self, replace: Callable[[Buffer], Buffer]) -> None:
        """Read `replace(buffer)` in place of each buffer."""


@dataclass(eq=False, repr=False)
class Buffer(Node):
    size: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Read(NamedTuple):
    buffer: Buffer
    at: Index

    @property
    def nbytes(self) -> int:
        return min(self.at.distinct, self.buffer.size) * self.buffer.dtype.itemsize

    def through(self, position: Index) -> Read:
        return Read(self.buffer, indices.compose(self.at, position))

    def __str__(self) -> str:
        return f"{self.buffer}" if self.at == indices.identity(self.buffer.size) else f"{self.buffer}[{self.at}]"


def whole(buffer: Buffer) -> Read:
    return Read(buffer, indices.identity(buffer.size))


class Draw(NamedTuple):
    """`Noise`. The key, and the place in the whole batch, are those in force when it runs."""

    site: int
    per_sample: int
    at: Index


@dataclass(frozen=True)
class View:
    """An array, as a `Call` takes it. The offset and strides are in elements."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @property
    def read(self) -> Read:
        return Read(self.buffer, indices.strided(self.shape, self.strides, self.offset))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.read == whole(self.buffer)


@dataclass(eq=False, repr=False)
class Memory(Buffer):
    """One that is `external` outlives the graph: it is an input, or `array`. Those of one `owner` may overlap."""

    external: bool = False
    array: Array | None = None
    owner: int = 0
    address: int = 0  # of its first element; of an input, only the alignment counts


Operand = Read | Draw | Index | Scalar


@dataclass(eq=False, repr=False)
class Map(Buffer):
    """`formula` of the operands, computed in `real`. An `Index` as an operand is its own value."""

    formula: Formula
    operands: tuple[Operand, ...]
    real: DType

    def sources(self) -> list[Read]:
        return [operand for operand in self.operands if isinstance(operand, Read)]

    def substitute(self, replace: Callable[[Buffer], Buffer]) -> None:
        self.operands = tuple(_replaced(each, replace) if isinstance(each, Read) else each for each in self.operands)


@dataclass(eq=False, repr=False)
class Reduce(Buffer):
    """Over the middle axis, with the position running through (outer, length, inner)."""

    how: Reduction
    source: Read
    shape: tuple[int, int, int]

    def sources(self) -> list[Read]:
        return [self.source]

    def substitute(self, replace: Callable[[Buffer], Buffer]) -> None:
        self.source = _replaced(self.source, replace)


class Span(NamedTuple):
    """Along an axis of `size` elements that lie `stride` apart: `extent` of them, from `start`."""

    stride: int
    size: int
    start: int
    extent: int


Guard = tuple[Index, int, int]  # the index is at least the first number, and under the second


class Region(NamedTuple):
    """A box of a `Concat`, outermost axis first. The position of `source` runs through the box."""

    box: tuple[Span, ...]
    source: Read

    @property
    def size(self) -> int:
        return math.prod(span.extent for span in self.box)

    @property
    def target(self) -> Index:
        shape, strides = tuple(span.extent for span in self.box), tuple(span.stride for span in self.box)
        return indices.strided(shape, strides, sum(span.start * span.stride for span in self.box))

    def locate(self, position: Index) -> tuple[list[Guard], Index]:
        """Whether a position of the whole lies in the box, and which of the box's it is then."""
        guards, parts, stride = [], [], self.size
        for span in self.box:
            stride //= span.extent
            along = indices.digit_of(position, span.stride, span.size)
            if span.extent < span.size:
                guards.append((along, span.start, span.start + span.extent))
            parts.append((stride, indices.within(along, span.start, span.extent)))
        return guards, indices.combination(parts)

    def avoids(self, other: Region) -> bool:
        """False if they may overlap."""
        (first, last), (other_first, other_last) = self.target.bounds, other.target.bounds
        pairs = [(a, b) for a in self.box for b in other.box if a[:2] == b[:2]]
        apart = any(a.start + a.extent <= b.start or b.start + b.extent <= a.start for a, b in pairs)
        return apart or last < other_first or other_last < first


@dataclass(eq=False, repr=False)
class Concat(Buffer):
    """Regions that do not overlap, over a background: a cat, a pad, a roll, the gradient of a slice."""

    regions: tuple[Region, ...]
    background: Read | None

    @property
    def is_tiled(self) -> bool:
        return sum(region.size for region in self.regions) == self.size

    def sources(self) -> list[Read]:
        position = indices.identity(self.size)
        inside = [region.source.through(region.locate(position)[1]) for region in self.regions]
        return inside if self.background is None else [*inside, self.background]

    def substitute(self, replace: Callable[[Buffer], Buffer]) -> None:
        self.regions = tuple(Region(region.box, _replaced(region.source, replace)) for region in self.regions)
        self.background = self.background and _replaced(self.background, replace)


@dataclass(eq=False, repr=False)
class Store(Node):
    size: int
    target: Read
    source: Read

    def sources(self) -> list[Read]:
        return [self.source]

    def substitute(self, replace: Callable[[Buffer], Buffer]) -> None:
        self.source = _replaced(self.source, replace)


class Callee(Protocol):
    name: str

    def by_name(self, arguments: dict[str, object]) -> object: ...


@dataclass(eq=False, repr=False)
class Call(Node):
    """A kernel that the compiler does not look into. `arguments` has a `View` for each array.

    `results` are the arrays that it allocates itself, by their places among those that it returns.
    """

    function: Callee
    arguments: dict[str, Any]
    written: tuple[str, ...] = ()  # names of arguments
    results: Mapping[int, View] = field(default_factory=dict)
    modes: Mapping[str, object] = field(default_factory=dict)

    def sources(self) -> list[Read]:
        return [view.read for view in views_in(self.arguments)]

    def targets(self) -> list[Read]:
        views = [*views_in([self.arguments[name] for name in self.written]), *self.results.values()]
        return [view.read for view in views]

    def substitute(self, replace: Callable[[Buffer], Buffer]) -> None:
        self.arguments = substituted(self.arguments, replace)


@dataclass(eq=False, repr=False)
class Pause(Node):
    """The graph hands over `outputs` here, and goes on when it is given `inputs`: between forward and backward."""

    outputs: object
    inputs: list[Memory] = field(default_factory=list)

    def sources(self) -> list[Read]:
        return [view.read for view in views_in(self.outputs)]

    def substitute(self, replace: Callable[[Buffer], Buffer]) -> None:
        self.outputs = substituted(self.outputs, replace)


def targets_of(node: Node) -> list[Read]:
    """The `Memory` that it writes."""
    return [node.target] if isinstance(node, Store) else node.targets() if isinstance(node, Call) else []


def _replaced(read: Read, replace: Callable[[Buffer], Buffer]) -> Read:
    return Read(replace(read.buffer), read.at)


def views_in(tree: object) -> list[View]:
    return trees.leaves(tree, View)


Tree = TypeVar("Tree")


def substituted(tree: Tree, replace: Callable[[Buffer], Buffer]) -> Tree:
    def moved(view: View) -> View:
        buffer = replace(view.buffer)
        return view if buffer is view.buffer else View(buffer, view.offset, view.shape, view.strides)

    return trees.mapped(moved, tree, View)


@dataclass
class Graph:
    """It starts with a `Pause` that takes the inputs, and ends with one that gives the outputs."""

    backend: Backend
    nodes: list[Node]

    def __post_init__(self) -> None:
        for position, node in enumerate(self.nodes):
            node.position = position

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for node in self.nodes:
            name = getattr(getattr(node, "function", None), "name", type(node).__name__.lower())
            made = f"{node}: {node.dtype}[{node.size}] = " if isinstance(node, Buffer) else ""
            written = "".join(f" -> {target}" for target in targets_of(node))
            note = " ".join(filter(None, node.origin))
            yield f"{made}{name}({', '.join(map(str, node.sources()))}){written}{f'  # {note}' * bool(note)}"
