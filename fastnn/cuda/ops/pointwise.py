import ctypes
import math
from collections.abc import Sequence

import numpy as np

from fastnn.core import arrays
from fastnn.core.arrays import Formula
from fastnn.core.backend import Shape, memory_order
from fastnn.core.dtypes import DType
from fastnn.core.expression import Scalar
from fastnn.core.random import Noise
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import C_TYPES, is_aligned, launch_flat
from fastnn.cuda.render import c_function

_MAX_RANK, _MAX_OPERANDS = 8, 10
_Input = DeviceArray | Scalar | Noise[DeviceArray]


class Operand(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("real", ctypes.c_double),
        ("integer", ctypes.c_int64),
        ("strides", ctypes.c_int64 * _MAX_RANK),
    )


class Operands(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int64), ("sizes", ctypes.c_int64 * _MAX_RANK), ("at", Operand * _MAX_OPERANDS))


@arrays.map_elements.cuda
def map_elements(
    anchor: DeviceArray, formula: Formula, operands: tuple[_Input, ...], dtype: DType, out: DeviceArray | None
) -> DeviceArray:
    operands = tuple(operand.item() if isinstance(operand, np.generic) else operand for operand in operands)
    inputs = [operand for operand in operands if isinstance(operand, DeviceArray)]
    if out is None:
        out = arrays.empty_in_order(anchor, *arrays.result_layout(operands), dtype)
    else:
        operands = tuple(_safe_to_read(operand, out) for operand in operands)
    if not out.size:
        return out

    everything = (out, *operands)
    sizes, strides = _merged_axes(out, [_strides(each, out.shape) for each in everything])
    if len(sizes) > _MAX_RANK or len(everything) > _MAX_OPERANDS:
        raise NotImplementedError(f"a pointwise kernel takes {_MAX_RANK} axes and {_MAX_OPERANDS - 1} operands")
    vector = 8 if sizes[0] % 8 == 0 and _is_adjacent(out, strides[0]) else 1
    block = Operands(out.size // vector, (sizes[0] // vector, *sizes[1:]))
    kinds = [_describe(block.at[place], place, everything[place], strides[place]) for place in range(len(everything))]
    index = "u32" if block.count < 2**32 else "u64"
    template = [arrays.arithmetic_type(operands, out.dtype), out.dtype, vector, len(sizes), index, *kinds[1:]]
    launch_flat(
        "pointwise.map_elements",
        template,
        block.count,
        block,
        functions=c_function("formula", formula),
        touched=[out, *inputs],
    )
    return out


def _safe_to_read(operand: _Input, out: DeviceArray) -> _Input:
    """A copy of an operand that overlaps `out` other than element for element, as in `x[1:] = x[:-1]`."""
    if not isinstance(operand, DeviceArray) or operand.owner is not out.owner or not out.size:
        return operand
    (start, end), (out_start, out_end) = _extent(operand), _extent(out)
    same = operand.pointer == out.pointer and _strides(operand, out.shape) == _strides(out, out.shape)
    return operand if same or end <= out_start or out_end <= start else arrays.pointwise(arrays.IDENTITY, operand)


def _extent(array: DeviceArray) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)
    return array.pointer + low, array.pointer + high + array.dtype.itemsize


def _strides(operand: _Input, shape: Shape) -> Shape:
    """In elements, once broadcast to `shape`."""
    if arrays.is_scalar(operand):
        return (0,) * len(shape)
    if not isinstance(operand, Noise | DeviceArray):
        raise TypeError(f"a CUDA kernel cannot read a {type(operand).__name__}: upload it first")
    own = operand.shape
    if len(own) > len(shape) or any(size not in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{own} does not broadcast to {shape}")
    if isinstance(operand, Noise):
        strides = tuple(math.prod(own[axis + 1 :]) for axis in range(len(own)))
    else:
        strides = operand.element_strides
    return (0,) * (len(shape) - len(own)) + tuple(s * (size > 1) for size, s in zip(own, strides, strict=True))


def _merged_axes(out: DeviceArray, strides: Sequence[Shape]) -> tuple[list[int], list[Shape]]:
    """Sizes, and each operand's strides, from the innermost axis of `out`. Axes that run on become one."""
    sizes: list[int] = []
    steps: list[Shape] = []
    for axis in reversed(memory_order(out)):
        step = tuple(each[axis] for each in strides)
        if sizes and step == tuple(sizes[-1] * each for each in steps[-1]):
            sizes[-1] *= out.shape[axis]
        elif out.shape[axis] > 1:
            sizes.append(out.shape[axis])
            steps.append(step)
    return sizes or [1], list(zip(*steps, strict=True)) or [(0,)] * len(strides)


def _is_adjacent(array: DeviceArray, strides: Shape) -> bool:
    return strides[0] == 1 and is_aligned(array) and all(stride % 8 == 0 for stride in strides[1:])


def _describe(slot: Operand, place: int, operand: _Input, strides: Shape) -> str:
    """Fill `slot` in, and return the operand's kind."""
    slot.strides = strides
    if isinstance(operand, DeviceArray):
        slot.data = operand.pointer
        return f"{'Adjacent' if _is_adjacent(operand, strides) else 'Strided'}<{place}, {C_TYPES[operand.dtype]}>"
    if isinstance(operand, Noise):
        slot.data, slot.real, slot.integer = operand.key.pointer, operand.site, operand.first
        return f"Noise<{place}>"
    slot.real, slot.integer = operand, 0 if isinstance(operand, float) else operand
    return f"Number<{place}>"
