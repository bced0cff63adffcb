"""Convolution layers."""

from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.nn import functional as F
from fastnn.nn.arguments import Size, refuse
from fastnn.nn.linear import fan_in_parameter
from fastnn.nn.module import Module
from fastnn.ops.window import pair


class Conv2d(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        refuse("Conv2d", padding_mode=padding_mode != "zeros")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ShapeError(f"{in_channels} and {out_channels} channels cannot be split into {groups} groups")
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, pair(kernel_size)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        fan_in = shape[1] * shape[2] * shape[3]
        self.weight = fan_in_parameter(shape, fan_in, order=(0, 2, 3, 1))  # channels-last, like the images
        self.bias = fan_in_parameter((out_channels,), fan_in) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
