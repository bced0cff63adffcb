import math

from fastnn.core import arrays, dtypes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import blocks_for, launch_flat
from fastnn.ops import scan

_CHUNK = 32  # elements that one thread adds up


@scan.cumsum.cuda
def cumsum(x: DeviceArray, axis: int) -> DeviceArray:
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    x, chunks, before = arrays.contiguous(x), blocks_for(length, _CHUNK), None
    threads = outer * chunks * inner
    if chunks > 1:
        totals = arrays.empty(x, (outer, chunks, inner), dtypes.accumulator(x.dtype))
        launch_flat("scan.sum_chunks", [x.dtype, _CHUNK], threads, x, totals, threads, length, inner)
        before = cumsum(totals, 1)
    out = arrays.empty(x, x.shape, scan.summed_dtype(x.dtype))
    launch_flat("scan.scan_chunks", [x.dtype, out.dtype, _CHUNK], threads, x, before, out, threads, length, inner)
    return out
