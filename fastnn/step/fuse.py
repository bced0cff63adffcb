"""Rewrite a recorded op list so that runs of memory-bound ops become one op each.

Each rule looks at one node. Models stay plain layers, and checkpoints never see the difference.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastnn.core.op import FusedOp, Op
from fastnn.core.tensor import Tensor
from fastnn.ops.attention import Attention, PackedAttention
from fastnn.ops.batch_norm import CAP, BatchNorm
from fastnn.ops.convert import Assign
from fastnn.ops.cross_entropy import CrossEntropy, LinearCrossEntropy
from fastnn.ops.dropout import Dropout
from fastnn.ops.feed_forward import FeedForward
from fastnn.ops.layer_norm import LayerNorm, ResidualLayerNorm
from fastnn.ops.matmul import Linear, LinearActivation
from fastnn.ops.pointwise import Add, Gelu, GeluTanh, Hardtanh, Relu, Silu
from fastnn.ops.pool import MaxPool2d
from fastnn.ops.shape import Reshape, View
from fastnn.ops.twin_batch_norm import TwinBatchNorm
from fastnn.step.trace import Node, Program


class _Graph:
    """A program's nodes, with who makes and who reads each value."""

    def __init__(self, program: Program) -> None:
        self.results = set(program.outputs)
        self._index(list(program.nodes))

    def _index(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.place = {node: place for place, node in enumerate(nodes)}
        self.maker = {value: node for node in nodes for value in node.outputs}
        self.readers: dict[Any, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self.readers[value].append(node)

    def _is_private(self, value: Tensor) -> bool:
        return len(self.readers[value]) == 1 and value not in self.results

    def after(self, node: Node, *kinds: type[Op]) -> Any:
        """The only reader of `node`'s result, if it is one of `kinds`."""
        value = node.outputs[0]
        return self.readers[value][0] if self._is_private(value) and _is(self.readers[value][0], kinds) else None

    def before(self, value: Any, *kinds: type[Op]) -> Any:
        """What made `value`, if it is one of `kinds` and `value` has just one reader."""
        node = self.maker.get(value)
        return node if node and _is(node, kinds) and self._is_private(value) else None

    def merge(self, old: Sequence[Node], at: Node, *new: Node) -> None:
        """Put `new` where `at` is and drop `old`, unless that could change a result."""
        places = [self.place[node] for node in old]
        between = [node for node in self.nodes[min(places) : max(places)] if node not in old]
        statistics = {node.inputs[3] for node in old if isinstance(node.op, BatchNorm)} - {None}
        makers = [self.maker.get(value) for node in new for value in node.inputs]
        if (
            len({(node.grad_enabled, node.half) for node in old}) > 1
            or any(isinstance(node.op, Assign) or not statistics.isdisjoint(node.inputs) for node in between)
            or any(maker and self.place[maker] > self.place[at] for maker in makers)
        ):
            return
        self._index([each for node in self.nodes for each in (new if node is at else [] if node in old else [node])])

    def drop_unread_views(self) -> None:
        read, nodes = set(self.results), []
        for node in reversed(self.nodes):
            if not isinstance(node.op, View) or node.outputs[0] in read:
                read.update(node.inputs)
                nodes.append(node)
        self._index(nodes[::-1])


def _is(node: Node, kinds: Sequence[type[Op]]) -> bool:
    return type(node.op) in kinds


def _adds_equals(node: Node) -> bool:
    """No number, broadcast or promotion is involved."""
    total = node.outputs[0]
    return all(isinstance(x, Tensor) and (x.shape, x.dtype) == (total.shape, total.dtype) for x in node.inputs)


def _is_relu6(clip: Node) -> bool:
    return [bound for bound in clip.inputs if not isinstance(bound, Tensor)] == [0, CAP]


def _batch_norm(graph: _Graph, norm: Any) -> None:
    """BatchNorm, then ReLU6, or a residual sum and ReLU, or ReLU and max-pool in either order."""
    if (clip := graph.after(norm, Hardtanh)) and _is_relu6(clip):
        op = replace(norm.op.fused(relu=True), capped=True)
        graph.merge([norm, clip], clip, replace(clip, op=op, inputs=norm.inputs))
        return
    chain, residual = [norm], []
    if (add := graph.after(norm, Add)) and _adds_equals(add):
        chain.append(add)
        residual = [value for value in add.inputs if value is not norm.outputs[0]]
    followers: dict[type[Op], Any] = {Relu: None} if residual else {Relu: None, MaxPool2d: None}
    while node := graph.after(chain[-1], *(kind for kind, found in followers.items() if not found)):
        followers[type(node.op)] = node
        chain.append(node)
    if len(chain) > 1:
        pool = followers.get(MaxPool2d)
        op = norm.op.fused(bool(residual), bool(followers[Relu]), pool and pool.op.window)
        twin = graph.before(residual[0], BatchNorm) if residual else None
        if twin and graph.place[twin] > graph.place[norm]:  # in their order, since they may share statistics
            chain, op, residual = [twin, *chain], TwinBatchNorm(op, twin.op), twin.inputs
        graph.merge(chain, chain[-1], replace(chain[-1], op=op, inputs=[*norm.inputs, *residual]))


def _residual_layer_norm(graph: _Graph, norm: Any) -> None:
    """A linear layer's bias, dropout, a residual sum, then LayerNorm."""
    add = graph.maker.get(norm.inputs[0])
    if not add or not _is(add, [Add]) or not _adds_equals(add):
        return
    x, branch = add.inputs
    if graph.before(x, Dropout, Linear) and not graph.before(branch, Dropout, Linear):
        x, branch = branch, x
    old, new, branch_bias = [add, norm], [], None
    dropout = graph.before(branch, Dropout)
    if dropout and dropout.op.leading_axes is None:
        old.append(dropout)
        branch = dropout.inputs[0]
    else:
        dropout = None
    if (linear := graph.before(branch, Linear)) and linear.inputs[2] is not None:
        old.append(linear)
        new.append(replace(linear, inputs=[*linear.inputs[:2], None]))
        branch_bias = linear.inputs[2]
    op = ResidualLayerNorm(norm.op, dropout and dropout.op)
    inputs = [x, *norm.inputs[1:], branch_bias, branch]
    graph.merge(old, add, *new, replace(add, op=op, inputs=inputs, outputs=[*norm.outputs, *add.outputs]))


def _linear_activation(graph: _Graph, linear: Node) -> None:
    if node := graph.after(linear, Relu, GeluTanh, Gelu, Silu):
        graph.merge([linear, node], node, replace(node, op=LinearActivation(node.op), inputs=linear.inputs))


def _feed_forward(graph: _Graph, first: Any) -> None:
    if (second := graph.after(first, Linear)) and second.inputs[0] is first.outputs[0]:
        fused = replace(second, op=FeedForward(first.op.activation), inputs=[*first.inputs, *second.inputs[1:]])
        graph.merge([first, second], second, fused)


def _linear_cross_entropy(graph: _Graph, loss: Any) -> None:
    chain, (logits, targets) = [loss], loss.inputs
    while (reshape := graph.before(logits, Reshape)) and reshape.inputs[0].shape[-1:] == logits.shape[-1:]:
        chain.append(reshape)
        logits = reshape.inputs[0]
    if linear := graph.before(logits, Linear):
        fused = replace(loss, op=LinearCrossEntropy(loss.op), inputs=[*linear.inputs, targets])
        graph.merge([linear, *chain], loss, fused)


def _packed_attention(graph: _Graph, attention: Any) -> None:
    """Attention whose q, k and v are the three parts of one projection, however the model cut them out."""
    if len(attention.inputs) > 4:
        return
    *parts, mask = attention.inputs
    op = PackedAttention(attention.op, parts[0].shape[1], parts[1].shape[1])
    width = (op.heads + 2 * op.key_heads) * parts[0].shape[3]
    shape = (parts[0].shape[0], parts[0].shape[2], width)
    probe = np.empty(shape, np.uint8)  # never touched: its views only tell where they point
    sources, views = set(), []
    for value, expected in zip(parts, op.unpack(probe), strict=True):
        chain: list[Any] = []
        while value.shape != shape and (node := graph.maker.get(value)) and isinstance(node.op, View):
            chain.insert(0, node)
            value = node.inputs[0]
        if value.shape != shape or not _leads_to(probe, [node.op for node in chain], expected):
            return
        sources.add(value)
        views += chain
    if len(sources) == 1 and all(node.grad_enabled == attention.grad_enabled for node in views):
        graph.merge([attention], attention, replace(attention, op=op, inputs=[sources.pop(), mask]))


def _leads_to(array: np.ndarray, views: Sequence[View], expected: np.ndarray) -> bool:
    def layout(view: np.ndarray) -> tuple[Any, ...]:
        strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
        return view.ctypes.data, view.shape, strides

    try:
        for op in views:
            array = op.view(array)
    except ValueError:  # a reshape that would copy
        return False
    return layout(array) == layout(expected)


_RULES: dict[type[Op], Any] = {
    BatchNorm: _batch_norm,
    LayerNorm: _residual_layer_norm,
    Linear: _linear_activation,
    CrossEntropy: _linear_cross_entropy,
    Attention: _packed_attention,
}


def fuse(program: Program) -> Program:
    graph = _Graph(program)
    for node in program.nodes:
        if node in graph.place and type(node.op) in _RULES:
            _RULES[type(node.op)](graph, node)
    for node in list(graph.nodes):  # last, so that the other rules have had their pick of the second layers
        if type(node.op) is LinearActivation:
            _feed_forward(graph, node)
    graph.drop_unread_views()
    return Program(program.inputs, graph.nodes, program.outputs)


def count_fusions(program: Program) -> dict[str, int]:
    return dict(Counter(node.op.name for node in program.nodes if isinstance(node.op, FusedOp)))
