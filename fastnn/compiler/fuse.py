"""Grouping the stored values into loops, greedily: each joins a loop that makes or reads what it reads.

A loop runs through (outer, rows, columns). It can reduce along a row and use the result in the same row. It can also
reduce down the columns, or over everything, and finish those results once it is done.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fastnn.compiler import index as indices
from fastnn.compiler.graph import Buffer, Call, Graph, Memory, Node, Pause, Read, Reduce, Store, targets_of, whole
from fastnn.compiler.hazards import Accesses, Conflict
from fastnn.compiler.index import Index, canonical
from fastnn.compiler.partition import Partition, Reads, work_of

_REACH = 12  # steps that a large result may move, and so live longer
_MOST_STREAMS, _MOST_MEMBERS = 12, 24
_MOST_COLUMN_SUMS = 4  # each takes a register for every column that a thread has
_WIDEST_WITH_BOTH = 8192  # columns, of a loop that reduces along rows and down columns


class Level(enum.Enum):
    """What a value in a loop is one for each of."""

    ELEMENT = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    TOTAL = enum.auto()


def level_of(reduce: Reduce) -> Level:
    return Level.TOTAL if reduce.size == 1 else Level.ROW if reduce.shape[2] == 1 else Level.COLUMN


@dataclass(frozen=True)
class Space:
    size: int
    columns: int = 0  # 0 while no reduction has settled it
    outer: int = 1
    reduces: frozenset[Level] = frozenset()

    def position(self, level: Level) -> Index:
        """That of a value at `level`, from the loop's."""
        if level in (Level.ELEMENT, Level.TOTAL):
            return indices.identity(self.size if level is Level.ELEMENT else 1)
        shape = (self.outer, self.size // self.outer // self.columns, self.columns)
        return indices.strided(shape, (shape[1], 1, 0) if level is Level.ROW else (self.columns, 0, 1))

    def with_reduce(self, reduce: Reduce) -> Space | None:
        level, (outer, length, inner) = level_of(reduce), reduce.shape
        space = replace(self, reduces=self.reduces | {level})
        if level is not Level.TOTAL:
            space = replace(space, columns=length if level is Level.ROW else inner)
        if level is Level.COLUMN:
            space = replace(space, outer=outer)
        fits = (
            work_of(reduce) == self.size
            and self.columns in (0, space.columns)
            and (Level.COLUMN not in self.reduces or space.outer == self.outer)
            and (not space.reduces >= {Level.ROW, Level.COLUMN} or space.columns <= _WIDEST_WITH_BOTH)
        )
        return space if fits else None


@dataclass(eq=False)
class Group:
    """The nodes of one loop, or one `Call` or `Pause`."""

    space: Space | None
    members: dict[Node, Level] = field(default_factory=dict)
    streams: Reads = field(default_factory=dict)  # the large arrays that it reads
    order: int = 0
    is_awaited: bool = False

    @property
    def first(self) -> Node:
        return next(iter(self.members))


class Access(NamedTuple):
    """Who made a read or a write."""

    group: Group
    node: Node


def writes_of(node: Node) -> list[Read]:
    return [whole(node)] if isinstance(node, Buffer) else targets_of(node)


def fuse(graph: Graph, partition: Partition) -> list[Group]:
    groups: list[Group] = []
    accesses: Accesses[Access] = Accesses()
    readers: dict[Read, list[Group]] = defaultdict(list)
    clock, paused = itertools.count(), 0
    for node in graph.nodes:
        if not isinstance(node, Store | Call | Pause) and node not in partition.stored:
            continue
        reads, writes = partition.reads(node), writes_of(node)
        conflicts = list(accesses.conflicts(reads, writes))
        awaited = list(dict.fromkeys(conflict.by.group for conflict in conflicts))
        now, group = next(clock), None
        streams = {
            Read(each.buffer, canonical(each.at)): None for each in reads if 4 * each.at.distinct > work_of(node)
        }
        if not isinstance(node, Call | Pause):
            sharing = [each for read in streams for each in readers[read][-2:] if now - each.order <= _REACH]
            candidates = [each for each in dict.fromkeys([*awaited, *sharing]) if each.order > paused]
            group = _join(node, streams, conflicts, sorted(candidates, key=lambda each: -each.order), awaited, now)
        if group is None:
            groups.append(group := _alone(node, now))
        paused = now if isinstance(node, Pause) else paused
        for each in awaited:
            each.is_awaited |= each is not group
        for read in streams.keys() - group.streams.keys():
            readers[read].append(group)
        group.streams.update(streams)
        accesses.add(Access(group, node), reads, writes)
    return sorted(groups, key=lambda group: group.order)


def _alone(node: Node, now: int) -> Group:
    space = None if isinstance(node, Call | Pause) else Space(work_of(node))
    if space and isinstance(node, Reduce):
        return Group(space.with_reduce(node), {node: level_of(node)}, order=now)
    return Group(space, {node: Level.ELEMENT}, order=now)


def _join(
    node: Node,
    streams: Reads,
    conflicts: Sequence[Conflict[Access]],
    candidates: Sequence[Group],
    awaited: Sequence[Group],
    now: int,
) -> Group | None:
    """Either `node` moves up to a group, past nothing that it needs, or a group that nothing needs moves down."""
    for group in candidates:
        sinks = any(other.order > group.order for other in awaited)
        is_far = now - group.order > _REACH
        if group.space is None or (sinks and (group.is_awaited or is_far)) or _is_full(group, node, streams):
            continue
        space = group.space.with_reduce(node) if isinstance(node, Reduce) else group.space
        own = [conflict for conflict in conflicts if conflict.by.group is group]
        level = next((each for each in _levels(node, space) if _in_step(own, space, each)), None) if space else None
        if space is None or level is None or (is_far and level is Level.ELEMENT and not isinstance(node, Reduce)):
            continue
        group.space, group.order = space, now if sinks else group.order
        group.members[node] = level_of(node) if isinstance(node, Reduce) else level
        return group
    return None


def _is_full(group: Group, node: Node, streams: Reads) -> bool:
    sums = sum(isinstance(each, Reduce) and level_of(each) is Level.COLUMN for each in (*group.members, node))
    many = len(group.streams | streams) > max(_MOST_STREAMS, len(group.streams))
    return many or sums > _MOST_COLUMN_SUMS or len(group.members) >= _MOST_MEMBERS


def _levels(node: Node, space: Space) -> list[Level]:
    """Those at which it could read."""
    levels = [level for level in Level if level is Level.ELEMENT or level in space.reduces]
    return [level for level in levels if space.position(level).distinct == work_of(node)]


def _in_step(conflicts: Sequence[Conflict[Access]], space: Space, level: Level) -> bool:
    """Whether each thread would need only what it has itself computed, and overwrite only what it has itself read."""
    position = space.position(level)
    for (group, other), earlier, later, was_write in conflicts:
        at = canonical(indices.compose(later.at, position))
        if not was_write:
            own_level = Level.ELEMENT if isinstance(other, Reduce) else group.members[other]
            is_same = later.buffer is earlier.buffer and own_level is level
            if not is_same or at != canonical(indices.compose(earlier.at, position)):
                return False
        elif isinstance(other, Store) or isinstance(later.buffer, Memory):
            return False
        else:
            made = group.members[other]
            if at != space.position(made) or not (made is level or (made, level) == (Level.ROW, Level.ELEMENT)):
                return False
    return True
