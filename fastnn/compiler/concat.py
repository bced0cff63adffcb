"""A stored `Concat` becomes a `Store` for each region, so that each can ride on the kernel that computes it.

Where a region is a plain copy of what a `Call` wrote, as attention's three gradients are, the call writes it in place.
"""

from collections import Counter

from fastnn.compiler import index as indices
from fastnn.compiler.graph import Buffer, Call, Concat, Graph, Map, Memory, Node, Read, Reduce, Store, View, targets_of
from fastnn.compiler.partition import Partition, work_of
from fastnn.core import trees
from fastnn.core.arrays import IDENTITY


def store_regions(graph: Graph, partition: Partition) -> Graph:
    uses = Counter(source.buffer for node in graph.nodes for source in node.sources())
    writers = {target.buffer: node for node in graph.nodes for target in targets_of(node)}
    nodes: list[Node] = []
    for node in graph.nodes:
        if not isinstance(node, Concat) or node not in partition.stored or not _splits(node, partition):
            nodes.append(node)
            continue
        partition.pinned.add(node)  # nothing can be recomputed from it
        for region in node.regions:
            target = Read(node, region.target)
            if not _redirected(region.source, target, uses, writers, partition):
                nodes.append(Store(region.size, target, region.source, origin=node.origin, side=node.side))
    partition.forget_reads()
    return Graph(graph.backend, nodes)


def _splits(node: Concat, partition: Partition) -> bool:
    """Not if it continues rows that a reduction has just read whole, as a rotation after a norm does."""
    if node.background is not None:
        return False
    behind = [read.buffer for read in partition.reads(node)]
    behind += [read.buffer for each in behind if isinstance(each, Map) for read in partition.reads(each)]
    return len(node.regions) > 4 or not any(isinstance(each, Reduce) and work_of(each) == node.size for each in behind)


def _redirected(
    source: Read, target: Read, uses: Counter[Buffer], writers: dict[Buffer, Node], partition: Partition
) -> bool:
    while isinstance(copy := source.buffer, Map) and copy.formula is IDENTITY and uses[copy] == 1 and copy.sources():
        if copy.dtype != target.buffer.dtype or copy in partition.stored:
            return False
        source = copy.sources()[0].through(source.at)
    written, call = source.buffer, writers.get(source.buffer)
    if not isinstance(written, Memory) or not isinstance(call, Call) or written.external:
        return False
    in_order = source.at == indices.identity(written.size) and written.dtype == target.buffer.dtype
    views = [view for view in trees.leaves(call.arguments.get("out"), View) if view.buffer is written]
    if not (in_order and uses[written] == 2 and len(views) == 1 and getattr(call.function, "any_strides", False)):
        return False
    moved = _moved(views[0], target)
    if moved is not None:
        call.arguments = trees.mapped(lambda view: moved if view is views[0] else view, call.arguments, View)
    return moved is not None


def _moved(view: View, target: Read) -> View | None:
    """`view` of the region, as a view of the whole, if its rows stay dense and aligned."""
    axes = [
        indices.compose(target.at, indices.strided((n,), (s,))) for n, s in zip(view.shape, view.strides, strict=True)
    ]
    strides = tuple(axis.terms[0][0] if axis.terms else 0 for axis in axes)
    moved = View(target.buffer, target.at.offset, view.shape, strides)
    vector = 16 // target.buffer.dtype.itemsize
    aligned = strides[-1:] == (1,) and not any(each % vector for each in (moved.offset, *strides[:-1]))
    return moved if aligned and moved.read == target.through(view.read.at) else None
