"""GEMMs through cuBLASLt. CuPy's own `@` cannot be captured in a graph."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastnn.core import dtypes
from fastnn.core.dtypes import DType
from fastnn.cuda.plan import Launchable, Plan, Stream
from fastnn.errors import RunError

if TYPE_CHECKING:
    from fastnn.cuda.runtime import Runtime

_WORKSPACE_BYTES = 32 << 20
# From library_types.h and cublas_api.h.
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_FP8_TYPES = {dtypes.float8_e4m3: 28, dtypes.float8_e5m2: 29}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77


def _library() -> ModuleType:
    from nvmath.bindings import cublasLt

    return cublasLt


def version() -> str:
    number = _library().get_version()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


@functools.cache
def _handle(device: int) -> int:
    return _library().create()


class Matrix(NamedTuple):
    """A batch of matrices in memory. Strides are in elements, and `alignment` in bytes."""

    dtype: DType
    rows: int
    columns: int
    column_major: bool
    stride: int
    batch_stride: int
    alignment: int


class GemmArguments(NamedTuple):
    a: int
    b: int
    out: int
    scale: float = 1.0
    bias: int = 0
    a_scale: int = 0  # the address of a float32, for an FP8 matrix
    b_scale: int = 0


@dataclass(frozen=True)
class GemmDescriptor(Launchable):
    """`out = scale × a @ b + bias`, or with `add` that plus `out`, which is row-major."""

    a: Matrix
    b: Matrix
    out: Matrix
    batch: int
    add: bool = False
    has_bias: bool = False
    tf32: bool = False
    fast_sums: bool = False  # FP8 tensor cores keep the sums to the end, in fewer bits than float32 has

    @property
    def label(self) -> str:
        return "gemm"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.a.rows * self.a.columns * self.b.columns

    def build(self, runtime: Runtime) -> Plan:
        # cuBLAS is column-major, so it is asked for outᵀ = bᵀ aᵀ, which is the same memory.
        lt, handle = _library(), _handle(runtime.index)
        attribute = lt.MatmulDescAttribute
        double = self.a.dtype == dtypes.float64
        compute = _COMPUTE_64F if double else _COMPUTE_32F_FAST_TF32 if self.tf32 else _COMPUTE_32F
        number = ctypes.c_double if double else ctypes.c_float
        operation = lt.matmul_desc_create(compute, _DATA_TYPES[dtypes.accumulator(self.out.dtype)])
        configure = _setter(lt.matmul_desc_set_attribute, operation)
        configure(attribute.TRANSA, ctypes.c_int32(self.b.column_major))
        configure(attribute.TRANSB, ctypes.c_int32(self.a.column_major))
        pointers = {}  # by their fields in the arguments
        if self.has_bias:
            configure(attribute.EPILOGUE, ctypes.c_uint32(lt.Epilogue.BIAS))
            pointers["bias"] = attribute.BIAS_POINTER
        if self.a.dtype in _FP8_TYPES:
            configure(attribute.FAST_ACCUM, ctypes.c_int8(self.fast_sums))
            pointers |= {"b_scale": attribute.A_SCALE_POINTER, "a_scale": attribute.B_SCALE_POINTER}
        for pointer in pointers.values():
            configure(pointer, ctypes.c_void_p(256))  # the heuristic looks only at its alignment
        b, a, out = (self._layout(matrix) for matrix in (self.b, self.a, self.out))
        result, found = np.zeros(1, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        preference = self._preference()
        lt.matmul_algo_get_heuristic(
            handle, operation, b, a, out, out, preference, 1, result.ctypes.data, ctypes.addressof(found)
        )
        lt.matmul_preference_destroy(preference)
        if not found.value:
            raise RunError(f"cuBLASLt has no kernel for {self}")
        size = int(result["workspace_size"][0])

        def run(given: GemmArguments, workspace: int, stream: Stream) -> None:
            for name, pointer in pointers.items():
                configure(pointer, ctypes.c_void_p(getattr(given, name)))
            alpha, beta = number(given.scale), number(self.add)
            lt.matmul(
                *(handle, operation, ctypes.addressof(alpha), given.b, b, given.a, a, ctypes.addressof(beta)),
                *(given.out, out, given.out, out, result.ctypes.data, workspace, size, stream.ptr),
            )

        return Plan(run, size)

    def _layout(self, matrix: Matrix) -> int:
        lt = _library()
        shape = (matrix.rows, matrix.columns) if matrix.column_major else (matrix.columns, matrix.rows)
        layout = lt.matrix_layout_create((_DATA_TYPES | _FP8_TYPES)[matrix.dtype], *shape, matrix.stride)
        if self.batch > 1:
            configure = _setter(lt.matrix_layout_set_attribute, layout)
            configure(lt.MatrixLayoutAttribute.BATCH_COUNT, ctypes.c_int32(self.batch))
            configure(lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, ctypes.c_int64(matrix.batch_stride))
        return layout

    def _preference(self) -> int:
        lt = _library()
        preference, attribute = lt.matmul_preference_create(), lt.MatmulPreferenceAttribute
        configure = _setter(lt.matmul_preference_set_attribute, preference)
        configure(attribute.MAX_WORKSPACE_BYTES, ctypes.c_uint64(_WORKSPACE_BYTES))
        # By default, a GEMM that is split along its inner axis may add the parts up in 16 bits.
        schemes = lt.ReductionScheme.COMPUTE_TYPE if self.out.dtype in dtypes.HALVES else lt.ReductionScheme.MASK
        configure(attribute.REDUCTION_SCHEME_MASK, ctypes.c_uint32(schemes))
        for letter, matrix in zip("ABCD", (self.b, self.a, self.out, self.out), strict=True):
            configure(attribute[f"MIN_ALIGNMENT_{letter}_BYTES"], ctypes.c_uint32(matrix.alignment))
        return preference


def _setter(set_attribute: Callable[..., None], descriptor: int) -> Callable[[int, ctypes._CData], None]:
    return lambda attribute, value: set_attribute(descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))
