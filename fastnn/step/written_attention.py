"""Recognising attention that is written out: q @ kᵀ, any scaling, masks and biases, softmax, dropout, and @ v."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastnn.core import dtypes
from fastnn.core.arrays import is_scalar
from fastnn.core.backend import Shape
from fastnn.core.modes import using
from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.attention import Attention
from fastnn.ops.convert import Assign, Cast
from fastnn.ops.create import Rand
from fastnn.ops.dropout import Dropout
from fastnn.ops.matmul import AddMatmul, Matmul
from fastnn.ops.reduce import Amax, Max
from fastnn.ops.shape import Permute, Reshape
from fastnn.step.editing import OpGraph
from fastnn.step.trace import Node, Program, is_symbolic

_HIDING = -1e4  # a score this low has a weight of exactly zero
_ON_SCORES = (Reshape, Cast, *(OPS[name] for name in ("mul", "div", "add", "sub", "where", "clone", "copy")))


@dataclass
class _Scores:
    """scale × q @ kᵀ, plus biases, with some hidden. Each term has the shape of the scores that it met."""

    nodes: list[Node] = field(default_factory=list)
    scale: float = 1.0
    factors: list[tuple[Tensor, bool, Shape]] = field(default_factory=list)  # of whole rows, and whether it divides
    biases: list[tuple[Tensor, float, Shape]] = field(default_factory=list)
    masks: list[tuple[Tensor, bool, Shape]] = field(default_factory=list)  # and the value that hides a score
    is_finite: bool = False  # so a row that is all hidden has equal weights


def recognise_attention(graph: OpGraph, softmax: Node, constant_buffers: bool) -> None:
    tail, dropout, shape = [softmax], None, softmax.outputs[0].shape
    while (node := graph.after(tail[-1], Reshape, Cast, Dropout)) and _keeps_rows(node):
        if isinstance(node.op, Dropout) and (dropout or node.op.leading_axes is not None):
            return
        dropout = node.op if isinstance(node.op, Dropout) else dropout
        tail.append(node)
    turn = graph.after(tail[-1], Permute)  # vᵀ @ weightsᵀ is the result, transposed
    weights, mixing = tail[-1].outputs[0], graph.after(turn or tail[-1], Matmul)
    scores = _shifted_scores_of(graph, softmax.inputs[0])
    if not mixing or not scores or scores.scale <= 0 or len(shape) < 2 or not weights.numel():
        return
    (q, turned), v, result = scores.nodes[-1].inputs[-2:], mixing.inputs[0 if turn else 1], mixing.outputs[0]
    raw, met = scores.nodes[-1].outputs[0], [each for *_, each in (*scores.factors, *scores.biases, *scores.masks)]
    if (
        mixing.inputs[1 if turn else 0] is not (turn or tail[-1]).outputs[0]
        or (turn and not _is_transpose(turn))
        or result.dtype != raw.dtype
        or result.shape[:-2] != weights.shape[:-2]
        or any(each[-2:] != shape[-2:] for each in met)
        or any(each.shape[-2] % shape[-2] for each in (raw, weights))
    ):
        return
    heads, shared = math.prod(shape[:-2]), _unshared_axes(turned, raw.shape)
    key_heads, shared_values = math.prod(shared), _unshared_axes(v, weights.shape)
    leads = [each[:2] for each in (shape, weights.shape, *met, raw.shape) if len(each) == 4]
    fitting = (each for each in leads if math.prod(each) == heads and key_heads % each[0] == 0)
    lead = next(fitting, (key_heads, heads // key_heads))
    if key_heads != math.prod(shared_values):
        return
    causal = [each for each in scores.masks if _is_causal(graph, *each[:2], constant_buffers)]
    others = [each for each in scores.masks if not any(each is found for found in causal)]
    is_causal = bool(causal) and not (others and scores.is_finite)

    def build() -> Tensor:
        queries = q.expand(*raw.shape[:-1], -1)
        for factor, divides, where in scores.factors:
            queries = queries.reshape(*where[:-1], -1)
            queries = (queries / factor if divides else queries * factor).to(q.dtype)
        queries = queries.reshape(*lead, shape[-2], -1)
        keys = _key_heads(turned.mT, shared, raw.ndim, lead[0])
        values = _key_heads(v.mT if turn else v, shared_values, weights.ndim, lead[0])
        seen, bias = None, None
        for mask, hides, where in others if is_causal else scores.masks:
            own = _with_heads(~mask if hides else mask, where, lead)
            seen = own if seen is None else seen & own
        for term, scale, where in scores.biases:
            own = _with_heads(term if scale == 1 else term * scale, where, lead).to(result.dtype)
            bias = own if bias is None else bias + own
        if seen is not None and scores.is_finite:
            blind = ~seen.any(-1, keepdim=True)  # a query of zeros that sees every key has those equal weights
            queries, seen = queries.masked_fill(blind, 0), seen | blind
            bias = None if bias is None else bias.masked_fill(blind, 0)
        given = seen if bias is None else bias if seen is None else bias.masked_fill(~seen, -math.inf)
        mixed = apply(Attention(is_causal, scores.scale, dropout), queries, keys, values, given)
        mixed = mixed.reshape(*weights.shape[:-1], -1)
        return mixed.mT if turn else mixed

    graph.merge_as([*scores.nodes, *tail, *filter(None, [turn]), mixing], mixing, build)


def _keeps_rows(node: Node) -> bool:
    before, after = node.inputs[0], node.outputs[0]
    return before.shape[-1:] == after.shape[-1:] and after.is_floating_point()


def _is_transpose(node: Node) -> bool:
    last = node.outputs[0].ndim - 1
    return node.op == Permute((*range(last - 1), last, last - 1))


def _unshared_axes(operand: Tensor, scores: Shape) -> Shape:
    """The leading axes of the scores, less the last few along which the keys or values are shared."""
    own = (1,) * (len(scores) - operand.ndim) + operand.shape[:-2]
    return scores[: max((axis + 1 for axis, size in enumerate(own) if size > 1), default=0)]


def _key_heads(operand: Tensor, unshared: Shape, ndim: int, batch: int) -> Tensor:
    matrix = operand.shape[-2:]
    return operand.expand(*unshared, *[1] * (ndim - 2 - len(unshared)), *matrix).reshape(batch, -1, *matrix)


def _shifted_scores_of(graph: OpGraph, value: Tensor) -> _Scores | None:
    """A softmax does not notice that each row's largest score was first taken off."""
    shift = graph.before(value, OPS["sub"])
    detach = shift and graph.before(shift.inputs[1], OPS["detach"])
    peak = shift and graph.before(detach.inputs[0] if detach else shift.inputs[1], Amax, Max)
    if not peak:
        return _scores_of(graph, value)
    is_rows_own = peak.inputs[0] is shift.inputs[0] and (peak.op.axes, peak.op.keepdim) == ((value.ndim - 1,), True)
    is_private = all(graph.readers_of(indices) == [] for indices in peak.outputs[1:])
    scores = _scores_of(graph, shift.inputs[0], readers=2) if is_rows_own and is_private else None
    if scores:
        scores.nodes[:0] = filter(None, [shift, detach, peak])
    return scores


def _scores_of(graph: OpGraph, value: Tensor, readers: int = 1) -> _Scores | None:
    """Walks back from the softmax to the matmul."""
    if node := graph.before(value, Matmul, readers=readers):
        return _Scores([node])
    if node := graph.before(value, AddMatmul, readers=readers):
        return _Scores([node], node.op.alpha, biases=[(node.inputs[0], node.op.beta, value.shape)] * bool(node.op.beta))
    node = graph.before(value, *_ON_SCORES, readers=readers)
    for place, operand in enumerate(node.inputs if node else ()):
        fits = isinstance(operand, Tensor) and operand.shape[-1:] == value.shape[-1:]
        if fits and operand.numel() == value.numel() and value.is_floating_point():
            scores = _scores_of(graph, operand)
            if scores and _extended(scores, node, place):
                scores.nodes.insert(0, node)
                return scores
    return None


def _extended(scores: _Scores, node: Node, place: int) -> bool:
    """Apply `node`, whose input at `place` is the scores."""
    name, shape = node.op.name, node.outputs[0].shape
    other: Any = node.inputs[3 - place if name == "where" else place - 1] if place or name != "where" else None
    if name == "where":
        hides = is_scalar(other) and other <= _HIDING
        scores.masks.append((node.inputs[0], place == 2, shape))
        scores.is_finite |= hides and other > -math.inf
        return hides
    if name in ("mul", "div"):
        if (name == "div" and place) or scores.is_finite:
            return False
        if not is_scalar(other):
            scores.factors.append((other, name == "div", shape))
            return math.prod(other.shape[-1:]) == 1 and not (scores.masks or scores.biases)
        if other <= 0:
            return False
        factor = other if name == "mul" else 1 / other
        scores.scale *= factor
        scores.biases = [(term, own * factor, where) for term, own, where in scores.biases]
    elif name in ("add", "sub"):
        if not isinstance(other, Tensor) or (name == "sub" and place) or scores.is_finite:
            return False
        scores.biases.append((other, 1.0 if name == "add" else -1.0, shape))
    return True


def _with_heads(term: Tensor, scores: Shape, lead: Shape) -> Tensor:
    """A term that broadcasts to `scores`, as the smallest that broadcasts to (*lead, queries, keys)."""
    term = term.reshape(*[1] * (len(scores) - term.ndim), *term.shape)
    rows, batch = term.shape[-2:], scores[:-2]
    split = next((at for at in range(len(batch) + 1) if math.prod(batch[:at]) == lead[0]), None)
    if split is None:
        return (
            (term.expand(*batch, *rows).reshape(*lead, *rows)) if term.numel() > math.prod(rows) else term.reshape(rows)
        )
    halves = [slice(0, split), slice(split, None)]
    sizes = [batch[half] if math.prod(term.shape[:-2][half]) > 1 else term.shape[:-2][half] for half in halves]
    return term.expand(*sizes[0], *sizes[1], *rows).reshape(*map(math.prod, sizes), *rows)


def _is_causal(graph: OpGraph, mask: Tensor, hides: bool, constant_buffers: bool) -> bool:
    """Whether `mask` is sure to hide just the later keys. Then the kernels skip those without reading a mask."""
    nodes: dict[Node, None] = {}
    is_written = any(isinstance(node.op, Assign) for node in graph.place)

    def is_constant(value: object) -> bool:
        if not isinstance(value, Tensor):
            return True
        if not is_symbolic(value):
            is_anchor = all(
                not reader.outputs[0].requires_grad and hasattr(reader.op, "blank") for reader in graph.readers[value]
            )
            return is_anchor or (
                constant_buffers and not value.requires_grad and not (is_written and _is_target(graph, value))
            )
        node = graph.maker.get(value)
        if node is None or isinstance(node.op, Rand | Dropout) or (is_written and _is_target(graph, value)):
            return False
        known = node in nodes or all(map(is_constant, node.inputs))
        nodes[node] = None
        return known

    if (
        mask.ndim < 2
        or mask.numel() != mask.shape[-1] ** 2
        or mask.shape[-2] != mask.shape[-1]
        or not is_constant(mask)
    ):
        return False
    with using(recorder=None, kernel_recorder=None), mask.backend.for_real():
        values = Program([], list(nodes), [mask])()[0].to(dtypes.boolean).numpy()
    return bool(((values != hides) == np.tri(mask.shape[-1], dtype=bool)).all())


def _is_target(graph: OpGraph, value: Tensor) -> bool:
    """Whether the program writes to it, or to a view of it."""
    return any(
        (isinstance(reader.op, Assign) and reader.inputs[0] is value)
        or ((hasattr(reader.op, "view") or reader.op.name == "detach") and _is_target(graph, reader.outputs[0]))
        for reader in graph.readers[value]
    )
