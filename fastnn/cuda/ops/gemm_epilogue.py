"""Our own GEMM, for Hopper cards, with a fused loop as its epilogue: `kernels/gemm.cu`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastnn.compiler import epilogues
from fastnn.compiler.fuse import Level
from fastnn.compiler.graph import Call, Memory, View
from fastnn.compiler.loop import Access, Loop, LoopArguments
from fastnn.core import arrays, trees
from fastnn.core.backend import Kernel
from fastnn.core.dtypes import DType
from fastnn.cuda import codegen
from fastnn.cuda.addressing import Addressing
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.geometry import Geometry, is_streamed
from fastnn.cuda.launch import C_TYPES, KernelInstance, aligned, blocks_for, parameter_block
from fastnn.cuda.ops import fused
from fastnn.cuda.ops.gemm_operands import DEPTH, SIDE, Operands, operands_of
from fastnn.cuda.tensor_map import SPARE_BYTES

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend

_SHARED_BYTES = 7 * 2 * SIDE * 128 + SPARE_BYTES  # five stages and two tiles
_HELD_REGISTERS = 56  # for the epilogue's other inputs
_LONGEST_INNER = 1152  # K, from the table in docs/compiler.md
_LEAST_FILL = 0.85  # of the tiles of the last wave's blocks, and of the others


def takes(backend: CudaBackend, call: Call, loop: Loop, place: int) -> bool:
    def stand_in(view: View) -> DeviceArray:
        dtype, start = view.buffer.dtype, view.buffer.address if isinstance(view.buffer, Memory) else 0
        strides = tuple(stride * dtype.itemsize for stride in view.strides)
        return DeviceArray(backend, None, start + view.offset * dtype.itemsize, view.shape, dtype, strides)

    assert isinstance(call.function, Kernel)
    gemm = operands_of(call.function, trees.mapped(stand_in, call.arguments, View))
    return gemm is not None and _pays(gemm, backend.runtime.multiprocessors) and _fits(loop, place, gemm.columns)


def _pays(gemm: Operands, multiprocessors: int) -> bool:
    """NVIDIA's main loops are the faster, so the passes that are saved must be worth more than that."""
    waves = blocks_for(blocks_for(gemm.rows, SIDE) * blocks_for(gemm.columns, SIDE), multiprocessors)
    fill = gemm.rows * gemm.columns / (waves * multiprocessors * SIDE**2)
    padded = arrays.round_up(gemm.inner, DEPTH)
    if gemm.window:  # it is bound by arithmetic, so the zeros in each tap count too
        fill *= gemm.inner / padded
    return fill >= _LEAST_FILL and gemm.taps * padded <= _LONGEST_INNER


def _fits(loop: Loop, place: int, columns: int) -> bool:
    at, others = Addressing(loop.space.size, 1, columns, 8), _streams(loop, place)
    stores = [output.access for output in loop.outputs if output.level is Level.ELEMENT]
    narrow = all(each.dtype.itemsize < 8 or each.op == "index" for each in loop.instructions)
    return narrow and len(others) <= 4 and all(at.is_aligned(each.at) for each in (*others, *stores))


def _streams(loop: Loop, place: int) -> list[Access]:
    return [each for each in loop.loads if each.array != place and is_streamed(each, loop)]


class _EpilogueWriter(codegen.KernelWriter):
    def __init__(self, loop: Loop, geometry: Geometry, place: int) -> None:
        super().__init__(loop, geometry)
        self.place = place

    def load(self, number: int, access: Access) -> str:
        if access.array != self.place:
            return super().load(number, access)
        return "results[nth][i]"

    def prefetches(self) -> str:
        streams = [each for each in _streams(self.loop, self.place) if not each.guards and not each.is_bits]
        return "\n".join(f"prefetch(a{each.array} + Offset({self.at.text(each.at)}));" for each in streams)


@functools.lru_cache(1024)
def _kernel(
    loop: Loop, place: int, dtype: DType, operands: str, columns: int, inner: int, cluster: int
) -> tuple[KernelInstance, Geometry]:
    rows = loop.space.size // columns
    geometry = Geometry(Addressing(loop.space.size, 1, columns, 8), rows, 16, 8, parts=blocks_for(rows, SIDE))
    writer = _EpilogueWriter(loop, geometry, place)
    writer.write_passes()
    writer.write_shares(Level.COLUMN, is_whole=False)
    held = sum(1 if each.is_bits else 2 * each.dtype.itemsize for each in _streams(loop, place))
    source = writer.source(
        "gemm.cu",
        element=C_TYPES[dtype],
        main=f"{operands}, {cluster}",
        columns=columns,
        blocks=cluster,
        cluster=f"__cluster_dims__({cluster})" * (cluster > 1),
        batch=4 if 4 * held <= _HELD_REGISTERS else 2,
        prefetches=writer.prefetches(),
    )
    work = 2 * loop.space.size * inner
    return KernelInstance("gemm.cu", "gemm", (), "", _SHARED_BYTES, work, text=source, title="gemm_fused"), geometry


@epilogues.gemm_into_loop.cuda
def gemm_into_loop(
    anchor: DeviceArray,
    kernel: Kernel[..., Any],
    operands: Mapping[str, object],
    loop: Loop,
    arguments: LoopArguments[DeviceArray],
    place: int,
) -> None:
    backend, gemm = anchor.backend, operands_of(kernel, operands)
    assert gemm, "the operands lie otherwise than when they were recorded"
    cluster = 2 if backend.runtime.launches_cooperatively else 1
    launchable, geometry = _kernel(
        loop, place, gemm.a.dtype, gemm.template, gemm.columns, gemm.taps * gemm.inner, cluster
    )
    bias = None if gemm.bias is None else aligned(gemm.bias)
    run = fused.LoopRun(loop, arguments, fused.finishers_of(loop, geometry, always=True))
    values = [*gemm.tensor_maps(), ctypes.c_void_p(None if bias is None else bias.pointer), *run.values_for(geometry)]
    jobs = blocks_for(gemm.rows, cluster * SIDE) * blocks_for(gemm.columns, SIDE)
    blocks = cluster * min(jobs, backend.runtime.multiprocessors // cluster)
    touched = [gemm.a, gemm.b, *run.touched[:place], *run.touched[place + 1 :]]
    backend.execute(launchable, ((blocks, 1, 1), (384, 1, 1), parameter_block(values)), touched)
    run.finish()
