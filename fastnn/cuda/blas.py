"""GEMMs through cuBLASLt. CuPy's own `@` cannot be captured in a graph."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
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
_SUGGESTIONS = 8
_LEAST_CHOSEN_FLOPS, _LONGEST_CHOSEN = 4e9, 2048  # the GEMMs, by work and by K, on which choosing pays
_STORE_COST = 140  # storing a tile takes as long as this much of K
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


class Tiling(NamedTuple):
    """Of one of cuBLASLt's kernels. The tile is 0 × 0 if it does not say."""

    columns: int
    rows: int
    splits: int
    is_paired: bool  # in clusters of two

    @property
    def overlaps(self) -> bool:
        """Whether one warpgroup holds the tile, so that another can multiply while it stores."""
        return self.splits == 1 and self.is_paired and min(self[:2]) == 128 and max(self[:2]) <= 176


def _tiling_of(suggestion: np.ndarray) -> Tiling:
    lt = _library()

    def read(name: str, value: ctypes.c_int32 | ctypes.c_uint16) -> int:
        written = ctypes.c_size_t()
        place = ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written)
        lt.matmul_algo_config_get_attribute(suggestion.ctypes.data, lt.MatmulAlgoConfigAttribute[name], *place)
        return value.value

    columns, rows = _tiles().get(read("TILE_ID", ctypes.c_int32()), (0, 0))
    pairs = lt.ClusterShape.SHAPE_2x1x1, lt.ClusterShape.SHAPE_1x2x1
    is_paired = read("CLUSTER_SHAPE_ID", ctypes.c_uint16()) in pairs
    return Tiling(columns, rows, read("SPLITK_NUM", ctypes.c_int32()), is_paired)


@functools.cache
def _tiles() -> dict[int, tuple[int, int]]:
    named = {each.value: re.fullmatch(r"TILE_(\d+)x(\d+)", each.name) for each in _library().MatmulTile}
    return {number: (int(size[1]), int(size[2])) for number, size in named.items() if size}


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
        count = _SUGGESTIONS if runtime.generation.capability == 90 and self._may_overlap else 1
        results, found = np.zeros(count, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        preference = self._preference()
        lt.matmul_algo_get_heuristic(
            handle, operation, b, a, out, out, preference, count, results.ctypes.data, ctypes.addressof(found)
        )
        lt.matmul_preference_destroy(preference)
        if not found.value:
            raise RunError(f"cuBLASLt has no kernel for {self}")
        suggested = [results[place : place + 1] for place in range(found.value)]
        result = suggested[self.choose([*map(_tiling_of, suggested)], runtime.multiprocessors) if count > 1 else 0]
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

    @property
    def _may_overlap(self) -> bool:
        is_large = self.batch == 1 and self.flops >= _LEAST_CHOSEN_FLOPS
        return is_large and self.a.dtype == self.out.dtype in dtypes.HALVES and self.a.columns <= _LONGEST_CHOSEN

    def choose(self, tilings: Sequence[Tiling], multiprocessors: int) -> int:
        """Among cuBLASLt's suggestions on Hopper. It ranks tiles that hide their stores behind the next too low."""

        def cost(place: int) -> int:
            tiling = tilings[place]
            tiles = -(-self.out.columns // tiling.columns) * -(-self.out.rows // tiling.rows)
            inner = self.a.columns + _STORE_COST * (not tiling.overlaps)
            return -(-tiles // multiprocessors) * tiling.rows * tiling.columns * inner

        if not tilings[0].rows or tilings[0].splits > 1:
            return 0
        widest = 128 if self.has_bias else 176  # a bias slows the wider ones
        others = [place for place, each in enumerate(tilings) if each.overlaps and max(each[:2]) <= widest]
        return min([0, *others], key=cost)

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
