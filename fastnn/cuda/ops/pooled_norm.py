from fastnn.core import arrays
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import aligned, launch, real_vector, vector_width
from fastnn.cuda.ops.window import count_cells, sizes_for, sliding
from fastnn.cuda.tiling import mapping_columns
from fastnn.ops import pooled_norm
from fastnn.ops.batch_norm import Coefficients
from fastnn.ops.pool import winner_dtype
from fastnn.ops.window import Window


@pooled_norm.normalize_and_pool.cuda
def normalize_and_pool(
    x: DeviceArray, own: Coefficients[DeviceArray], bias: DeviceArray, op: pooled_norm.PooledNorm
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    sizes, channels, vector = sizes_for(op.window, x.shape), x.shape[3], vector_width(x.shape[3])
    out = arrays.empty(x, (len(x), sizes.out_height, sizes.out_width, channels))
    winners, best = arrays.empty(x, out.shape, winner_dtype(op.window)), arrays.empty(x, out.shape)
    pixels, vectors = out.size // channels, [real_vector(each, x) for each in (own.mean, own.scale, bias)]
    template = [x.dtype, vector, op.relu, sliding(op.window), winners.dtype]
    tiles = mapping_columns(x, pixels, channels // vector, depth=1)
    arguments = (aligned(x), *vectors, out, winners, best, sizes, pixels, channels)
    launch("pooled_norm.normalize_and_pool", template, *tiles, *arguments)
    return out, winners, best


@pooled_norm.pooled_input_gradient.cuda
def pooled_input_gradient(
    x: DeviceArray,
    g: DeviceArray,
    winners: DeviceArray,
    own: Coefficients[DeviceArray],
    slope: DeviceArray,
    offset: DeviceArray,
    window: Window,
) -> DeviceArray:
    channels, vector, cells = x.shape[3], vector_width(x.shape[3]), count_cells(window, x.shape)
    out, vectors = arrays.empty(x, x.shape), [real_vector(each, x) for each in (own.mean, own.scale, slope, offset)]
    tiles = mapping_columns(x, cells, channels // vector, depth=1)
    arguments = (aligned(x), aligned(g), winners, *vectors, out, sizes_for(window, x.shape), cells, channels)
    launch("pooled_norm.pooled_input_gradient", [x.dtype, vector, sliding(window), winners.dtype], *tiles, *arguments)
    return out
