"""Pooling."""

from fastnn.core.tensor import Tensor, apply
from fastnn.nn.arguments import Size, as_images, as_row, refuse
from fastnn.ops.pool import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from fastnn.ops.window import Window, pair


def _window(kernel_size: Size, stride: Size | None, padding: Size, dilation: Size = 1) -> Window:
    return Window(pair(kernel_size), pair(kernel_size if stride is None else stride), pair(padding), pair(dilation))


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    refuse("max_pool2d", ceil_mode=ceil_mode, return_indices=return_indices)
    return apply(MaxPool2d(_window(kernel_size, stride, padding, dilation)), input)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    refuse("avg_pool2d", ceil_mode=ceil_mode, divisor_override=divisor_override is not None)
    return apply(AvgPool2d(_window(kernel_size, stride, padding), count_include_pad), input)


def adaptive_avg_pool2d(input: Tensor, output_size: Size) -> Tensor:
    return apply(AdaptiveAvgPool2d(pair(output_size)), input)


def _row_window(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Size, Size, Size]:
    return as_row(kernel_size, 1), as_row(kernel_size if stride is None else stride, 1), as_row(padding, 0)


def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    images, window = as_images("max_pool1d", input), _row_window(kernel_size, stride, padding)
    return max_pool2d(images, *window, as_row(dilation, 1), ceil_mode, return_indices).squeeze(2)


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    images, window = as_images("avg_pool1d", input), _row_window(kernel_size, stride, padding)
    return avg_pool2d(images, *window, ceil_mode, count_include_pad).squeeze(2)


def adaptive_avg_pool1d(input: Tensor, output_size: Size) -> Tensor:
    return adaptive_avg_pool2d(as_images("adaptive_avg_pool1d", input), as_row(output_size, 1)).squeeze(2)
