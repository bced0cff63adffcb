"""Less work for the same results: common and dead nodes go, and gradients of slices join into one `Concat`."""

import functools
from collections import Counter
from collections.abc import Hashable

from fastnn.compiler import index as indices
from fastnn.compiler.graph import (
    Buffer,
    Call,
    Concat,
    Graph,
    Map,
    Memory,
    Node,
    Pause,
    Read,
    Reduce,
    targets_of,
    whole,
)
from fastnn.core import dtypes
from fastnn.core.arrays import IDENTITY, SUM, is_scalar
from fastnn.core.expression import PREDICATES, Expr, Formula, argument, from_expr


def simplify(graph: Graph) -> Graph:
    return drop_dead(share_common(split_predicates(graph)))


def drop_dead(graph: Graph) -> Graph:
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        targets = [target.buffer for target in targets_of(node)]
        is_seen = any(each in live or (isinstance(each, Memory) and each.external) for each in targets)
        if node in live or is_seen or isinstance(node, Pause) or (isinstance(node, Call) and not targets):
            live.update([node, *targets, *(source.buffer for source in node.sources())])
    return Graph(graph.backend, [node for node in graph.nodes if node in live])


def share_common(graph: Graph) -> Graph:
    same: dict[Buffer, Buffer] = {}
    known: dict[Hashable, Buffer] = {}
    writes: Counter[int] = Counter()  # so far, to each owner's memory
    nodes: list[Node] = []
    for node in graph.nodes:
        node.substitute(lambda buffer: same.get(buffer, buffer))
        writes.update(each.buffer.owner for each in targets_of(node) if isinstance(each.buffer, Memory))
        if isinstance(node, Pause):
            known.clear()  # what has been handed over may be changed
        if isinstance(node, Map) and (shorter := _copied(node) or _joined_slices(node)):
            same[node] = shorter
            nodes += [shorter] * (not _copied(node))
            continue
        if isinstance(node, Map | Reduce):
            versions = [writes[each.buffer.owner] for each in node.sources() if isinstance(each.buffer, Memory)]
            key = (node.size, node.dtype, *_description(node), *versions)
            if known.setdefault(key, node) is not node:
                same[node] = known[key]
                continue
        nodes.append(node)
    return Graph(graph.backend, nodes)


def _description(node: Map | Reduce) -> tuple[Hashable, ...]:
    return (node.formula, node.operands, node.real) if isinstance(node, Map) else (node.how, node.source, node.shape)


def _whole_operands(node: Map) -> list[Buffer]:
    """All its operands, if each is a whole buffer of its own size and type."""
    buffers = [each.buffer for each in node.sources() if each.at == indices.identity(node.size)]
    alike = all((each.size, each.dtype) == (node.size, node.dtype) for each in buffers)
    return buffers if alike and len(buffers) == len(node.operands) else []


def _copied(node: Map) -> Buffer | None:
    """What `node` is a plain copy of, if that cannot change."""
    operands = _whole_operands(node) if node.formula is IDENTITY else []
    return operands[0] if operands and not isinstance(operands[0], Memory) else None


def _joined_slices(node: Map) -> Concat | None:
    """Each slice's gradient is zeros around one region. Their sum is the regions side by side."""
    parts = [each for each in _whole_operands(node) if isinstance(each, Concat) and _is_zero(each.background)]
    if node.formula is not SUM or len(parts) != 2:
        return None
    if not all(region.avoids(other) for region in parts[0].regions for other in parts[1].regions):
        return None
    joined = Concat(node.size, node.dtype, parts[0].regions + parts[1].regions, parts[0].background, origin=node.origin)
    if joined.is_tiled:
        joined.background = None
    return joined


def _is_zero(read: Read | None) -> bool:
    return (
        read is not None and isinstance(fill := read.buffer, Map) and (fill.formula, fill.operands) == (IDENTITY, (0,))
    )


def split_predicates(graph: Graph) -> Graph:
    """A test on an array that is not otherwise used, as in ReLU's gradient, gets a node: it may be kept as bits."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Map) and not node.formula.cuda and len(node.sources()) > 1:
            given = dict(zip(node.formula.arguments, node.operands, strict=True))
            numbers = frozenset(name for name, operand in given.items() if is_scalar(operand))
            if split := _lone_predicate(node.formula, numbers):
                test, rest = split
                operands = tuple(given[name] for name in test.arguments)
                nodes.append(passed := Map(node.size, dtypes.boolean, test, operands, node.real, origin=node.origin))
                given[_PASSED] = whole(passed)
                node.formula, node.operands = rest, tuple(given[name] for name in rest.arguments)
        nodes.append(node)
    return Graph(graph.backend, nodes)


_PASSED = "passed?"


@functools.cache
def _lone_predicate(formula: Formula, numbers: frozenset[str]) -> tuple[Formula, Formula] | None:
    def formula_of(expr: Expr) -> Formula:
        return from_expr(expr, expr.names())

    for part in formula.expr.walk():
        tested = set(part.names()) - numbers
        if part.op in PREDICATES and len(tested) == 1:
            rest = formula.expr.replaced({part: argument(_PASSED)})
            if tested.isdisjoint(rest.names()):
                return formula_of(part), formula_of(rest)
    return None
