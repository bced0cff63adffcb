"""Convolution, and the two halves that it is made of."""

from fastnn.core.modes import modes
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.arguments import Size, as_images, as_row, optional_batch, spread
from fastnn.nn.functional.resize import pad
from fastnn.ops.conv import Conv2d, Fold, Unfold
from fastnn.ops.conv_transpose import ConvTranspose2d
from fastnn.ops.depthwise import DepthwiseConv2d
from fastnn.ops.window import Window, pair


def padding_around(padding: Size | str, kernel_size: Size, stride: Size, dilation: Size) -> tuple[int, int, int, int]:
    """Left, right, top and bottom, as `pad` takes them. `same` keeps the size, and so does `causal`, on the left."""
    if not isinstance(padding, str):
        vertical, horizontal = pair(padding)
        return horizontal, horizontal, vertical, vertical
    if padding not in ("valid", "same", "causal"):
        raise ValueError(f"padding must be a number, valid, same or (in one dimension) causal, not {padding!r}")
    if padding == "same" and pair(stride) != (1, 1):
        raise ValueError("padding 'same' needs a stride of 1: give the padding as a number")
    tall, wide = ((size - 1) * gap for size, gap in zip(pair(kernel_size), pair(dilation), strict=True))
    if padding == "causal" and tall:
        raise ValueError("padding 'causal' is for one-dimensional convolution")
    amounts = {"same": (wide // 2, wide - wide // 2, tall // 2, tall - tall // 2), "causal": (wide, 0, 0, 0)}
    return amounts.get(padding, (0, 0, 0, 0))


@optional_batch(4)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    if weight.ndim != 4:
        raise ShapeError(f"conv2d: the weight must be (out, in / groups, height, width), not {weight.shape}")
    left, right, top, bottom = padding_around(padding, weight.shape[2:], stride, dilation)
    if (left, top) != (right, bottom):
        input, left, top = pad(input, (left, right, top, bottom)), 0, 0
    window = Window(pair(weight.shape[2:]), pair(stride), (top, left), pair(dilation))
    depthwise = groups > 1 and weight.shape[1] == 1 and not modes.explicit_convolution
    if depthwise and input.shape[1:2] == (groups,) and len(weight) > groups and len(weight) % groups == 0:
        pixels = input.movedim(1, -1).repeat_interleave(len(weight) // groups, -1)  # a channel for each of its filters
        input, groups = pixels.movedim(-1, 1), len(weight)
    depthwise = depthwise and len(weight) == groups
    return apply((DepthwiseConv2d if depthwise else Conv2d)(window, groups), input, weight, bias)


@optional_batch(3)
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """With `padding="causal"`, no output sees an input to its right."""
    images, filters = as_images("conv1d", input), as_images("conv1d's weight", weight)
    padding = padding if isinstance(padding, str) else as_row(padding, 0)
    return conv2d(images, filters, bias, as_row(stride, 1), padding, as_row(dilation, 1), groups).squeeze(2)


@optional_batch(5)
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """A 2-D convolution for each output slice, with the slices under its window side by side as channels."""
    if input.ndim != 5 or weight.ndim != 5:
        raise ShapeError(
            f"conv3d needs five dimensions, and got an input of {input.shape} and a weight of {weight.shape}"
        )
    (step, *stride), (gap, *dilation), depth = spread(stride, 3), spread(dilation, 3), weight.shape[2]
    if isinstance(padding, str):
        before, after, _, _ = padding_around(padding, (1, depth), (1, step), (1, gap))
    else:
        before, *padding = spread(padding, 3)
        after = before
    volume = pad(input, (0, 0, 0, 0, before, after)) if before or after else input
    slices = volume.unfold(2, (depth - 1) * gap + 1, step)[..., ::gap].permute(0, 2, 1, 5, 3, 4)  # N, D, C, taps, H, W
    result = conv2d(slices.flatten(2, 3).flatten(0, 1), weight.flatten(1, 2), bias, stride, padding, dilation, groups)
    return result.unflatten(0, slices.shape[:2]).transpose(1, 2)


@optional_batch(4)
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    if weight.ndim != 4:
        raise ShapeError(f"conv_transpose2d: the weight must be (in, out / groups, height, width), not {weight.shape}")
    window = Window(pair(weight.shape[2:]), pair(stride), pair(padding), pair(dilation))
    return apply(ConvTranspose2d(window, groups, pair(output_padding)), input, weight, bias)


@optional_batch(3)
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    images, filters = as_images("conv_transpose1d", input), as_images("conv_transpose1d's weight", weight)
    window = as_row(stride, 1), as_row(padding, 0), as_row(output_padding, 0)
    return conv_transpose2d(images, filters, bias, *window, groups, as_row(dilation, 1)).squeeze(2)


@optional_batch(4)
def unfold(input: Tensor, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1) -> Tensor:
    return apply(Unfold(Window(pair(kernel_size), pair(stride), pair(padding), pair(dilation))), input)


@optional_batch(3)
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
