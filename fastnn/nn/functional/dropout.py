"""Dropout."""

from fastnn.core.tensor import Tensor, apply
from fastnn.nn.arguments import refuse
from fastnn.ops.dropout import dropout_op


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    refuse("dropout", inplace=inplace)
    op = dropout_op(p, training)
    return apply(op, input) if op else input
