"""A tensor's methods that change its device or its dtype."""

from __future__ import annotations

import builtins
from typing import Self, TypeVar

from fastnn.core import dtypes
from fastnn.core.backend import get_backend
from fastnn.core.device import MemoryFormat, placement
from fastnn.core.dtypes import DType, DTypeLike
from fastnn.core.gradients import GradientMethods
from fastnn.core.methods import ReturnsTensor, TensorMethods

T = TypeVar("T", bound="ConversionMethods")


def _conversion(dtype: DType) -> ReturnsTensor:
    def convert(self: T, *, memory_format: MemoryFormat | None = None) -> T:
        return self.to(dtype)

    return convert


class ConversionMethods(GradientMethods):
    def to(
        self,
        device: TensorMethods | builtins.int | DTypeLike = None,
        dtype: DTypeLike = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
        *,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Convert to a device, a dtype or both, or to those of a tensor. A copy to a GPU is always queued."""
        return (self._apply("clone") if copy else self)._placed(*placement(device, dtype))

    def _placed(self, device: str | None, dtype: DType | None) -> Self:
        result = self
        moves = device is not None and get_backend(device) is not self.backend
        widens = dtype is not None and dtype not in dtypes.HALVES
        if moves and not widens:  # the CPU has no 16-bit floats, so convert on the GPU's side
            result, moves = result._apply("transfer", device=device), False
        if dtype is not None and dtype != self.dtype:
            result = result._apply("cast", dtype=dtype)
        return result._apply("transfer", device=device) if moves else result

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: builtins.int | str | None = None, non_blocking: builtins.bool = False) -> Self:
        return self.to("cuda" if device is None else device)

    def type_as(self, other: TensorMethods) -> Self:
        return self.to(other)

    def type(self, dtype: DTypeLike) -> Self:
        return self.to(dtype)

    float = _conversion(dtypes.float32)
    double = _conversion(dtypes.float64)
    half = _conversion(dtypes.float16)
    bfloat16 = _conversion(dtypes.bfloat16)
    long = _conversion(dtypes.int64)
    int = _conversion(dtypes.int32)
    short = _conversion(dtypes.int16)
    byte = _conversion(dtypes.uint8)
    bool = _conversion(dtypes.boolean)
