"""Dropout, of elements, channels or whole samples."""

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.arguments import optional_batch, refuse, written_back
from fastnn.ops.dropout import dropout_op


def _dropped(input: Tensor, p: float, training: bool, inplace: bool, leading_axes: int | None) -> Tensor:
    op = dropout_op(p, training, leading_axes)
    return written_back(input, apply(op, input), inplace) if op else input


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _dropped(input, p, training, inplace, None)


@optional_batch(3)
def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels."""
    return dropout2d(input, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels."""
    if input.ndim < 3:
        raise ShapeError(f"dropout2d needs shape (N, C, ...), and got {input.shape}")
    return _dropped(input, p, training, inplace, 2)


@optional_batch(5)
def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels."""
    return dropout2d(input, p, training, inplace)


def stochastic_depth(input: Tensor, p: float, mode: str = "row", training: bool = True) -> Tensor:
    """Drop whole samples of a residual branch."""
    refuse("stochastic_depth", mode=mode != "row")
    return _dropped(input, p, training, False, 1)
