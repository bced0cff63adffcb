"""Transposed convolution: a convolution's three GEMMs, with forward and backward changing places."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastnn.core import arrays
from fastnn.core.arrays import Destination, channels_first, channels_last
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Shaped
from fastnn.core.cases import Case, image
from fastnn.core.op import Op, Spec, register
from fastnn.ops.conv import convolution_form
from fastnn.ops.matmul import require_same_floats
from fastnn.ops.window import Pair, Window


@register
@dataclass(frozen=True)
class ConvTranspose2d(Op):
    """The weight is (in, out / groups, height, width)."""

    name = "conv_transpose2d"
    autocast = True
    window: Window
    groups: int = 1
    output_padding: Pair = (0, 0)

    def infer(self, x: Shaped, weight: Shaped, bias: Shaped | None) -> Spec:
        require_same_floats(self, x, weight, bias)
        window, channels = self.window, weight.shape[1] * self.groups
        self.require(
            x.ndim == 4 and x.shape[1] == weight.shape[0] and x.shape[1] % self.groups == 0,
            f"images of shape {x.shape} do not fit a weight of shape {weight.shape} in {self.groups} group(s)",
        )
        self.require(bias is None or bias.shape == (channels,), f"the bias must be {(channels,)}")
        self.require(
            all(0 <= extra < step for extra, step in zip(self.output_padding, window.stride, strict=True)),
            f"output_padding {self.output_padding} must be smaller than the stride {window.stride}",
        )
        size = [
            (x.shape[2 + axis] - 1) * window.stride[axis]
            + (window.size[axis] - 1) * window.dilation[axis]
            + (1 + self.output_padding[axis] - 2 * window.padding[axis])
            for axis in (0, 1)
        ]
        self.require(min(size) > 0, f"padding {window.padding} leaves nothing of images of shape {x.shape}")
        return Spec((x.shape[0], channels, *size), x.dtype)

    def forward(self, ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
        images, filters = channels_last(x), channels_last(weight)
        count, channels, *size = self.infer(x, weight, bias).shape
        form = convolution_form(filters, self.window, self.groups)
        result = form.image_gradient(images, filters, (count, *size, channels))
        if bias is not None:
            arrays.store(Destination(result, add=True), bias)
        ctx.save(form, images, filters)
        return channels_first(result)

    def backward(self, ctx: Context, g: Array) -> Array:
        form, images, filters = ctx.saved
        g = channels_last(g)
        grad_x, kept = form.forward(g, filters)
        ctx.sum_into(2, arrays.as_matrix(g))
        if ctx.needs[1]:
            with ctx.gradient_of(1, channels_first(images), kept) as out:
                form.filter_gradient(images, kept, out.viewed(lambda array: array.transpose(0, 2, 3, 1)))
        return channels_first(grad_x)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(
            cls(Window((3, 3), (2, 2), (1, 1)), 1, (1, 0)), image(1, 8, 2, 3), image(8, 8, 3, 3, scale=0.2), (8,)
        )
        yield Case(cls(Window((2, 3), (1, 2), (0, 1), (2, 1)), 2), (2, 4, 3, 2), (4, 3, 2, 3), None)
