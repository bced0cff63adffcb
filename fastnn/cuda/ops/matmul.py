import math

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.modes import modes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.blas import GemmArguments, GemmDescriptor, Matrix
from fastnn.cuda.launch import aligned
from fastnn.cuda.ops import skinny_gemm


def _as_matrices(array: DeviceArray) -> Matrix | None:
    """The array as cuBLAS can take it, if it can."""
    try:
        batched = array.reshape((math.prod(array.shape[:-2]), *array.shape[-2:]))
    except ValueError:
        return None
    (count, rows, columns), (batch_stride, down, across) = batched.shape, batched.element_strides
    batch_stride *= count > 1
    alignment = math.gcd(array.pointer, batch_stride * array.dtype.itemsize, 256)
    if batch_stride < 0:
        return None
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrix(array.dtype, rows, columns, False, down if rows > 1 else columns, batch_stride, alignment)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return Matrix(array.dtype, rows, columns, True, across if columns > 1 else rows, batch_stride, alignment)
    return None


def _multiply(
    a: DeviceArray, b: DeviceArray, out: Destination[DeviceArray], scale: float, bias: DeviceArray | None = None
) -> None:
    """`out` must be row-major."""
    a, b = (each if _as_matrices(each) else arrays.contiguous(each) for each in (a, b))
    left, right, result = map(_as_matrices, (a, b, out.array))
    assert left and right and result and not result.column_major
    tf32 = modes.tf32 and a.dtype == dtypes.float32
    launchable = GemmDescriptor(left, right, result, math.prod(a.shape[:-2]), out.add, bias is not None, tf32)
    arguments = GemmArguments(a.pointer, b.pointer, out.array.pointer, scale, 0 if bias is None else bias.pointer)
    a.backend.execute(launchable, arguments, [a, b, out.array])


@arrays.gemm.cuda
def gemm(
    a: DeviceArray,
    b: DeviceArray,
    bias: DeviceArray | None = None,
    scale: float = 1.0,
    out: Destination[DeviceArray] | None = None,
) -> DeviceArray:
    if a.dtype != b.dtype or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"gemm cannot multiply {a} by {b}")
    shape = (*a.shape[:-1], b.shape[-1])
    if out is None:
        out = Destination(arrays.empty(a, shape))
    elif out.array.shape != shape:
        raise ValueError(f"gemm cannot put a result of shape {shape} into {out.array}")
    plain = scale == 1 and not out.add and all(each is None or each.dtype == a.dtype for each in (bias, out.array))
    if plain and skinny_gemm.takes(a, b.T) and arrays.is_contiguous(out.array):
        return skinny_gemm.linear(a, b.T, bias, out.array)
    layout = _as_matrices(out.array) if out.array.size else None
    if not (a.size and b.size):
        arrays.store(out, 0)
    elif not layout or layout.column_major or out.array.dtype not in (a.dtype, dtypes.accumulator(a.dtype)):
        arrays.store(out, gemm(a, b, scale=scale, out=Destination(arrays.empty(out.array, shape, a.dtype))))
    elif bias is not None and a.ndim == 2 and bias.dtype == out.array.dtype == a.dtype != dtypes.float64:
        _multiply(a, b, out, scale, aligned(bias))
        return out.array
    else:
        _multiply(a, b, out, scale)
    return out.array if bias is None else arrays.store(Destination(out.array, add=True), bias)
