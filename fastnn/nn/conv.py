"""Convolution layers."""

import math
from typing import ClassVar

from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.nn import functional as F
from fastnn.nn.arguments import PerAxis, Size, as_row, refuse, spread
from fastnn.nn.functional.conv import padding_around
from fastnn.nn.linear import fan_in_parameter, reset_by_fan_in
from fastnn.nn.module import Module


class _Filters(Module):
    dimensions: ClassVar[int]

    def _make_filters(self, channels: tuple[int, int], kernel_size: Size, groups: int, bias_size: int | None) -> None:
        """The weight is (channels[0], channels[1] / groups, ...), and channels-last in memory, like the images."""
        if groups < 1 or channels[0] % groups or channels[1] % groups:
            raise ShapeError(f"{channels[1]} and {channels[0]} channels cannot be split into {groups} groups")
        self.kernel_size, self.groups = spread(kernel_size, self.dimensions), groups
        shape = (channels[0], channels[1] // groups, *self.kernel_size)
        self.weight = fan_in_parameter(shape, math.prod(shape[1:]), order=(0, *range(2, len(shape)), 1))
        self.bias = None if bias_size is None else fan_in_parameter((bias_size,), math.prod(shape[1:]))

    def reset_parameters(self) -> None:
        reset_by_fan_in(self.weight, self.bias)


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        if padding_mode not in ("zeros", "reflect", "replicate", "circular"):
            raise ValueError(f"padding_mode must be zeros, reflect, replicate or circular, not {padding_mode!r}")
        refuse(type(self).__name__, padding_mode=padding_mode != "zeros" and self.dimensions == 3)
        self.in_channels, self.out_channels = in_channels, out_channels
        self._make_filters((out_channels, in_channels), kernel_size, groups, out_channels if bias else None)
        self.stride, self.dilation = PerAxis.of(stride, self.dimensions), PerAxis.of(dilation, self.dimensions)
        self.padding, self.padding_mode = PerAxis.of(padding, self.dimensions), padding_mode
        self.output_padding, self.transposed = PerAxis.of(0, self.dimensions), False

    def forward(self, x: Tensor) -> Tensor:
        padding, kernel_size = self.padding, self.kernel_size
        if self.padding_mode != "zeros":
            kernel_size = as_row(kernel_size, 1) if self.dimensions == 1 else kernel_size
            amounts = padding_around(padding, kernel_size, self.stride, self.dilation)
            x, padding = F.pad(x, amounts[: 2 * self.dimensions], self.padding_mode), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.dimensions - 1]
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """With `padding="causal"`, no output sees an input to its right."""

    dimensions = 1


class Conv2d(_Conv):
    dimensions = 2


class Conv3d(_Conv):
    dimensions = 3


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
    ) -> None:
        refuse(type(self).__name__, padding_mode=padding_mode != "zeros")
        self.in_channels, self.out_channels = in_channels, out_channels
        self._make_filters((in_channels, out_channels), kernel_size, groups, out_channels if bias else None)
        self.stride, self.padding, self.output_padding, self.dilation = (
            PerAxis.of(each, self.dimensions) for each in (stride, padding, output_padding, dilation)
        )
        self.padding_mode, self.transposed = padding_mode, True

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv_transpose1d if self.dimensions == 1 else F.conv_transpose2d
        window = self.stride, self.padding, self.output_padding
        return convolve(x, self.weight, self.bias, *window, self.groups, self.dilation)


class ConvTranspose1d(_ConvTranspose):
    dimensions = 1


class ConvTranspose2d(_ConvTranspose):
    dimensions = 2


class PatchEmbedding(Module):
    """Images (N, C, H, W) as sequences (N, patches, embed_dim)."""

    def __init__(self, in_channels: int, embed_dim: int, patch_size: Size, bias: bool = True) -> None:
        self.proj = Conv2d(in_channels, embed_dim, patch_size, stride=patch_size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.proj.kernel_size
        if x.ndim != 4 or x.shape[2] % height or x.shape[3] % width:
            raise ShapeError(f"images of shape {x.shape} cannot be cut into {height}×{width} patches")
        return self.proj(x).permute(0, 2, 3, 1).flatten(1, 2)
