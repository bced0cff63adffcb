"""Convolution as im2col and a GEMM, explicit (our kernels) or implicit (inside cuDNN's)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, channels_first, channels_last, gemm
from fastnn.core.autograd import Context
from fastnn.core.backend import A, Array, Kernel, Shape
from fastnn.core.blocks import blocks
from fastnn.core.cases import Case, image
from fastnn.core.modes import modes
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats
from fastnn.ops.window import Pair, Window

_LONG_RUN = 16  # elements that NumPy must copy at a time to be quick
_BLOCK_PATCHES = 1 << 18  # elements
_BLOCK_PIXELS = 1536  # with fewer, the time goes to packing the filters, and to Python


@Kernel
def im2col(images: np.ndarray, window: Window, groups: int = 1, width: int | None = None) -> np.ndarray:
    """Channels-last images as (groups, output pixels, taps × channels of a group), zero-padded to `width`."""
    count, channels = len(images), images.shape[3] // groups
    output = window.output_size(images.shape[1:3])
    view = window.patches(window.pad(images)).reshape(count, *output, *window.size, groups, channels)
    pixels, taps = count * output[0] * output[1], window.taps * channels
    if channels * (window.size[1] if groups == 1 else 1) >= _LONG_RUN:
        patches = view.transpose(5, 0, 1, 2, 3, 4, 6).copy().reshape(groups, pixels, taps)
    else:  # the copy runs along image rows instead, and BLAS reads the result transposed
        patches = view.transpose(5, 3, 4, 6, 0, 1, 2).copy().reshape(groups, taps, pixels).swapaxes(1, 2)
    return arrays.padded(patches, (*patches.shape[:2], width or patches.shape[2]))


@Kernel
def col2im(patches: np.ndarray, window: Window, shape: Shape) -> np.ndarray:
    """The transpose of `im2col`: add the patches up into channels-last images of `shape`."""
    groups, channels = len(patches), shape[3] // len(patches)
    output = window.output_size(shape[1:3])
    taps = patches[..., : window.taps * channels].reshape(groups, shape[0], *output, window.taps, channels)
    framed = window.frame(shape, patches.dtype)
    for tap, pixels in enumerate(window.tap_views(framed)):
        pixels += np.moveaxis(taps[..., tap, :], 0, 3).reshape(pixels.shape)
    return np.ascontiguousarray(window.unpad(framed))


def _patch_width(values: int, like: Array) -> int:
    """Tensor cores want it in multiples of 8."""
    return arrays.round_up(values, 8 if like.dtype in dtypes.HALVES else 1)


@dataclass(frozen=True)
class ExplicitForm:
    """The three GEMMs of a convolution. Images are (N, H, W, C), and filters (out, H, W, in / groups)."""

    window: Window
    groups: int

    def filter_rows(self, filters: A) -> A:
        """(groups, filters of a group, patch width)."""
        rows = filters.reshape((self.groups, filters.shape[0] // self.groups, -1))
        return arrays.padded(rows, (*rows.shape[:2], _patch_width(rows.shape[2], filters)))

    def by_group(self, images: A) -> A:
        return images.reshape((-1, self.groups, images.shape[3] // self.groups)).swapaxes(0, 1)

    def forward(self, images: Array, filters: Array) -> tuple[Array, Array]:
        """The result, and what `filter_gradient` needs. Patches take more memory than they save time."""
        rows = self.filter_rows(filters)
        patches = im2col(images, self.window, self.groups, rows.shape[2])
        output = self.window.output_size(images.shape[1:3])
        result = arrays.empty(images, (images.shape[0], *output, filters.shape[0]))
        gemm(patches, rows.swapaxes(1, 2), out=Destination(self.by_group(result)))
        return result, images

    def image_gradient(self, g: A, filters: A, shape: Shape) -> A:
        return col2im(gemm(self.by_group(g), self.filter_rows(filters)), self.window, shape)

    def filter_gradient(self, g: Array, kept: Array, out: Destination) -> None:
        shape = out.array.shape
        patches = im2col(kept, self.window, self.groups, _patch_width(math.prod(shape[1:]), g))
        rows = arrays.empty(out.array, (self.groups, shape[0] // self.groups, patches.shape[2]))
        gemm(self.by_group(g).swapaxes(1, 2), patches, out=Destination(rows))
        unpadded = rows[..., : shape[1] * shape[2] * shape[3]]
        arrays.store(out, arrays.reshape(unpadded, shape))


def _image_runs(results: np.ndarray, window: Window, channels: int) -> Iterator[slice]:
    """The CPU takes a few images at a time, so that their patches never leave the cache, and are never kept."""
    pixels = max(_BLOCK_PIXELS, _BLOCK_PATCHES // max(1, window.taps * channels + results.shape[3]))
    return blocks(len(results), math.prod(results.shape[1:3]), pixels)


@Kernel
def convolve(images: np.ndarray, filters: np.ndarray, form: ExplicitForm) -> np.ndarray:
    columns = np.ascontiguousarray(form.filter_rows(filters).swapaxes(1, 2))
    result = np.empty((len(images), *form.window.output_size(images.shape[1:3]), len(filters)), images.dtype)
    for part in _image_runs(result, form.window, images.shape[3]):
        gemm(im2col(images[part], form.window, form.groups), columns, out=Destination(form.by_group(result[part])))
    return result


@Kernel
def convolve_to_images(g: np.ndarray, filters: np.ndarray, form: ExplicitForm, shape: Shape) -> np.ndarray:
    result = np.empty(shape, g.dtype)
    for part in _image_runs(g, form.window, shape[3]):
        result[part] = ExplicitForm.image_gradient(form, g[part], filters, result[part].shape)
    return result


convolve.is_gemm = convolve_to_images.is_gemm = True


@Kernel
def convolve_to_filters(g: np.ndarray, images: np.ndarray, form: ExplicitForm, shape: Shape) -> np.ndarray:
    """(parts, *shape): terms that add up to the filters' gradient."""
    total = Destination(np.zeros((form.groups, shape[0] // form.groups, math.prod(shape[1:])), g.dtype), add=True)
    for part in _image_runs(g, form.window, images.shape[3]):
        gemm(form.by_group(g[part]).swapaxes(1, 2), im2col(images[part], form.window, form.groups), out=total)
    return total.array.reshape((1, *shape))


@dataclass(frozen=True)
class ImplicitForm(ExplicitForm):
    """The patches are never whole in memory. For images of up to `mirrored_channels`, the gradient is a convolution
    too, with the filters turned round: there the forward kernels are faster."""

    mirrored_channels: float = math.inf

    def forward(self, images: Array, filters: Array) -> tuple[Array, Array]:
        return convolve(images, filters, self), images

    def image_gradient(self, g: A, filters: A, shape: Shape) -> A:
        mirrored = self.window.mirrored()
        if not mirrored or shape[3] > self.mirrored_channels:
            return convolve_to_images(g, filters, self, shape)
        grouped = filters.reshape((self.groups, -1, *filters.shape[1:]))
        turned = arrays.contiguous(grouped[:, :, ::-1, ::-1].transpose(0, 4, 2, 3, 1))
        return convolve(g, turned.reshape((shape[3], *turned.shape[2:])), replace(self, window=mirrored))

    def filter_gradient(self, g: Array, kept: Array, out: Destination) -> None:
        parts = convolve_to_filters(g, kept, self, out.array.shape)
        if len(parts) == 1:
            arrays.store(out, parts[0])
        else:
            arrays.reduce(parts, "sum", (0,), out)


@Kernel
def fastest_form(filters: np.ndarray, window: Window, groups: int) -> ExplicitForm:
    """The device's best way to convolve: an object with the methods of `ExplicitForm`."""
    return ImplicitForm(window, groups)


def convolution_form(filters: Array, window: Window, groups: int) -> ExplicitForm:
    return ExplicitForm(window, groups) if modes.explicit_convolution else fastest_form(filters, window, groups)


@register
@dataclass(frozen=True)
class Conv2d(Op):
    name = "conv2d"
    autocast = True
    window: Window
    groups: int = 1

    def infer(self, x: Spec, weight: Spec, bias: Spec | None) -> Spec:
        require_same_floats(self, x, weight, bias)
        self.require(x.ndim == 4, f"it needs images (N, C, H, W), and got shape {x.shape}")
        self.require(
            weight.shape[2:] == self.window.size
            and x.shape[1] == weight.shape[1] * self.groups
            and weight.shape[0] % self.groups == 0,
            f"images of shape {x.shape} do not fit a weight of shape {weight.shape} in {self.groups} group(s)",
        )
        self.require(bias is None or bias.shape == weight.shape[:1], f"the bias must be {weight.shape[:1]}")
        return Spec((x.shape[0], weight.shape[0], *self.window.output_size(x.shape[2:])), x.dtype)

    def forward(self, ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
        images, filters = channels_last(x), channels_last(weight)
        form = convolution_form(filters, self.window, self.groups)
        result, kept = form.forward(images, filters)
        if bias is not None:
            arrays.store(Destination(result, add=True), bias)
        ctx.save(form, kept if ctx.needs[1] else None, filters, images.shape)
        return channels_first(result)

    def backward(self, ctx: Context, g: Array) -> Array | None:
        form, kept, filters, shape = ctx.saved
        g = channels_last(g)
        grad_x = channels_first(form.image_gradient(g, filters, shape)) if ctx.needs[0] else None
        ctx.sum_into(2, arrays.as_matrix(g))
        if ctx.needs[1]:
            with ctx.gradient_of(1, channels_first(g), kept) as out:
                form.filter_gradient(g, kept, out.viewed(lambda array: array.transpose(0, 2, 3, 1)))
        return grad_x

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((3, 3), padding=(1, 1))), image(2, 8, 4, 5), image(8, 8, 3, 3, scale=0.2), (8,))
        yield Case(cls(Window((3, 2), (2, 1), (2, 0), (1, 2))), (2, 3, 5, 6), (4, 3, 3, 2), None)
        yield Case(cls(Window((1, 1), (2, 2))), image(2, 16, 4, 4), image(8, 16, 1, 1), None)
        yield Case(cls(Window((1, 1))), image(2, 8, 3, 4), image(16, 8, 1, 1), None)
        yield Case(cls(Window((7, 7), (2, 2), (3, 3))), image(1, 3, 8, 10), image(8, 3, 7, 7, scale=0.1), None)
        yield Case(cls(Window((3, 3), padding=(1, 1)), 2), image(1, 16, 3, 3), image(16, 8, 3, 3), None)
        yield Case(cls(Window((3, 3), (2, 2), (1, 1)), 8), image(2, 8, 5, 5), image(8, 1, 3, 3), (8,))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(Window((3, 3), padding=(1, 1))), image(512, 64, 32, 32), image(64, 64, 3, 3), None)


def _unfolded(x: Array, window: Window) -> Array:
    count, channels = x.shape[:2]
    patches = im2col(channels_last(x), window).reshape((count, -1, window.taps, channels))
    return arrays.reshape(patches.transpose(0, 3, 2, 1), (count, channels * window.taps, patches.shape[1]))


def _folded(columns: Array, window: Window, size: Shape) -> Array:
    count, channels = columns.shape[0], columns.shape[1] // window.taps
    split = arrays.reshape(columns, (count, channels, window.taps, columns.shape[2]))
    patches = arrays.contiguous(split.transpose(0, 3, 2, 1)).reshape((1, -1, window.taps * channels))
    return channels_first(col2im(patches, window, (count, *size, channels)))


_WINDOWS = [Window((2, 2)), Window((3, 2), (2, 1), (1, 2), (1, 2))]


@register
@dataclass(frozen=True)
class Unfold(Op):
    name = "unfold"
    window: Window

    def infer(self, x: Spec) -> Spec:
        require_same_floats(self, x)
        self.require(x.ndim == 4, f"it needs images (N, C, H, W), and got shape {x.shape}")
        height, width = self.window.output_size(x.shape[2:])
        return Spec((x.shape[0], x.shape[1] * self.window.taps, height * width), x.dtype)

    def forward(self, ctx: Context, x: Array) -> Array:
        return _unfolded(x, self.window)

    def backward(self, ctx: Context, g: Array) -> Array:
        return _folded(g, self.window, ctx.inputs[0].shape[2:])

    @classmethod
    def cases(cls) -> Iterator[Case]:
        return (Case(cls(window), image(2, 3, 4, 5)) for window in _WINDOWS)


@register
@dataclass(frozen=True)
class Fold(Op):
    name = "fold"
    window: Window
    size: Pair

    def infer(self, columns: Spec) -> Spec:
        require_same_floats(self, columns)
        height, width = self.window.output_size(self.size)
        self.require(
            columns.ndim == 3 and columns.shape[1] % self.window.taps == 0 and columns.shape[2] == height * width,
            f"it needs shape (N, C × {self.window.taps}, {height * width}), and got {columns.shape}",
        )
        return Spec((columns.shape[0], columns.shape[1] // self.window.taps, *self.size), columns.dtype)

    def forward(self, ctx: Context, columns: Array) -> Array:
        return _folded(columns, self.window, self.size)

    def backward(self, ctx: Context, g: Array) -> Array:
        return _unfolded(g, self.window)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for window in _WINDOWS:
            height, width = window.output_size((4, 5))
            yield Case(cls(window, (4, 5)), (2, 2 * window.taps, height * width))
