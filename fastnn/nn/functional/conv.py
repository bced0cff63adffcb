"""Convolution, and the two halves that it is made of."""

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.arguments import Size
from fastnn.ops.conv import Conv2d, Fold, Unfold
from fastnn.ops.window import Window, pair


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    if weight.ndim != 4:
        raise ShapeError(f"conv2d: the weight must be (out, in / groups, height, width), not {weight.shape}")
    window = Window(pair(weight.shape[2:]), pair(stride), pair(padding), pair(dilation))
    return apply(Conv2d(window, groups), input, weight, bias)


def unfold(input: Tensor, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1) -> Tensor:
    return apply(Unfold(Window(pair(kernel_size), pair(stride), pair(padding), pair(dilation))), input)


def fold(
    input: Tensor,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    window = Window(pair(kernel_size), pair(stride), pair(padding), pair(dilation))
    return apply(Fold(window, pair(output_size)), input)
