"""Which values reach memory. Each of the others is computed again inside every kernel that needs it.

So backward keeps the results of GEMMs, convolutions and attention, a norm's statistics, and what is cheaper to store
than to read the inputs of. An activation or a normalised row costs nothing to keep: it is recomputed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from fastnn.compiler.graph import Buffer, Call, Concat, Graph, Map, Memory, Node, Pause, Read, Reduce, targets_of
from fastnn.compiler.hazards import overlap

_MOST_NODES, _MOST_READS, _MOST_REGIONS = 48, 12, 4  # of one value that is computed in place
_SLACK = 1.1  # for the vectors and statistics that are read beside a large array
_REPEATS = 4  # from which a value that is broadcast is worth computing once

Reads = dict[Read, None]  # a set that keeps its order, so that every run makes the same choices


@dataclass
class Partition:
    stored: set[Node] = field(default_factory=set)  # the values that have a place in a kernel of their own
    pinned: set[Node] = field(default_factory=set)  # those that read memory which is overwritten before their last use
    recomputed: dict[Node, frozenset[Buffer]] = field(default_factory=dict)  # stored values that a node does not load
    bits: set[Node] = field(default_factory=set)  # booleans that are stored eight to a byte
    _reads: dict[Node, Reads] = field(default_factory=dict)

    def is_inlined(self, buffer: Buffer) -> bool:
        return buffer not in self.stored and not isinstance(buffer, Memory)

    def reads(self, node: Node) -> Reads:
        """What its kernel loads for it, by its own position."""
        if node not in self._reads:
            self._reads[node] = {}
            for source in node.sources():
                self._reads[node].update(self._behind(source) if self.is_inlined(source.buffer) else {source: None})
        return self._without(self._reads[node], self.recomputed[node]) if node in self.recomputed else self._reads[node]

    def _behind(self, read: Read) -> Reads:
        if read.buffer not in self._reads:
            self.reads(read.buffer)
        return {each.through(read.at): None for each in self._reads[read.buffer]}

    def _without(self, reads: Reads, skipped: frozenset[Buffer]) -> Reads:
        result: Reads = {}
        for read in reads:
            result.update(self._without(self._behind(read), skipped) if read.buffer in skipped else {read: None})
        return result

    def forget_reads(self) -> None:
        """Call it after a change to `stored`."""
        self._reads.clear()


def traffic(reads: Iterable[Read]) -> int:
    """In bytes. What is read twice comes from the cache."""
    totals: Counter[Buffer] = Counter()
    for read in reads:
        totals[read.buffer] += read.nbytes
    return sum(min(total, buffer.nbytes) for buffer, total in totals.items())


def work_of(node: Node) -> int:
    """The length of its loop."""
    return node.shape[0] * node.shape[1] * node.shape[2] if isinstance(node, Reduce) else getattr(node, "size", 0)


def partition(graph: Graph) -> Partition:
    readers: dict[Buffer, list[tuple[Node, Read]]] = defaultdict(list)
    for node in graph.nodes:
        for source in node.sources():
            readers[source.buffer].append((node, source))
    result = Partition(pinned=_pinned(graph, readers))
    inside: dict[Node, frozenset[Node]] = {}  # the nodes that computing a value in place takes
    for node in graph.nodes:
        if isinstance(node, Reduce):
            result.stored.add(node)
        elif isinstance(node, Map | Concat):
            parts = frozenset([node]).union(*(inside.get(source.buffer, ()) for source in node.sources()))
            reads, uses = result.reads(node), readers[node]
            if (
                node in result.pinned
                or any(isinstance(reader, Call | Pause) for reader, _ in uses)
                or _is_too_large(node, parts, reads)
                or _is_cheaper_stored(node, parts, reads, uses)
            ):
                result.stored.add(node)
            else:
                inside[node] = parts
    return result


def _is_too_large(node: Map | Concat, parts: frozenset[Node], reads: Reads) -> bool:
    large = sum(_REPEATS * read.at.distinct > node.size for read in reads)
    regions = len(node.regions) if isinstance(node, Concat) else 0
    return len(parts) > _MOST_NODES or large > _MOST_READS or len(reads) > 3 * _MOST_READS or regions > _MOST_REGIONS


def _is_cheaper_stored(node: Buffer, parts: frozenset[Node], reads: Reads, uses: list[tuple[Node, Read]]) -> bool:
    if any(work_of(reader) >= _REPEATS * read.at.distinct and not isinstance(reader, Concat) for reader, read in uses):
        # What follows from a reduction rides on its kernel. Anything else needs a launch, and must be worth one.
        return any(isinstance(read.buffer, Reduce) for read in reads) or len(parts) > 3 or len(reads) > 2
    if len({reader for reader, _ in uses}) == 1:
        return False
    narrowest = min((read.buffer.dtype.itemsize for read in reads), default=1)  # a float32 copy of 16 bits is no more
    return traffic(reads) > _SLACK * node.size * max(node.dtype.itemsize, narrowest)


def _pinned(graph: Graph, readers: dict[Buffer, list[tuple[Node, Read]]]) -> set[Node]:
    writes: dict[int, list[tuple[Node, Read]]] = defaultdict(list)
    for node in graph.nodes:
        for target in targets_of(node):
            assert isinstance(target.buffer, Memory)
            writes[target.buffer.owner].append((node, target))
    pinned: set[Node] = set()
    last_use: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        if not isinstance(node, Map | Concat):
            continue
        last = last_use[node] = max((last_use.get(reader, reader.position) for reader, _ in readers[node]), default=0)
        for source in node.sources():
            others = writes[source.buffer.owner] if isinstance(source.buffer, Memory) else ()
            for writer, target in others:
                # A write may be the last use too, but only element for element: `x[1:] = x[:-1]` needs a copy.
                reaches = last if _is_in_step(node, source, writer, readers) else last + 1
                if node.position < writer.position < reaches and overlap(source, target):
                    pinned.add(node)
                    last_use[node] = node.position
    return pinned


def _is_in_step(node: Buffer, source: Read, writer: Node, readers: dict[Buffer, list[tuple[Node, Read]]]) -> bool:
    return [source.through(read.at) for reader, read in readers[node] if reader is writer] == targets_of(writer)
