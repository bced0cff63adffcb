"""Our own GEMM, for Hopper cards, with a fused loop as its epilogue: `kernels/gemm.cu`."""

import ctypes
import functools

from fastnn.compiler import epilogues
from fastnn.compiler.fuse import Level
from fastnn.compiler.graph import Memory, View
from fastnn.compiler.loop import Access, Loop, LoopArguments
from fastnn.core import dtypes
from fastnn.core.dtypes import DType
from fastnn.cuda import codegen
from fastnn.cuda.addressing import Addressing
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.geometry import Geometry, is_streamed
from fastnn.cuda.launch import C_TYPES, KernelInstance, aligned, blocks_for, parameter_block
from fastnn.cuda.ops import fused
from fastnn.cuda.tensor_map import SPARE_BYTES, tensor_map

_SIDE = 128  # of a tile
_SHARED_BYTES = 7 * 2 * _SIDE * 128 + SPARE_BYTES  # five stages and two tiles
_HELD_REGISTERS = 56  # for the epilogue's other inputs
_LONGEST_INNER = 1024
_LEAST_FILL = 0.85  # of the tiles of the last wave's blocks, and of the others


def takes(a: View, b: View, loop: Loop, place: int, multiprocessors: int) -> bool:
    """cuBLASLt's main loop is the faster, so the passes that are saved must be worth more than that."""
    (rows, inner), columns = a.shape, b.shape[1]
    tiles = blocks_for(rows, _SIDE) * blocks_for(columns, _SIDE)
    fills = rows * columns >= _LEAST_FILL * blocks_for(tiles, multiprocessors) * multiprocessors * _SIDE**2
    layouts = _fits_tma(a) and a.strides[1] == 1 and _fits_tma(b) and columns % 8 == 0
    at, others = Addressing(rows * columns, 1, columns, 8), _streams(loop, place)
    in_runs = all(
        at.is_aligned(each.at)
        for each in (*others, *(out.access for out in loop.outputs if out.level is Level.ELEMENT))
    )
    narrow = all(each.dtype.itemsize < 8 or each.op == "index" for each in loop.instructions)
    return layouts and fills and in_runs and narrow and inner <= _LONGEST_INNER and len(others) <= 4


def _fits_tma(view: View) -> bool:
    address = (view.buffer.address if isinstance(view.buffer, Memory) else 0) + 2 * view.offset
    along, across = sorted(view.strides)
    return view.buffer.dtype in dtypes.HALVES and along == 1 and across % 8 == 0 and address % 16 == 0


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
    loop: Loop, place: int, dtype: DType, columns: int, inner: int, b_by_rows: bool, cluster: int
) -> tuple[KernelInstance, Geometry]:
    rows = loop.space.size // columns
    geometry = Geometry(Addressing(loop.space.size, 1, columns, 8), rows, 16, 8, parts=blocks_for(rows, _SIDE))
    writer = _EpilogueWriter(loop, geometry, place)
    writer.write_passes()
    writer.write_shares(Level.COLUMN, is_whole=False)
    held = sum(1 if each.is_bits else 2 * each.dtype.itemsize for each in _streams(loop, place))
    source = writer.source(
        "gemm.cu",
        element=C_TYPES[dtype],
        main=f"{columns}, {inner}, {str(b_by_rows).lower()}, {cluster}",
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
    a: DeviceArray,
    b: DeviceArray,
    bias: DeviceArray | None,
    loop: Loop,
    arguments: LoopArguments[DeviceArray],
    place: int,
) -> None:
    backend, b_by_rows = a.backend, b.element_strides[1] == 1
    cluster = 2 if backend.runtime.launches_cooperatively else 1
    launchable, geometry = _kernel(loop, place, a.dtype, b.shape[1], a.shape[1], b_by_rows, cluster)
    bias = None if bias is None else aligned(bias)
    run = fused.LoopRun(loop, arguments, fused.finishers_of(loop, geometry, always=True))
    maps = tensor_map(a, (_SIDE, 64)), tensor_map(b if b_by_rows else b.T, (64, 64))
    values = [*maps, ctypes.c_void_p(None if bias is None else bias.pointer), *run.values_for(geometry)]
    jobs = blocks_for(len(a), cluster * _SIDE) * blocks_for(b.shape[1], _SIDE)
    blocks = cluster * min(jobs, backend.runtime.multiprocessors // cluster)
    touched = [a, b, *run.touched[:place], *run.touched[place + 1 :]]
    backend.execute(launchable, ((blocks, 1, 1), (384, 1, 1), parameter_block(values)), touched)
    run.finish()
