"""Matrices in 8-bit floats, with one scale each, and their GEMM."""

from typing import Generic, NamedTuple

import ml_dtypes
import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.backend import A, A_co, Kernel
from fastnn.core.dtypes import DType

MULTIPLE = 16  # of a GEMM's inner axis
LEAST_EXPONENT = -96  # of a scale


class Format(NamedTuple):
    """A scale is 2 to a multiple of `stride`. So it adds no rounding, and seldom changes from one step to the next."""

    dtype: DType
    stride: int

    @property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)


# Normal numbers span 15 powers of two in E4M3, and 30 in E5M2. A stride leaves up to that many of them unused.
VALUES, GRADIENTS = Format(dtypes.float8_e4m3, 2), Format(dtypes.float8_e5m2, 8)
FORMATS = {each.dtype: each for each in (VALUES, GRADIENTS)}


class Quantized(NamedTuple, Generic[A_co]):
    """The matrix `scale * plain`. FP8 tensor cores sum only along rows, so backward needs the transposed copy too."""

    plain: A_co
    transposed: A_co | None  # its rows end in zeros, up to a `MULTIPLE`
    scale: A_co


def quantized(x: A, kind: Format, transposed: bool) -> Quantized[A]:
    rows, columns = x.shape
    out = Quantized(
        arrays.empty(x, x.shape, kind.dtype),
        arrays.empty(x, (columns, arrays.round_up(rows, MULTIPLE)), kind.dtype) if transposed else None,
        arrays.empty(x, (1,), dtypes.float32),
    )
    quantize(x, out)
    return out


def scale_for(largest: float, kind: Format) -> float:
    """The least under which `largest` fits. It is NaN if that is not finite, so that the step is skipped."""
    if not np.isfinite(largest):
        return np.nan
    exponent = int(np.ceil(np.log2(largest / kind.largest))) if largest else LEAST_EXPONENT
    return 2.0 ** arrays.round_up(max(exponent, LEAST_EXPONENT), kind.stride)


@Kernel
def quantize(x: np.ndarray, out: Quantized[np.ndarray]) -> None:
    values = x.astype(np.float32)
    out.scale[...] = scale_for(float(np.abs(values).max()), FORMATS[out.plain.dtype])
    out.plain[...] = values / out.scale
    if out.transposed is not None:
        out.transposed[...] = 0
        out.transposed[:, : len(x)] = out.plain.T


@Kernel
def scaled_gemm(
    a: np.ndarray,
    a_scale: np.ndarray,
    b: np.ndarray,
    b_scale: np.ndarray,
    bias: np.ndarray | None,
    out: Destination[np.ndarray],
) -> None:
    """`(a_scale * a) @ (b_scale * b).T + bias`, for contiguous FP8 matrices."""
    result = a.astype(np.float32) @ b.astype(np.float32).T * a_scale * b_scale
    arrays.store(out, result if bias is None else result + bias)
