"""`kernels/feed_forward.cu`: matrix products with GELU, or its derivative, built in. For Hopper cards."""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastnn.core.dtypes import DType
from fastnn.cuda.launch import C_TYPES, KernelProblem, blocks_for, parameter_block
from fastnn.cuda.plan import Plan, Problem

SIDE = 128
_SHARED_BYTES = 7 * 2 * SIDE * 128 + 1024 + 128  # five stages and two tiles, room to align them, and barriers


class GeluArguments(NamedTuple):
    """Pointers to contiguous arrays, as the kernel names them. The last two may be 0."""

    a: int
    b: int
    before: int
    out: int
    bias: int = 0
    column_sums: int = 0


@dataclass(frozen=True)
class GeluProductProblem(Problem):
    dtype: DType
    rows: int
    columns: int
    depth: int
    backward: bool

    @property
    def label(self) -> str:
        return "gelu_product"

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * self.depth

    @property
    def kernel(self) -> KernelProblem:
        template = (C_TYPES[self.dtype], str(self.backward).lower())
        return KernelProblem("feed_forward.cu", "gelu_product", template, shared_bytes=_SHARED_BYTES)

    def build(self, runtime: Any) -> Plan:
        plan = self.kernel.build(runtime)
        blocks = min(blocks_for(self.rows, SIDE) * blocks_for(self.columns, SIDE), runtime.multiprocessors)
        box = (SIDE, 64)
        b = ((self.depth, self.columns), (64, 64)) if self.backward else ((self.columns, self.depth), box)
        matrices = [((self.rows, self.depth), box), b, *[((self.rows, self.columns), box)] * 2]

        def run(given: GeluArguments, workspace: int, stream: Any) -> None:
            maps = [
                runtime.tensor_map(pointer, shape, [2 * shape[1]], box)
                for pointer, (shape, box) in zip(given, matrices, strict=False)
            ]
            sizes = map(ctypes.c_int32, (self.rows, self.columns, self.depth))
            values = [*maps, *map(ctypes.c_void_p, given[4:]), *sizes]
            plan.run(((blocks, 1, 1), (384, 1, 1), parameter_block(values)), workspace, stream)

        return Plan(run)
