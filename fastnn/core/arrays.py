"""The three kernels that most ops are made of (`pointwise`, `reduce`, `gemm`), and layout helpers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Kernel, Shape, backend_of, inverse, memory_order
from fastnn.core.blocks import column_sums
from fastnn.core.dtypes import DType
from fastnn.core.expression import Formula as Formula
from fastnn.core.expression import Scalar as Scalar
from fastnn.core.modes import modes
from fastnn.core.random import Noise

Reduction = Literal["sum", "max", "min"]


class Destination(NamedTuple):
    """Where a result goes, and whether it adds to what is there."""

    array: Array
    add: bool = False

    def viewed(self, view: Callable[[Array], Array]) -> Destination:
        return Destination(view(self.array), self.add)


IDENTITY = Formula(lambda x: x)
ROUNDED = Formula(lambda x: x)  # a conversion that the user asked for: fusion must not skip its rounding
SUM = Formula(lambda x, y: x + y)
MULTIPLY = Formula(lambda x, y: x * y)


def is_scalar(value: Any) -> bool:
    return isinstance(value, bool | int | float)


def result_dtype(*operands: Any) -> DType:
    """Promote the arrays' types. A Python number counts only if it is of a higher kind than all of them."""
    dtype = dtypes.promote(*(operand.dtype for operand in operands if hasattr(operand, "dtype")))
    if dtypes.is_float(dtype):
        return dtype
    if any(isinstance(operand, float | Noise) for operand in operands):
        return dtypes.float32
    return dtypes.int64 if dtype == dtypes.boolean and int in map(type, operands) else dtype


def arithmetic_type(operands: Sequence[Any], result: DType) -> DType:
    """That in which compiled code computes a formula."""
    kinds = {operand.dtype for operand in operands if hasattr(operand, "dtype")}
    if dtypes.float64 in (*kinds, result):
        return dtypes.float64
    if dtypes.is_float(result):
        return dtypes.float32
    if not any(map(dtypes.is_float, kinds)) and not any(isinstance(each, float | Noise) for each in operands):
        return dtypes.int64
    # Wide integers beside floats, on their way to an integer or a comparison, must keep their digits.
    return dtypes.float64 if any(kind.kind in "iu" and kind.itemsize > 2 for kind in kinds) else dtypes.float32


def result_layout(operands: Sequence[Any]) -> tuple[Shape, Shape]:
    """The shape that they broadcast to, and the order in memory of the first that has it."""
    shape = np.broadcast_shapes(*(each.shape for each in operands if not is_scalar(each)))
    full = [each for each in operands if hasattr(each, "strides") and each.shape == shape]
    full.sort(key=lambda each: any(size > 1 and not stride for size, stride in zip(shape, each.strides, strict=True)))
    return shape, memory_order(full[0]) if full else tuple(range(len(shape)))


def pointwise(formula: Formula, *operands: Any, dtype: DType | None = None, out: Array = None) -> Array:
    """Apply `formula` to arrays, numbers and `Noise`, which broadcast. `out` may be one of the operands."""
    anchor = out if out is not None else next(operand for operand in operands if hasattr(operand, "dtype"))
    if dtype is None:
        dtype = result_dtype(*operands) if out is None else out.dtype
    return map_elements(anchor, formula, operands, dtype, out)


@Kernel
def map_elements(anchor: Array, formula: Formula, operands: tuple[Any, ...], dtype: DType, out: Array) -> Array:
    if formula is IDENTITY and out is not None and getattr(operands[0], "dtype", None) == out.dtype:
        np.copyto(out, operands[0])
        return out
    real = dtypes.float64 if dtype == dtypes.float64 else dtypes.float32
    values = [each.to_numpy().astype(real, copy=False) if isinstance(each, Noise) else each for each in operands]
    if dtypes.is_float(dtype):  # NumPy would take integers to float64, or keep uint8 arithmetic in uint8
        values = [
            value.astype(dtype) if isinstance(value, np.ndarray) and value.dtype.kind in "iu" else value
            for value in values
        ]
    with np.errstate(all="ignore"):
        if formula is SUM and out is not None:  # accumulating needs no temporary
            return np.add(values[0], values[1], out=out, casting="unsafe")
        result = np.asarray(formula.numpy(*values))
    if out is not None:
        np.copyto(out, result, casting="unsafe")
        return out
    shape = np.broadcast_shapes(*(value.shape for value in values if not is_scalar(value)))
    if result.shape != shape:
        return np.broadcast_to(result, shape).astype(dtype)
    return result.astype(dtype, copy=any(result is value for value in values))


@Kernel
def reduce(x: Array, how: Reduction, axes: Shape, out: Destination | None = None) -> Array:
    """Reduce over `axes`, which stay with size 1. Sums are kept, and returned, in the accumulator type."""
    if how != "sum":
        result = getattr(x, how)(axes, keepdims=True)
    elif not dtypes.is_float(x.dtype):
        result = x.sum(axes, dtypes.int64, keepdims=True)
    elif axes == (0,) and x.ndim == 2:
        result = column_sums(x)[None]
    else:  # NumPy keeps a running sum along all axes but the innermost, which drifts in float32
        result = x.sum(axes, dtypes.float64, keepdims=True).astype(dtypes.accumulator(x.dtype))
    return np.asarray(result) if out is None else store(out, np.reshape(result, out.array.shape))


@Kernel
def gemm(a: Array, b: Array, bias: Array = None, scale: float = 1.0, out: Destination | None = None) -> Array:
    """`scale * a @ b + bias`, over equal batch axes. Transposed and sliced views cost no copy."""
    direct = out is not None and not out.add and out.array.dtype == a.dtype and out.array.strides[-1] == a.itemsize
    result = np.matmul(a, b, out=out.array if out and direct else None)
    if scale != 1:
        result *= scale
    if bias is not None:
        result += bias
    return result if out is None or direct else store(out, result)


@Kernel
def positions(like: Array, count: int) -> Array:
    """0 to `count` - 1, as int64, on the device of `like`."""
    return np.arange(count, dtype=np.int64)


def store(out: Destination, values: Any) -> Array:
    """Copy or add `values`, which broadcast and are converted, into `out`."""
    if out.add:
        return pointwise(SUM, out.array, values, out=out.array)
    return pointwise(IDENTITY, values, out=out.array)


def assign(array: Array, values: Any) -> Array:
    return store(Destination(array), values)


def empty(like: Array, shape: Sequence[int], dtype: DType | None = None) -> Array:
    """A new row-major array on the device of `like`."""
    return (modes.kernel_recorder or backend_of(like)).empty(shape, like.dtype if dtype is None else dtype)


def zeros(like: Array, shape: Sequence[int], dtype: DType | None = None) -> Array:
    return assign(empty(like, shape, dtype), 0)


def empty_in_order(like: Array, shape: Sequence[int], order: Shape, dtype: DType | None = None) -> Array:
    """A new array whose axes lie in memory in `order`, outermost first."""
    return empty(like, [shape[axis] for axis in order], dtype).transpose(inverse(order))


def empty_like(array: Array, dtype: DType | None = None) -> Array:
    return empty_in_order(array, array.shape, memory_order(array), dtype)


def cast(array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else pointwise(IDENTITY, array, dtype=dtype)


def is_contiguous(array: Array) -> bool:
    expected = array.dtype.itemsize
    for size, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        if size != 1 and stride != expected:
            return array.size == 0
        expected *= size
    return True


def contiguous(array: Array) -> Array:
    return array if is_contiguous(array) else assign(empty(array, array.shape), array)


def reshape(array: Array, shape: Sequence[int]) -> Array:
    """A view where the strides allow one, else a copy."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return contiguous(array).reshape(shape)


def broadcast(array: Array, shape: Sequence[int]) -> Array:
    if array.shape == tuple(shape):
        return array
    return np.broadcast_to(array, shape) if isinstance(array, np.ndarray) else array.broadcast_to(shape)


def as_matrix(array: Array) -> Array:
    """All axes but the last as rows."""
    return reshape(array, (math.prod(array.shape[:-1]), array.shape[-1]))


def as_rows(array: Array) -> Array:
    """`as_matrix`, with no gaps between elements."""
    return as_matrix(contiguous(array))


def channels_last(array: Array) -> Array:
    """(N, C, ...) as a contiguous (N, ..., C). Free for images, which lie that way in memory."""
    return contiguous(array.transpose(0, *range(2, array.ndim), 1))


def channels_first(array: Array) -> Array:
    """(N, ..., C) viewed as (N, C, ...)."""
    return array.transpose(0, array.ndim - 1, *range(1, array.ndim - 1))


def padded(array: Array, shape: Sequence[int]) -> Array:
    """`array`, grown to `shape` with zeros at the far end of each axis."""
    if array.shape == tuple(shape):
        return array
    result = zeros(array, shape)
    assign(result[tuple(map(slice, array.shape))], array)
    return result


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def sum_to_shape(array: Array, shape: Shape, out: Destination | None = None) -> Array:
    """Undo a broadcast from `shape`."""
    aligned = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(aligned) if size == 1 and array.shape[axis] != 1)
    if axes:
        summed = reduce(array, "sum", axes, out)
        return summed if out else reshape(summed, shape)
    return store(out, reshape(array, shape)) if out else reshape(array, shape)
