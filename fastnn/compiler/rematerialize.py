"""Once the loops are known: recompute a stored value where that reads less, and keep a far-off test as bits.

A norm's backward reads the norm's input anyway. So the activation after the norm is free to compute again there.
"""

from collections import defaultdict
from collections.abc import Sequence

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Group, Level
from fastnn.compiler.graph import Buffer, Graph, Map, Node, Read, Store, whole
from fastnn.compiler.index import canonical
from fastnn.compiler.partition import Partition, traffic
from fastnn.core import dtypes

_NEXT_TO_NOTHING = 0.1  # of a value's own bytes
_LEAST_BITS = 1 << 16


def rematerialize(groups: Sequence[Group], partition: Partition) -> bool:
    """Returns whether anything changed, so that the groups must be made again."""
    readers: dict[Buffer, dict[Group, list[Node]]] = defaultdict(lambda: defaultdict(list))

    def note(group: Group, node: Node) -> None:
        for read in partition.reads(node):
            readers[read.buffer][group].append(node)

    def recompute(value: Buffer, group: Group) -> None:
        for node in dict.fromkeys(readers[value].pop(group)):
            partition.recomputed[node] = partition.recomputed.get(node, frozenset()) | {value, *skipped(value)}
            note(group, node)

    def skipped(value: Buffer) -> frozenset[Buffer]:
        return partition.recomputed.get(value, frozenset())

    def extra(value: Buffer, group: Group) -> float:
        """What `group` would read besides, as a share of what it reads of `value`."""
        if group.space is None:
            return float("inf")
        reads = [read for node in group.members for read in partition.reads(node)]
        own = [read for read in reads if read.buffer is value]
        if any(read.at.distinct < group.space.size for read in own):
            return float("inf")  # it would be computed several times over
        present = {(read.buffer, canonical(read.at)) for read in reads}
        behind = [each.through(read.at) for read in own for each in partition.reads(value)]
        return traffic(each for each in behind if (each.buffer, canonical(each.at)) not in present) / value.nbytes

    for group in groups:
        for node in group.members:
            note(group, node)
    for home in groups:
        for value, level in list(home.members.items()):
            if not isinstance(value, Map) or level is not Level.ELEMENT or value in partition.pinned:
                continue
            if any(read.buffer in home.members for read in partition.reads(value)):
                continue  # those would have to be stored instead
            costs = {group: extra(value, group) for group in readers[value] if group is not home}
            if costs and max(costs.values()) <= 1 + _NEXT_TO_NOTHING:
                for group in list(readers[value]):
                    recompute(value, group)
                partition.stored.remove(value)
                del home.members[value]
            else:
                for group in [group for group, cost in costs.items() if cost <= _NEXT_TO_NOTHING]:
                    recompute(value, group)
    partition.forget_reads()
    return bool(partition.recomputed)


def keep_bits(graph: Graph, groups: Sequence[Group], partition: Partition) -> None:
    """Where a loop reads an array only to test it, the loop that makes the array stores the answers."""
    homes = {node: group for group in groups for node in group.members}
    readers: dict[Buffer, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for source in node.sources():
            readers[source.buffer].append(node)
    for test in graph.nodes:
        if not isinstance(test, Map) or test.dtype != dtypes.boolean or test in homes or test.size < _LEAST_BITS:
            continue
        tested = [source.buffer for source in test.sources()]
        if len(tested) != 1 or test.sources() != [whole(tested[0])] or tested[0].size != test.size:
            continue
        users = _users(test, readers, homes)
        home = homes.get(tested[0])
        if home is None or home.members[tested[0]] is not Level.ELEMENT or not _walks_bytes(home):
            continue
        if any(tested[0] in partition.recomputed.get(user, ()) for user in users):
            continue
        partition.stored.add(test)
        partition.forget_reads()
        if all(_needs_only_bits(homes[user], user, test, tested[0], partition) for user in users):
            home.members[test], homes[test] = Level.ELEMENT, home
            partition.bits.add(test)
            test.origin = tested[0].origin
        else:
            partition.stored.remove(test)
            partition.forget_reads()


def _users(value: Buffer, readers: dict[Buffer, list[Node]], homes: dict[Node, Group]) -> list[Node]:
    """The members of loops that compute `value` in place."""
    found: dict[Node, None] = {}
    for reader in readers[value]:
        inlined = reader not in homes and isinstance(reader, Buffer)
        found.update(dict.fromkeys(_users(reader, readers, homes) if inlined else [reader]))  # type: ignore[arg-type]
    return list(found)


def _walks_bytes(group: Group) -> bool:
    return group.space is not None and (group.space.columns or group.space.size) % 8 == 0


def _needs_only_bits(group: Group, user: Node, test: Buffer, tested: Buffer, partition: Partition) -> bool:
    reads = [read for node in group.members for read in partition.reads(node)]
    in_step = Read(test, indices.identity(test.size))
    return (
        _walks_bytes(group)
        and group.space is not None
        and group.space.size == test.size
        and not isinstance(user, Store)
        and tested not in group.members
        and all(read.buffer is not tested and (read.buffer is not test or read == in_step) for read in reads)
    )
