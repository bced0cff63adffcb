"""The three kernels that most ops are made of (`pointwise`, `reduce`, `gemm`), and layout helpers."""

from __future__ import annotations

import math
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, overload

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import A, A_co, Array, Kernel, Shape, Shaped, backend_of, inverse, memory_order
from fastnn.core.blocks import column_sums
from fastnn.core.dtypes import DType
from fastnn.core.expression import Formula as Formula
from fastnn.core.expression import Scalar as Scalar
from fastnn.core.modes import modes
from fastnn.core.random import Noise
from fastnn.core.strided import StridedArray

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Reduction = Literal["sum", "max", "min"]
Operand = Array | Scalar | Noise  # of `pointwise`


class Destination(NamedTuple, Generic[A_co]):
    """Where a result goes, and whether it adds to what is there."""

    array: A_co
    add: bool = False

    def viewed(self, view: Callable[[A_co], A]) -> Destination[A]:
        return Destination(view(self.array), self.add)


IDENTITY = Formula(lambda x: x)
ROUNDED = Formula(lambda x: x)  # a conversion that the user asked for: fusion must not skip its rounding
SUM = Formula(lambda x, y: x + y)
MULTIPLY = Formula(lambda x, y: x * y)


def is_scalar(value: object) -> TypeIs[Scalar]:
    return isinstance(value, bool | int | float)


def is_array(operand: Operand) -> TypeIs[Array]:
    return hasattr(operand, "strides")


def result_dtype(*operands: Shaped | Scalar | Noise) -> DType:
    """Promote the arrays' types. A Python number counts only if it is of a higher kind than all of them."""
    dtype = dtypes.promote(*(operand.dtype for operand in operands if hasattr(operand, "dtype")))
    if dtypes.is_float(dtype):
        return dtype
    if any(isinstance(operand, float | Noise) for operand in operands):
        return dtypes.float32
    return dtypes.int64 if dtype == dtypes.boolean and int in map(type, operands) else dtype


def arithmetic_type(operands: Sequence[Operand], result: DType) -> DType:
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


def result_layout(operands: Sequence[Operand]) -> tuple[Shape, Shape]:
    """The shape that they broadcast to, and the order in memory of the first that has it."""
    shape = np.broadcast_shapes(*(each.shape for each in operands if not is_scalar(each)))
    full = [each for each in operands if is_array(each) and each.shape == shape]
    full.sort(key=lambda each: any(size > 1 and not stride for size, stride in zip(shape, each.strides, strict=True)))
    return shape, memory_order(full[0]) if full else tuple(range(len(shape)))


@overload
def pointwise(formula: Formula, *operands: Operand, dtype: DType | None = None, out: A) -> A: ...
@overload
def pointwise(formula: Formula, first: A, /, *others: Operand, dtype: DType | None = None, out: None = None) -> A: ...
@overload
def pointwise(formula: Formula, *operands: Operand, dtype: DType | None = None, out: Array | None = None) -> Array: ...
def pointwise(formula: Formula, *operands: Operand, dtype: DType | None = None, out: Array | None = None) -> Array:
    """Apply `formula` to arrays, numbers and `Noise`, which broadcast. `out` may be one of the operands."""
    anchor = out if out is not None else next(filter(is_array, operands))
    if dtype is None:
        dtype = result_dtype(*operands) if out is None else out.dtype
    return map_elements(anchor, formula, operands, dtype, out)


@Kernel
def map_elements(
    anchor: np.ndarray,
    formula: Formula,
    operands: tuple[np.ndarray | Scalar | Noise, ...],
    dtype: DType,
    out: np.ndarray | None,
) -> np.ndarray:
    if formula is IDENTITY and out is not None and getattr(operands[0], "dtype", None) == out.dtype:
        np.copyto(out, typing.cast(np.ndarray, operands[0]))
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
def reduce(x: np.ndarray, how: Reduction, axes: Shape, out: Destination[np.ndarray] | None = None) -> np.ndarray:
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
def gemm(
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    scale: float = 1.0,
    out: Destination[np.ndarray] | None = None,
) -> np.ndarray:
    """`scale * a @ b + bias`, over equal batch axes. Transposed and sliced views cost no copy."""
    direct = out is not None and not out.add and out.array.dtype == a.dtype and out.array.strides[-1] == a.itemsize
    result = np.matmul(a, b, out=out.array if out and direct else None)
    if scale != 1:
        result *= scale
    if bias is not None:
        result += bias
    return result if out is None or direct else store(out, result)


gemm.is_gemm = True


@Kernel
def positions(like: np.ndarray, count: int) -> np.ndarray:
    """0 to `count` - 1, as int64, on the device of `like`."""
    return np.arange(count, dtype=np.int64)


def store(out: Destination[A], values: Operand) -> A:
    """Copy or add `values`, which broadcast and are converted, into `out`."""
    if out.add:
        return pointwise(SUM, out.array, values, out=out.array)
    return pointwise(IDENTITY, values, out=out.array)


def assign(array: A, values: Operand) -> A:
    return store(Destination(array), values)


def empty(like: A, shape: Sequence[int], dtype: DType | None = None) -> A:
    """A new row-major array on the device of `like`."""
    memory = modes.kernel_recorder or backend_of(like)
    return typing.cast(A, memory.empty(shape, like.dtype if dtype is None else dtype))


def zeros(like: A, shape: Sequence[int], dtype: DType | None = None) -> A:
    return assign(empty(like, shape, dtype), 0)


def empty_in_order(like: A, shape: Sequence[int], order: Shape, dtype: DType | None = None) -> A:
    """A new array whose axes lie in memory in `order`, outermost first."""
    return empty(like, [shape[axis] for axis in order], dtype).transpose(inverse(order))


def empty_like(array: A, dtype: DType | None = None) -> A:
    return empty_in_order(array, array.shape, memory_order(array), dtype)


def cast(array: A, dtype: DType) -> A:
    return array if array.dtype == dtype else pointwise(IDENTITY, array, dtype=dtype)


def is_contiguous(array: Array) -> bool:
    expected = array.dtype.itemsize
    for size, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        if size != 1 and stride != expected:
            return array.size == 0
        expected *= size
    return True


def contiguous(array: A) -> A:
    return array if is_contiguous(array) else assign(empty(array, array.shape), array)


def reshape(array: A, shape: Sequence[int]) -> A:
    """A view where the strides allow one, else a copy."""
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return contiguous(array).reshape(shape)


def broadcast(array: A, shape: Sequence[int]) -> A:
    if array.shape == tuple(shape):
        return array
    if isinstance(array, StridedArray):
        return array.broadcast_to(shape)
    return typing.cast(A, np.broadcast_to(typing.cast(np.ndarray, array), shape))


def as_matrix(array: A) -> A:
    """All axes but the last as rows."""
    return reshape(array, (math.prod(array.shape[:-1]), array.shape[-1]))


def as_rows(array: A) -> A:
    """`as_matrix`, with no gaps between elements."""
    return as_matrix(contiguous(array))


def channels_last(array: A) -> A:
    """(N, C, ...) as a contiguous (N, ..., C). Free for images, which lie that way in memory."""
    return contiguous(array.transpose(0, *range(2, array.ndim), 1))


def channels_first(array: A) -> A:
    """(N, ..., C) viewed as (N, C, ...)."""
    return array.transpose(0, array.ndim - 1, *range(1, array.ndim - 1))


def padded(array: A, shape: Sequence[int]) -> A:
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
