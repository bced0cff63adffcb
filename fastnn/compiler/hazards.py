"""Who must wait for whom: a read for the writes before it, and a write for the reads and writes before it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from fastnn.compiler.graph import Memory, Read

T = TypeVar("T")


def _owner(read: Read) -> object:
    return read.buffer.owner if isinstance(read.buffer, Memory) else read.buffer


def _stretch(read: Read) -> tuple[int, int]:
    """In bytes."""
    (first, last), buffer = read.at.bounds, read.buffer
    address = buffer.address if isinstance(buffer, Memory) else 0
    first, last = max(first, 0), min(last, buffer.size - 1)
    return address + first * buffer.dtype.itemsize, address + (last + 1) * buffer.dtype.itemsize


def overlap(first: Read, second: Read) -> bool:
    (start, end), (other_start, other_end) = _stretch(first), _stretch(second)
    return _owner(first) == _owner(second) and start < other_end and other_start < end


def any_overlap(firsts: Iterable[Read], seconds: Sequence[Read]) -> bool:
    return any(overlap(first, second) for first in firsts for second in seconds)


class Conflict(NamedTuple, Generic[T]):
    by: T
    earlier: Read
    later: Read
    was_write: bool


class Accesses(Generic[T]):
    """The reads and the writes so far, each with who made it."""

    def __init__(self) -> None:
        self._logs: dict[tuple[object, bool], list[tuple[int, int, Read, T]]] = defaultdict(list)

    def add(self, by: T, reads: Iterable[Read], writes: Iterable[Read]) -> None:
        for is_write, accesses in ((False, reads), (True, writes)):
            for access in accesses:
                if is_write or isinstance(access.buffer, Memory):  # a value is never overwritten
                    self._logs[_owner(access), is_write].append((*_stretch(access), access, by))

    def conflicts(self, reads: Iterable[Read], writes: Iterable[Read]) -> Iterator[Conflict[T]]:
        for access in reads:
            yield from self._overlapping(access, True)
        for access in writes:
            if isinstance(access.buffer, Memory):  # the regions of a value never overlap
                yield from self._overlapping(access, True)
                yield from self._overlapping(access, False)

    def _overlapping(self, access: Read, was_write: bool) -> Iterator[Conflict[T]]:
        if log := self._logs.get((_owner(access), was_write)):
            start, end = _stretch(access)
            for other_start, other_end, earlier, by in log:
                if start < other_end and other_start < end:
                    yield Conflict(by, earlier, access, was_write)
