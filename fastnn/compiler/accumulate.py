"""The sum of two GEMMs, as a low-rank adapter makes: the larger adds into the other's result as it stores its own."""

import math
from collections import Counter
from dataclasses import replace
from typing import cast

from fastnn.compiler.graph import Buffer, Call, Graph, Map, Node, View, targets_of, whole
from fastnn.compiler.hazards import any_overlap
from fastnn.core.arrays import SUM, Destination, gemm

_LEAST_ROWS = 256  # under it, a GEMM's time goes to reading its weights, and the pass that is saved is nothing
_REACH = 64  # nodes that a GEMM may move down


def accumulate_gemms(graph: Graph) -> Graph:
    readers = Counter(source.buffer for node in graph.nodes if not _is_gemm(node) for source in node.sources())
    readers.update(view.buffer for node in graph.nodes if _is_gemm(node) for view in _factors(node))
    writers: dict[Buffer, Node] = {}
    same: dict[Buffer, Buffer] = {}
    nodes: dict[Node, None] = {}
    for node in graph.nodes:
        node.substitute(lambda buffer: same.get(buffer, buffer))
        terms = [each.buffer for each in node.sources()] if isinstance(node, Map) and node.formula is SUM else []
        calls = [writers.get(term) for term in terms if readers[term] == 1 and whole(term) in node.sources()]
        if len(calls) == 2 and all(map(_is_gemm, calls)) and (pair := _in_order(node, cast(list[Call], calls), graph)):
            first, second = pair
            total = first.arguments["out"].array
            del nodes[second]
            added = replace(second, arguments={**second.arguments, "out": Destination(total, add=True)})
            same[node], readers[total.buffer], node = total.buffer, readers[node], added  # type: ignore[index]
        writers.update((target.buffer, node) for target in targets_of(node))
        nodes[node] = None
    return Graph(graph.backend, list(nodes))


def _is_gemm(node: Node | None) -> bool:
    return isinstance(node, Call) and node.function is gemm and not node.side


def _factors(call: Node) -> list[View]:
    assert isinstance(call, Call)
    return [view for name in ("a", "b", "bias") if (view := call.arguments.get(name))]


def _in_order(total: Node, calls: list[Call], graph: Graph) -> tuple[Call, Call] | None:
    """The one that stays, and the one that moves down to `total` and adds."""
    assert isinstance(total, Buffer)
    first, second = sorted(calls, key=lambda call: (not call.arguments["out"].add, call.arguments["a"].shape[-1]))
    (out, _), (other, adds) = first.arguments["out"], second.arguments["out"]
    alike = (out.shape, out.strides) == (other.shape, other.strides) and out.is_whole
    private = all(
        not each.buffer.external and (each.buffer.size, each.buffer.dtype) == (total.size, total.dtype)
        for each in (out, other)
    )
    if adds or first is second or not (alike and private) or math.prod(out.shape[:-1]) < _LEAST_ROWS:
        return None
    between = graph.nodes[second.position + 1 : total.position]
    targets = [target for node in between[:_REACH] for target in targets_of(node)]
    is_free = not any_overlap(targets, [view.read for view in _factors(second)])
    return (first, second) if is_free and len(between) <= _REACH else None
