import ctypes
from typing import Any

from fastnn.core import arrays
from fastnn.core.backend import Shape
from fastnn.cuda.launch import launch_flat, vector_width
from fastnn.cuda.ops.window import count_cells, count_pixels, sizes_for, sliding
from fastnn.ops import pool
from fastnn.ops.window import Pair, Window


class Spans(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int32) for name in ("inputs", "outputs", "size", "stride", "padding", "count_padding")
    )


def _for_each_pixel(kernel: str, template: list[Any], source: Any, out: Any, *arguments: Any) -> None:
    channels, pixels = out.shape[3], count_pixels(*out.shape[:3])
    vector = vector_width(channels, source)
    launch_flat(f"pool.{kernel}", [out.dtype, vector, *template], out.size // vector, *arguments, pixels, channels)


@pool.max_pool.cuda
def max_pool(images: Any, window: Window) -> tuple[Any, Any]:
    sizes = sizes_for(window, images.shape)
    out = arrays.empty(images, (len(images), sizes.out_height, sizes.out_width, images.shape[3]))
    winners = arrays.empty(out, out.shape, pool.winner_dtype(window))
    _for_each_pixel("max_pool", [sliding(window), winners.dtype], images, out, images, out, winners, sizes)
    return out, winners


@pool.max_unpool.cuda
def max_unpool(g: Any, winners: Any, window: Window, shape: Shape) -> Any:
    out = arrays.empty(g, shape)
    cells, vector = count_cells(window, shape), vector_width(shape[3], g)
    template = [g.dtype, vector, sliding(window), winners.dtype]
    arguments = (g, winners, out, sizes_for(window, shape), cells, shape[3])
    launch_flat("pool.max_unpool", template, cells * shape[3] // vector, *arguments)
    return out


def _axes(spans: pool.Spans, size: Pair) -> list[Spans]:
    window = spans.window
    sliding = list(zip(window.size, window.stride, window.padding, strict=True)) if window else [(0, 0, 0)] * 2
    return [Spans(size[axis], spans.output[axis], *sliding[axis], spans.count_padding) for axis in (0, 1)]


@pool.average_pool.cuda
def average_pool(images: Any, spans: pool.Spans) -> Any:
    out = arrays.empty(images, (len(images), *spans.output, images.shape[3]))
    _for_each_pixel("average_pool", [], images, out, images, out, *_axes(spans, images.shape[1:3]))
    return out


@pool.average_unpool.cuda
def average_unpool(g: Any, spans: pool.Spans, size: Pair) -> Any:
    out = arrays.empty(g, (len(g), *size, g.shape[3]))
    _for_each_pixel("average_unpool", [], g, out, g, out, *_axes(spans, size))
    return out
