"""The few rewrites that must come before autograd, because they change what backward computes.

All fusion of pointwise work and reductions is the compiler's. Models stay plain layers, and checkpoints see no change.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastnn.compiler import memory
from fastnn.core import dtypes
from fastnn.core.arrays import is_scalar
from fastnn.core.backend import Array
from fastnn.core.expression import Expr, argument, from_expr
from fastnn.core.op import FusedOp, Op
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.batch_norm import BatchNorm
from fastnn.ops.conv import Conv2d
from fastnn.ops.convert import Cast
from fastnn.ops.cross_entropy import CrossEntropy, LinearCrossEntropy
from fastnn.ops.joined_linear import MOST_JOINED, JoinedLinear, side_by_side
from fastnn.ops.matmul import Linear, Matmul
from fastnn.ops.pointwise import Add, Pointwise, Relu
from fastnn.ops.pool import MaxPool2d
from fastnn.ops.pooled_norm import PooledNorm
from fastnn.ops.shape import Permute, Reshape
from fastnn.ops.softmax import Softmax
from fastnn.ops.window import Window
from fastnn.step.editing import OpGraph
from fastnn.step.trace import Node, Program, is_symbolic
from fastnn.step.written_attention import recognise_attention

_WORTH_STACKING = 4  # times as many inputs as weights, from which copying the weights together pays


def rewrite(program: Program, constant_buffers: bool = False) -> Program:
    """With `constant_buffers`, a buffer that the program does not write is taken to keep its values."""
    attention = functools.partial(recognise_attention, constant_buffers=constant_buffers)
    rules: list[tuple[type[Op], Callable[[OpGraph, Node], None]]] = [
        (Softmax, attention),
        (Matmul, _matmul_as_linear),
        (Linear, _added_bias),
        (Conv2d, _convolution_as_linear),
        (BatchNorm, _pooled_norm),
        (CrossEntropy, _linear_cross_entropy),
    ]
    for kind, rule in rules:  # each sees what those before it made
        if nodes := [node for node in program.nodes if type(node.op) is kind]:
            graph = OpGraph(program)
            for node in nodes:
                rule(graph, node)
            program = graph.rewritten()
    graph = OpGraph(program)
    for value, readers in graph.readers.items():
        _join_linears(graph, value, readers)
    return graph.rewritten()


def count_fusions(program: Program) -> dict[str, int]:
    return dict(Counter(node.op.name for node in program.nodes if isinstance(node.op, FusedOp)))


def _matmul_as_linear(graph: OpGraph, matmul: Node) -> None:
    """`x @ weight.T`, as a tied head is often written; and a matrix whose widths need a linear layer's padding."""
    (x, matrix), turn = matmul.inputs, graph.before(matmul.inputs[1], Permute)
    if turn and turn.op.order == (1, 0):
        graph.merge([turn, matmul], matmul, replace(matmul, op=Linear(), inputs=[x, turn.inputs[0], None]))
    elif matmul.half and matrix.ndim == 2 and any(size % 8 for size in matrix.shape):
        graph.merge_as([matmul], matmul, lambda: apply(Linear(), x, matrix.T, None))


def _added_bias(graph: OpGraph, linear: Node) -> None:
    (x, weight, own_bias), result, add = linear.inputs, linear.outputs[0], graph.after(linear, Add)
    if not add or own_bias is not None or add.outputs[0].dtype != result.dtype:
        return
    bias = next((each for each in add.inputs if each is not result), None)
    if isinstance(bias, Tensor) and (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype):
        graph.merge([linear, add], add, replace(add, op=linear.op, inputs=[x, weight, bias]))


def _pooled_norm(graph: OpGraph, norm: Any) -> None:
    """BatchNorm, then max-pool, with a ReLU before it or after."""
    chain, followers = [norm], {Relu: None, MaxPool2d: None}
    while node := graph.after(chain[-1], *(kind for kind, found in followers.items() if not found)):
        followers[type(node.op)] = node
        chain.append(node)
    if pool := followers[MaxPool2d]:
        op = PooledNorm(norm.op, bool(followers[Relu]), pool.op.window)
        graph.merge(chain, chain[-1], replace(chain[-1], op=op, inputs=norm.inputs))


def _convolution_as_linear(graph: OpGraph, conv: Node) -> None:
    """A 1×1 convolution whose widths do not suit the tensor cores: a linear layer pads them, in fused kernels."""
    x, weight, bias = conv.inputs
    if conv.op == Conv2d(Window((1, 1))) and conv.half and any(size % 8 for size in weight.shape[:2]):
        graph.merge_as(
            [conv], conv, lambda: apply(Linear(), x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        )


def _linear_cross_entropy(graph: OpGraph, loss: Any) -> None:
    """The head and the loss, with whatever is done to each logit between them, such as a cap or a temperature."""
    chain, (logits, targets), transform = [loss], loss.inputs, argument("x")
    while (node := graph.maker.get(logits)) and graph.before(logits, type(node.op)) and (step := _on_each_logit(node)):
        chain.append(node)
        transform = transform.replaced({argument("x"): step})
        (logits,) = (value for value in node.inputs if isinstance(value, Tensor))
    linear = graph.before(logits, Linear)
    if linear and dtypes.accumulator(logits.dtype) == loss.outputs[0].dtype:
        op = replace(loss.op, transform=from_expr(transform, ("x",))) if transform.operands else loss.op
        graph.merge([linear, *chain], loss, replace(loss, op=LinearCrossEntropy(op), inputs=[*linear.inputs, targets]))


def _on_each_logit(node: Node) -> Expr | None:
    """What the op makes of an element `x`, if it keeps the rows as they are."""
    tensors, op = [value for value in node.inputs if isinstance(value, Tensor)], node.op
    if len(tensors) != 1 or tensors[0].shape[-1:] != node.outputs[0].shape[-1:] or not tensors[0].is_floating_point():
        return None
    if isinstance(op, Reshape) or (isinstance(op, Cast) and op.dtype == dtypes.accumulator(tensors[0].dtype)):
        return argument("x")
    if not isinstance(op, Pointwise) or op.value.cuda or not op.is_derived:
        return None
    operands = [Expr("constant", value=value) if is_scalar(value) else argument("x") for value in node.inputs]
    return op.value.expr.replaced(dict(zip(map(argument, op.value.arguments), operands, strict=True)))


def _join_linears(graph: OpGraph, x: Tensor, readers: list[Node]) -> None:
    alike: dict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in dict.fromkeys(readers):
        stored = not any(map(is_symbolic, node.inputs[1:]))
        if type(node.op) is Linear and node.inputs[0] is x and stored and graph.is_untouched(node):
            weight = node.inputs[1]
            if len(weight) % 8 == 0 and len(graph.readers[weight]) == 1:
                alike[weight.dtype, weight.requires_grad, node.half, node.grad_enabled].append(node)
    for layers in alike.values():
        in_memory = sorted(layers, key=lambda node: memory.address_of(_as_read(node)))
        is_free = side_by_side([_as_read(node) for node in in_memory]) is not None
        is_cheap = _WORTH_STACKING * sum(node.inputs[1].numel() for node in layers) <= x.numel()
        if 1 < len(layers) <= MOST_JOINED and (is_free or is_cheap):
            ordered = in_memory if is_free else layers
            inputs = [x, *(value for node in ordered for value in node.inputs[1:])]
            joined = replace(layers[0], op=JoinedLinear(), inputs=inputs, outputs=[node.outputs[0] for node in ordered])
            graph.merge(layers, layers[0], joined)


def _as_read(linear: Node) -> Array:
    weight = linear.inputs[1]
    return weight.array if linear.half is None or weight.half_copy is None else weight.half_copy
