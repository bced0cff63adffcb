"""The arithmetic that a recorded step needs, counted from shapes: the same figure for every engine.

Only GEMMs, convolutions and attention count. Padding and recomputation do not, nor does the half of
causal attention that is masked.
"""

import math

from fastnn.core.modes import using
from fastnn.core.op import FusedOp
from fastnn.ops.attention import Attention
from fastnn.ops.conv import Conv2d
from fastnn.ops.conv_transpose import ConvTranspose2d
from fastnn.ops.matmul import AddMatmul, Linear, Matmul
from fastnn.ops.recurrent import Recurrent
from fastnn.step.trace import Node, Program, trace


def training_flops(program: Program) -> int:
    """Forward and backward."""
    return sum(map(_node_flops, program.nodes))


def _node_flops(node: Node) -> int:
    op, factors, result = node.op, node.inputs[:2], node.outputs[0]
    if isinstance(op, FusedOp):
        with using(grad_enabled=node.grad_enabled, half=node.half):
            return training_flops(trace(lambda: op.plain(*node.inputs)))
    if isinstance(op, Attention):
        return (2 if op.causal else 4) * result.numel() * factors[1].shape[2] * (3 if result.requires_grad else 1)
    if isinstance(op, Linear):
        multiply_adds = factors[0].numel() * factors[1].shape[0]
    elif isinstance(op, Conv2d):
        multiply_adds = result.numel() * math.prod(factors[1].shape[1:])
    elif isinstance(op, ConvTranspose2d):
        multiply_adds = factors[0].numel() * math.prod(factors[1].shape[1:])
    elif isinstance(op, Recurrent):
        multiply_adds = factors[0].numel() * factors[1].shape[1]
    elif isinstance(op, Matmul | AddMatmul):
        factors = node.inputs[-2:]
        multiply_adds = result.numel() * factors[0].shape[-1]
    else:
        return 0
    return 2 * multiply_adds * (1 + sum(node.grad_enabled and factor.requires_grad for factor in factors))
