"""A linear layer on a few rows."""

from fastnn.core import arrays, dtypes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import aligned, blocks_for, is_aligned, launch

MOST_ROWS = 32
_STEP = 64  # as in `kernels/skinny_gemm.cu`


def takes(x: DeviceArray, weight: DeviceArray) -> bool:
    if x.ndim != 2 or x.dtype not in dtypes.HALVES or x.backend.runtime.generation.capability < 80:
        return False
    laid_out = arrays.is_contiguous(weight) and is_aligned(weight) and weight.shape[1] % _STEP == 0
    return laid_out and weight.size > 0 and 0 < x.shape[0] <= MOST_ROWS


def linear(x: DeviceArray, weight: DeviceArray, bias: DeviceArray | None, out: DeviceArray) -> DeviceArray:
    (rows, inner), outputs = x.shape, weight.shape[0]
    warps = 16 if inner > 2048 else 8  # by the inner axis alone, since this orders the sums
    arguments = aligned(x), weight, None if bias is None else aligned(bias), out, rows, outputs
    template = [x.dtype, inner, warps, blocks_for(rows, 8)]
    launch(
        "skinny_gemm.skinny_gemm",
        template,
        blocks_for(outputs, 16),
        (32, warps),
        *arguments,
        flops=2 * rows * weight.size,
    )
    return out
