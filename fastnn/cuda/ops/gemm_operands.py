"""The operands of our own GEMM as TMA loads them: matrices, or a convolution's patches. See `kernels/gemm.cuh`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Kernel
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.ops.window import sliding
from fastnn.cuda.tensor_map import TensorMap, fits_im2col, im2col_map, tensor_map
from fastnn.ops import conv
from fastnn.ops.window import Window

SIDE, DEPTH = 128, 64  # of a tile, and of a step along K


class Operands(NamedTuple):
    """`a @ b + bias`. With a window, `a` is images, and the rows of the GEMM are their patches."""

    a: DeviceArray
    b: DeviceArray  # a matrix with contiguous rows: (N, K) or, if `b_by_rows`, (K, N)
    b_by_rows: bool
    columns: int
    bias: DeviceArray | None = None
    window: Window | None = None

    @property
    def rows(self) -> int:
        return len(self.a) * (math.prod(self.window.output_size(self.a.shape[1:3])) if self.window else 1)

    @property
    def taps(self) -> int:
        return self.window.taps if self.window else 1

    @property
    def inner(self) -> int:
        """The values that are summed over at each tap."""
        return self.a.shape[-1]

    @property
    def template(self) -> str:
        """The arguments of `MainLoop` that describe them."""
        left = "Rows"
        if self.window:
            height, width = self.window.output_size(self.a.shape[1:3])
            left = f"Patches<{sliding(self.window)}, {height}, {width}>"
        return f"{left}, {self.columns}, {self.inner}, {str(self.b_by_rows).lower()}"

    def tensor_maps(self) -> tuple[TensorMap, TensorMap]:
        left = im2col_map(self.a, self.window, SIDE) if self.window else tensor_map(self.a, (SIDE, DEPTH))
        return left, tensor_map(self.b, (SIDE // 2, DEPTH))


def operands_of(kernel: Kernel[..., Any], given: Mapping[str, Any]) -> Operands | None:
    """Of a call of a kernel that `is_gemm`. None if TMA cannot load them."""
    found = _of_gemm(**given) if kernel is arrays.gemm else _of_convolution(kernel, given)
    return found if found and _fits_tma(found.a) and _fits_tma(found.b) and found.columns % 8 == 0 else None


def _of_gemm(a: DeviceArray, b: DeviceArray, bias: DeviceArray | None = None, scale: float = 1) -> Operands | None:
    if scale != 1 or math.prod(a.shape[:-2]) != 1:
        return None
    a, b = a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:])
    by_rows = b.element_strides[1] == 1
    return Operands(a, b if by_rows else b.T, by_rows, b.shape[1], bias)


def _of_convolution(kernel: Kernel[..., Any], given: Mapping[str, Any]) -> Operands | None:
    """The images' gradient is a convolution of the result's, whose taps take the filters' in reverse."""
    form, filters, is_forward = given["form"], given["filters"], kernel is conv.convolve
    images, window = (given["images"], form.window) if is_forward else (given["g"], form.window.mirrored())
    if form.groups > 1 or not (window and fits_im2col(images, window) and arrays.is_contiguous(filters)):
        return None
    columns = filters.shape[0 if is_forward else 3]
    return Operands(images, filters.reshape((len(filters), -1)), not is_forward, columns, window=window)


def _fits_tma(array: DeviceArray) -> bool:
    *across, along = array.element_strides
    in_runs = along == 1 and all(stride > 0 and stride % 8 == 0 for stride in across)
    return array.dtype in dtypes.HALVES and in_runs and array.pointer % 16 == 0
