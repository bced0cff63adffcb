from fastnn.core import arrays
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch_flat, vector_width
from fastnn.cuda.ops.window import count_pixels
from fastnn.ops import resample


@resample.sum_taps.cuda
def sum_taps(x: DeviceArray, sources: DeviceArray, weights: DeviceArray) -> DeviceArray:
    (outer, inputs, inner), (results, taps) = x.shape, sources.shape
    out, vector = arrays.empty(x, (outer, results, inner)), vector_width(inner, x)
    threads = count_pixels(outer, results, inner // vector)
    launch_flat(
        "resample.sum_taps", [x.dtype, vector, inputs, results, inner, taps], threads, x, sources, weights, out, threads
    )
    return out
