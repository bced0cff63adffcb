from dataclasses import dataclass
from typing import Literal

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.backend import A, Array, Shape
from fastnn.core.modes import modes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.dnn import ConvolutionDescriptor, Layout
from fastnn.cuda.launch import THREADS, aligned, blocks_for, launch, vector_width
from fastnn.cuda.ops import fused_gemm, gemm_costs, split_gemm
from fastnn.cuda.ops.gemm_operands import operands_of
from fastnn.cuda.ops.window import sizes_for, sliding
from fastnn.cuda.tensor_map import is_hopper
from fastnn.ops import conv
from fastnn.ops.conv import ExplicitForm, ImplicitForm
from fastnn.ops.window import Window

_ONE_PIXEL = Window((1, 1))
_SMALL_PATCH = 64  # values, up to which writing the patches out costs less than cuDNN's padding of the channels
_NARROW = 64  # channels


@conv.im2col.cuda
def im2col(images: DeviceArray, window: Window, groups: int = 1, width: int | None = None) -> DeviceArray:
    sizes, channels = sizes_for(window, images.shape), images.shape[3] // groups
    pixels, width = len(images) * sizes.out_height * sizes.out_width, width or window.taps * channels
    if window == _ONE_PIXEL and width == images.shape[3]:
        return images.reshape((1, pixels, width))
    patches = arrays.empty(images, (groups, pixels, width))
    vector = vector_width(width, images)
    share = width if channels % vector and width <= _SMALL_PATCH else vector
    template = [images.dtype, vector, sliding(window), channels, width, share]
    grid = (blocks_for(pixels * width // share), groups)
    launch("conv.im2col", template, grid, THREADS, images, patches, sizes, pixels)
    return patches


@conv.col2im.cuda
def col2im(patches: DeviceArray, window: Window, shape: Shape) -> DeviceArray:
    groups, out_pixels, width = patches.shape
    if window == _ONE_PIXEL and groups == 1 and width == shape[3]:
        return patches.reshape(shape)
    images, channels = arrays.empty(patches, shape), shape[3] // groups
    vector = min(vector_width(channels, patches), vector_width(width))
    pixels = shape[0] * shape[1] * shape[2]
    template = [patches.dtype, vector, sliding(window), channels, width]
    grid = (blocks_for(pixels * channels // vector), groups)
    launch("conv.col2im", template, grid, THREADS, patches, images, sizes_for(window, shape), pixels, out_pixels)
    return images


def _in_cudnn(
    direction: Literal["forward", "images", "filters"], a: DeviceArray, b: DeviceArray, window: Window, shape: Shape
) -> DeviceArray:
    operands = [aligned(a), aligned(b), arrays.empty(a, shape)]
    tf32 = modes.tf32 and a.dtype == dtypes.float32
    launchable = ConvolutionDescriptor(tuple(map(_layout, operands)), modes.deterministic, direction, window, tf32)
    a.backend.execute(launchable, [each.pointer for each in operands], operands)
    return operands[2]


@conv.convolve.cuda
def convolve(images: DeviceArray, filters: DeviceArray, form: ExplicitForm) -> DeviceArray:
    images, filters = aligned(images), aligned(filters)
    shape = (len(images), *form.window.output_size(images.shape[1:3]), len(filters))
    operands = {"images": images, "filters": filters, "form": form}
    if (gemm := operands_of(conv.convolve, operands, 1)) and gemm.frames:
        return fused_gemm.without_loops(conv.convolve, operands, arrays.empty(images, shape))
    return _in_cudnn("forward", images, filters, form.window, shape)


@conv.convolve_to_images.cuda
def convolve_to_images(g: DeviceArray, filters: DeviceArray, form: ExplicitForm, shape: Shape) -> DeviceArray:
    g, filters = aligned(g), aligned(filters)
    operands = {"g": g, "filters": filters, "form": form, "shape": shape}
    gemm = operands_of(conv.convolve_to_images, operands, 1) if is_hopper(g) else None
    if gemm and gemm_costs.beats_cudnn_gradient(gemm):
        return fused_gemm.without_loops(conv.convolve_to_images, operands, arrays.empty(g, shape))
    return _in_cudnn("images", g, filters, form.window, shape)


@conv.convolve_to_filters.cuda
def convolve_to_filters(g: DeviceArray, images: DeviceArray, form: ExplicitForm, shape: Shape) -> DeviceArray:
    g, images = aligned(g), aligned(images)
    if form.groups == 1 and (split := split_gemm.split_for(g, images, form.window)):
        return split_gemm.filter_gradient(g, images, form.window, shape, split)
    return _in_cudnn("filters", images, g, form.window, shape)[None]


def _layout(array: DeviceArray) -> Layout:
    count, height, width, channels = array.shape
    return Layout(
        (count, channels, height, width), (height * width * channels, 1, width * channels, channels), array.dtype
    )


@dataclass(frozen=True)
class StemForm(ExplicitForm):
    """A strided convolution over a few channels, such as ResNet's first.

    Each stride × stride block of pixels becomes one pixel with that many times the channels, in the images
    and in the filters. What is left has stride 1, and enough channels for the tensor cores.
    """

    @property
    def _inner(self) -> ImplicitForm:
        height, width = map(blocks_for, self.window.size, self.window.stride)
        return ImplicitForm(Window((height, width)), 1, 0)

    def _blocks(self, padding: tuple[int, int] = (0, 0)) -> Window:
        return Window(self.window.stride, self.window.stride, padding)

    def _deepened(self, images: Array, blocks: Window) -> Array:
        depth = arrays.round_up(blocks.taps * images.shape[3], 8)
        return conv.im2col(images, blocks, 1, depth).reshape(
            (len(images), *blocks.output_size(images.shape[1:3]), depth)
        )

    def _whole_blocks(self, filters: Shape) -> Shape:
        return (filters[0], *map(arrays.round_up, self.window.size, self.window.stride), filters[3])

    def forward(self, images: Array, filters: Array) -> tuple[Array, Array]:
        padding = self.window.padding
        whole = tuple(map(arrays.round_up, images.shape[1:3], self.window.stride))
        blocks = self._blocks(padding)
        output = self.window.output_size(images.shape[1:3])
        if whole != images.shape[1:3] or self._inner.window.output_size(blocks.output_size(whole)) != output:
            return ImplicitForm(self.window, 1, 0).forward(images, filters)
        grown = arrays.padded(filters, self._whole_blocks(filters.shape))
        return self._inner.forward(self._deepened(images, blocks), self._deepened(grown, self._blocks()))

    def image_gradient(self, g: A, filters: A, shape: Shape) -> A:
        return ImplicitForm(self.window, 1, 0).image_gradient(g, filters, shape)

    def filter_gradient(self, g: Array, kept: Array, out: Destination) -> None:
        shape = out.array.shape
        if kept.shape[3] == shape[3]:  # forward found that the blocks do not fit these images
            return ImplicitForm(self.window, 1, 0).filter_gradient(g, kept, out)
        deep = arrays.empty(g, (shape[0], *self._inner.window.size, kept.shape[3]), dtypes.float32)
        self._inner.filter_gradient(g, kept, Destination(deep))
        grown = conv.col2im(deep.reshape((1, -1, kept.shape[3])), self._blocks(), self._whole_blocks(shape))
        arrays.store(out, grown[:, : shape[1], : shape[2]])
        return None


@dataclass(frozen=True)
class OnePixelForm(ExplicitForm):
    """A 1×1 convolution is a plain GEMM, on the pixels that its stride picks."""

    def filter_gradient(self, g: Array, kept: Array, out: Destination) -> None:
        pixels = conv.im2col(kept, self.window)[0]
        arrays.gemm(arrays.as_matrix(g).T, pixels, out=out.viewed(lambda filters: filters[:, 0, 0]))


@dataclass(frozen=True)
class StridedPixelForm(ImplicitForm):
    """A strided 1×1 convolution reads its pixels where they lie. The images' gradient is a GEMM, spread out."""

    def image_gradient(self, g: A, filters: A, shape: Shape) -> A:
        return ExplicitForm.image_gradient(self, g, filters, shape)


@conv.fastest_form.cuda
def fastest_form(filters: DeviceArray, window: Window, groups: int) -> ExplicitForm:
    channels, half = filters.shape[3], filters.dtype in dtypes.HALVES
    stem = groups == 1 and channels % 8 != 0
    if (
        filters.dtype == dtypes.float64
        or (groups > 1 and channels == 1)  # cuDNN before 9.24 can get depthwise convolutions wrong
        or (stem and (window.taps * channels <= _SMALL_PATCH or window.size == window.stride))
    ):
        return ExplicitForm(window, groups)
    if groups == 1 and window.taps == 1:
        picks_pixels = (
            half and not stem and len(filters) % 8 == 0 and window.stride != (1, 1) and not any(window.padding)
        )
        return StridedPixelForm(window, groups) if picks_pixels else OnePixelForm(window, groups)
    if stem and half and channels <= 4 and window.stride == (2, 2) and window.dilation == (1, 1):
        return StemForm(window, groups)
    return ImplicitForm(window, groups, _NARROW if groups == 1 and not stem else 0)
