import math

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, Formula, Reduction, positions
from fastnn.core.dtypes import DType
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import Strided, blocks_for, launch, launch_flat, vector_width
from fastnn.cuda.ops.sort import sort_rows
from fastnn.cuda.tiling import Rows
from fastnn.ops import embedding

_FEW_ROWS = 512  # with so few, each id comes often, and a GEMM with a one-hot matrix is faster than a search
_WARPS = 8  # as in `kernels/embedding.cu`
_ONE_HOT = Formula(lambda id, row, skipped: (id == row) & (id != skipped))


@embedding.take_rows.cuda
def take_rows(table: DeviceArray, ids: DeviceArray, dtype: DType | None = None) -> DeviceArray:
    out = arrays.empty(table, (*ids.shape, *table.shape[1:]), dtype)
    width = math.prod(table.shape[1:])
    if not out.size:
        return out
    if not arrays.is_contiguous(table[:1]):
        table = arrays.contiguous(table)
    stride = table.element_strides[0]
    vector = min(vector_width(width, table), vector_width(stride))
    arguments = (Strided(table[:1]), arrays.contiguous(ids), out, out.backend.fault_address, ids.size, width)
    template = [table.dtype, ids.dtype, out.dtype, vector]
    launch_flat("embedding.take_rows", template, out.size // vector, *arguments, len(table), stride, touched=[out])
    return out


@embedding.add_rows.cuda
def add_rows(rows: DeviceArray, ids: DeviceArray, out: Destination[DeviceArray], skipped: int = -1) -> None:
    if not arrays.is_contiguous(out.array):
        dense = Destination(arrays.empty(out.array, out.array.shape))
        add_rows(rows, ids, dense, skipped)
        arrays.store(out, dense.array)
        return
    (count, table_rows), width = (len(rows), len(out.array)), math.prod(rows.shape[1:])
    rows, ids = arrays.contiguous(rows).reshape((count, width)), arrays.contiguous(ids)
    out = out.viewed(lambda table: table.reshape((table_rows, width)))
    if table_rows <= _FEW_ROWS and rows.dtype in dtypes.HALVES:
        columns = positions(ids, arrays.round_up(table_rows, 8))
        one_hot = arrays.pointwise(_ONE_HOT, ids[:, None], columns, skipped, dtype=rows.dtype)
        sums = Destination(arrays.empty(rows, (len(columns), width), dtypes.float32))
        arrays.store(out, arrays.gemm(one_hot.T, rows, out=sums)[:table_rows])
        return
    if not out.add:
        arrays.assign(out.array, 0)
    tally = arrays.zeros(ids, (3 * table_rows + count,), dtypes.int32)
    launch_flat("embedding.tally_ids", [ids.dtype], count, ids, tally, count, table_rows)
    template = [rows.dtype, ids.dtype, out.array.dtype, vector_width(width, rows, out.array)]
    arguments = (rows, ids, tally, out.array, count, width, table_rows, skipped, out.add)
    launch("embedding.add_rows", template, blocks_for(count, _WARPS), (32, _WARPS), *arguments)


@embedding.combine_rows.cuda
def combine_rows(table: DeviceArray, rows: DeviceArray, ids: DeviceArray, how: Reduction) -> DeviceArray:
    out, count = arrays.empty(table, table.shape), len(ids)
    if how == "sum" and dtypes.is_float(table.dtype) and count <= embedding.MOST_IDS_TO_SEARCH:
        add_rows(rows, ids, Destination(arrays.assign(out, table), add=True))
    elif out.size:
        sorted_ids, order = sort_rows(ids[None])
        usual = count // len(table)  # rows for each id
        team = Rows(1, 256 if usual >= 4096 else 32 if usual >= 64 else 1, 1)
        arguments = (arrays.contiguous(table), arrays.contiguous(rows), sorted_ids, order, out, count, *table.shape)
        template = [table.dtype, ids.dtype, how.title(), str(team)]
        launch("scatter.combine_rows", template, team.blocks(out.size), team.block, *arguments)
    return out
