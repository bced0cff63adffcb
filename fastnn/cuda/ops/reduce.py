import math

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, Reduction
from fastnn.core.backend import Shape, inverse, memory_order
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import blocks_for, launch, launch_flat, vector_width
from fastnn.cuda.tiling import PARTIAL_ROWS, SUM_BLOCKS, Rows, tile_columns, tile_partial_sums

_SMALL = 1 << 20  # elements, up to which latency counts for more than bandwidth


@arrays.positions.cuda
def positions(like: DeviceArray, count: int) -> DeviceArray:
    out = arrays.empty(like, (count,), dtypes.int64)
    launch_flat("reduce.positions", [], count, out, count)
    return out


@arrays.reduce.cuda
def reduce(x: DeviceArray, how: Reduction, axes: Shape, out: Destination[DeviceArray] | None = None) -> DeviceArray:
    # Bring the axes that go together in memory, with a copy if they are apart: (outer, length, inner).
    order = [axis for axis in memory_order(x) if x.shape[axis] != 1]
    going = [axis for axis in order if axis in axes]
    before = order[: order.index(going[0])] if going else order
    after = [axis for axis in order[len(before) :] if axis not in axes]
    order = [*(axis for axis in range(x.ndim) if x.shape[axis] == 1), *before, *going, *after]
    sizes = [math.prod(x.shape[axis] for axis in part) for part in (before, going, after)]
    cube = arrays.contiguous(x.transpose(order)).reshape(sizes)

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if out is not None and arrays.is_contiguous(out.array) and before + after == sorted(before + after):
        _reduce_middle(cube, how, out)
        return out.array
    dtype = dtypes.accumulator(x.dtype) if how == "sum" else x.dtype
    result = arrays.empty(x, [shape[axis] for axis in order], dtype)
    _reduce_middle(cube, how, Destination(result))
    result = result.transpose(inverse(order))
    return result if out is None else arrays.store(out, arrays.reshape(result, out.array.shape))


def _reduce_middle(x: DeviceArray, how: Reduction, out: Destination[DeviceArray]) -> None:
    outer, length, inner = x.shape
    if not outer * inner:
        return
    most_blocks = max(1, 2 * SUM_BLOCKS * x.backend.runtime.multiprocessors // outer)
    if inner == 1:
        vector = vector_width(length, x)
        rows = Rows(vector, 32 if length // vector <= 512 else 256, 1)
        splits = max(1, min(most_blocks, blocks_for(length // vector, 16 * rows.lanes)))
        kernel, tiling, grid, block = "rows", str(rows), (rows.blocks(outer), splits), rows.block
        sizes: Shape = (outer, length)
    else:
        vector = vector_width(inner, x) if x.size > _SMALL else 1
        threads = 1024 if vector == 1 and length >= 128 else 256
        columns = tile_columns(length, inner // vector, max(1, most_blocks // 2), 32 if vector == 1 else 16, threads)
        if length <= PARTIAL_ROWS and outer == 1 and x.size <= 2 * _SMALL:
            vector, columns = 1, tile_partial_sums(length, inner)
        splits = columns.parts
        kernel, tiling, grid, block = "columns", str(vector), (outer * columns.grid[0], splits), columns.block
        sizes = (length, inner, columns.grid[0])
    parts = arrays.empty(x, (outer, splits, inner), dtypes.accumulator(x.dtype)) if splits > 1 else None
    target, add = out if parts is None else (parts, False)
    launch(f"reduce.reduce_{kernel}", [x.dtype, target.dtype, how.title(), tiling], grid, block, x, target, *sizes, add)
    if parts is not None:
        _reduce_middle(parts, how, out)
