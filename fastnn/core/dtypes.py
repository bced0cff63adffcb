"""Element types. They are NumPy dtypes, so they compare equal to `np.float32` and the like."""

from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType = np.dtype[Any]
DTypeLike: TypeAlias = npt.DTypeLike | None

float8_e4m3: DType = np.dtype(ml_dtypes.float8_e4m3fn)  # these two are for GEMMs only: no tensor has them
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
uint8: DType = np.dtype(np.uint8)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
boolean: DType = np.dtype(np.bool_)

HALVES = (float16, bfloat16)
FLOATS = (float32, bfloat16, float16, float64)


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are kept."""
    if not is_float(dtype):
        return int64
    return float64 if dtype == float64 else float32


def promote(*dtypes: DType) -> DType:
    """PyTorch's rule: floats outrank integers of any width, and the two 16-bit floats meet in float32."""
    floats = {dtype for dtype in dtypes if is_float(dtype)}
    if not floats:
        return np.result_type(*dtypes)
    if len(floats) == 1:
        return floats.pop()
    return float64 if float64 in floats else float32


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if dtype == boolean:
        return False, True
    info = finfo(dtype) if is_float(dtype) else iinfo(dtype)
    return info.min, info.max


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float
    resolution: float


def finfo(type: DTypeLike = float32) -> FloatInfo:
    """In Python numbers, as PyTorch gives them. NumPy's would round and overflow in their own type."""
    info = ml_dtypes.finfo(np.dtype(type))
    return FloatInfo(info.bits, *(float(getattr(info, name)) for name in FloatInfo._fields[1:]))


def iinfo(type: DTypeLike) -> np.iinfo:
    dtype: DType = np.dtype(type)
    return np.iinfo(dtype)
