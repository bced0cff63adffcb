"""An array in GPU memory.

CuPy's own array would copy or compute behind our back, with kernels that take long to compile and that a
step's profile would not see.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn.core.strided import StridedArray

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend


class DeviceArray(StridedArray):
    __slots__ = ()
    backend: CudaBackend

    def __dlpack__(self, **options: object) -> object:
        self.backend.synchronize()  # the consumer knows nothing of our streams
        return self.backend.runtime.to_cupy(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.backend.runtime.index  # kDLCUDA
