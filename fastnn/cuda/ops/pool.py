from fastnn.core import arrays
from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch_flat, vector_width
from fastnn.cuda.ops.window import count_cells, count_pixels, sizes_for, sliding
from fastnn.ops import pool
from fastnn.ops.window import Window


@pool.max_pool.cuda
def max_pool(images: DeviceArray, window: Window) -> tuple[DeviceArray, DeviceArray]:
    sizes = sizes_for(window, images.shape)
    out = arrays.empty(images, (len(images), sizes.out_height, sizes.out_width, images.shape[3]))
    winners = arrays.empty(out, out.shape, pool.winner_dtype(window))
    channels, vector = out.shape[3], vector_width(out.shape[3], images)
    template = [out.dtype, vector, sliding(window), winners.dtype]
    arguments = (images, out, winners, sizes, count_pixels(*out.shape[:3]), channels)
    launch_flat("pool.max_pool", template, out.size // vector, *arguments)
    return out, winners


@pool.max_unpool.cuda
def max_unpool(g: DeviceArray, winners: DeviceArray, window: Window, shape: Shape) -> DeviceArray:
    out = arrays.empty(g, shape)
    cells, vector = count_cells(window, shape), vector_width(shape[3], g)
    template = [g.dtype, vector, sliding(window), winners.dtype]
    arguments = (g, winners, out, sizes_for(window, shape), cells, shape[3])
    launch_flat("pool.max_unpool", template, cells * shape[3] // vector, *arguments)
    return out


def _average(kernel: str, source: DeviceArray, out: DeviceArray, spans: pool.Spans, size: Shape) -> DeviceArray:
    window, vector = spans.window, vector_width(out.shape[3], source)
    windows = list(zip(window.size, window.stride, window.padding, strict=True)) if window else [(0, 0, 0)] * 2
    axes = [(size[axis], spans.output[axis], *windows[axis], int(spans.count_padding)) for axis in (0, 1)]
    template = [out.dtype, vector, *(f"Spans<{', '.join(map(str, axis))}>" for axis in axes), out.shape[3]]
    launch_flat(f"pool.{kernel}", template, out.size // vector, source, out, count_pixels(*out.shape[:3]))
    return out


@pool.average_pool.cuda
def average_pool(images: DeviceArray, spans: pool.Spans) -> DeviceArray:
    out = arrays.empty(images, (len(images), *spans.output, images.shape[3]))
    return _average("average_pool", images, out, spans, images.shape[1:3])


@pool.average_unpool.cuda
def average_unpool(g: DeviceArray, spans: pool.Spans, size: Shape) -> DeviceArray:
    return _average("average_unpool", g, arrays.empty(g, (len(g), *size, g.shape[3])), spans, size)
