"""GEMMs on our own threads, over any axes. BLAS cannot read overlapping patches, and its threads would spin on the
cores that the fused loops need."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastnn.compiler.memory import address_of
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.backend import Array, Kernel, Shape
from fastnn.core.dtypes import DType
from fastnn.cpu import gemm_kernels, jit, launch
from fastnn.cpu.gemm_kernels import PANEL_DEPTH, Packing, Tile
from fastnn.cpu.ir import kind_of
from fastnn.cpu.launch import Empty, Job, NativeKernel
from fastnn.cpu.threads import pool

# Apple's BLAS runs on matrix units that generated code cannot reach, and its threads do not spin.
PREFERS_BLAS = "apple" in jit.processor().triple and not jit.processor().is_x86

_SKINNY = 32  # rows: as many as `generate` takes at once
_MOST_ROWS, _LEAST_ROWS = 384, 48  # of a task
_LEAST_WORK = 1 << 17  # multiplications that are worth a task
_ENOUGH_TILES = 64  # for all threads. With fewer, a long sum is cut into parts
_LEAST_TERMS = 4 * PANEL_DEPTH  # of a part


class Ranks(NamedTuple):
    """How many axes have each role. `a` is (batch, rows, terms), `b` (batch, terms, columns), and the result (batch,
    rows, columns). If `channelwise`, `a` has the columns too."""

    batch: int
    rows: int
    terms: int
    channelwise: bool = False


@Kernel
def contract(
    a: np.ndarray,
    b: np.ndarray,
    ranks: Ranks,
    out: Destination[np.ndarray],
    bias: np.ndarray | None = None,
    scale: float = 1.0,
) -> None:
    """`scale * a @ b + bias`, where several axes may play each role. The columns of `out` lie side by side."""
    batch, terms = math.prod(b.shape[: ranks.batch]), math.prod(b.shape[ranks.batch :][: ranks.terms])
    b = b.reshape(batch, terms, math.prod(b.shape[ranks.batch + ranks.terms :]))
    rows = math.prod(a.shape[ranks.batch :][: ranks.rows])
    if ranks.channelwise:
        result = np.einsum("brtc,btc->brc", a.reshape(batch, rows, *b.shape[1:]), b)
    else:
        result = a.reshape(batch, rows, terms) @ b
    arrays.store(out, (result * scale + (0 if bias is None else bias)).reshape(out.array.shape))


class Axes(NamedTuple):
    """Those that share a role, with their strides in elements."""

    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def run(self) -> int:
        """How many elements lie side by side."""
        run = 1
        for size, stride in reversed(list(zip(self.shape, self.strides, strict=True))):
            if size > 1 and stride != run:
                break
            run *= size
        return run

    @property
    def is_dense(self) -> bool:
        return self.run == self.size


class Table(int):
    """The address of an array that it keeps alive."""

    array: np.ndarray

    def __new__(cls, array: np.ndarray) -> "Table":
        table = super().__new__(cls, address_of(array))
        table.array = array
        return table

    def moved(self, places: int) -> "Table":
        return Table(self.array[places:])


@functools.lru_cache(1024)
def offsets_of(axes: Axes) -> Table:
    along = [np.arange(size, dtype=np.int64) * stride for size, stride in zip(*axes, strict=True)]
    return Table(functools.reduce(np.add.outer, along, np.zeros(1, np.int64)).reshape(-1))


def _by_role(shape: Shape, strides: Shape, itemsize: int, first: int, second: int) -> list[Axes]:
    steps = tuple(stride // itemsize for stride in strides)
    return [Axes(shape[part], steps[part]) for part in np.s_[:first, first : first + second, first + second :]]


def _tile_for(columns: int, dtype: DType, most_vectors: int = 4) -> Tile:
    """The widest that wastes little past the last column."""
    processor = jit.processor()
    lanes, widths = processor.vector_bytes // dtype.itemsize, range(1, min(most_vectors, processor.registers // 8) + 1)
    vectors = min(widths, key=lambda count: arrays.round_up(columns, count * lanes) * (1 + 0.2 / count))
    rows = min(8, 3 * processor.registers // 4 // vectors)
    return Tile(kind_of(dtype), lanes, rows, vectors, columns % (vectors * lanes) != 0)


class Plan:
    """For arrays of one layout."""

    def __init__(self, dtype: DType, ranks: Ranks, *layouts: tuple[Shape, Shape]) -> None:
        batch, rows, terms, _ = ranks
        a = _by_role(*layouts[0], dtype.itemsize, batch, rows)
        b = _by_role(*layouts[1], dtype.itemsize, batch, terms)
        out = _by_role(*layouts[2], dtype.itemsize, batch, rows)
        a[2] = Axes(a[2].shape[:terms], a[2].strides[:terms])
        self.batches, self.rows, self.terms, self.columns = (each.size for each in (*a, b[2]))
        self.kernel, self.tile = self._kernel_for(dtype, ranks, a[2], b[1], b[2])
        self.panels = -(-self.columns // self.tile.columns)
        self.parts, self.part_terms = self._parts()
        if self.parts > 1:  # each part has a dense result of its own
            out[:2] = Axes((self.batches,), (self.rows * self.columns,)), Axes((self.rows,), (self.columns,))
        self._tables = [offsets_of(each) for each in (*a, *b, *out[:2])]
        self._shares = functools.cache(self._shared_by)

    def _kernel_for(
        self, dtype: DType, ranks: Ranks, a_terms: Axes, terms: Axes, columns: Axes
    ) -> tuple[NativeKernel, Tile]:
        tile = _tile_for(self.columns, dtype, 2 if ranks.channelwise else 4)
        if ranks.channelwise:
            return gemm_kernels.channelwise(tile), tile
        packing: Packing = "transpose" if terms.run % tile.lanes == 0 else "gather"
        if self.rows <= _SKINNY and packing == "transpose" and a_terms.is_dense and terms.is_dense:
            tile = _tile_for(self.columns, dtype, 2)._replace(rows=_SKINNY)
            return gemm_kernels.skinny(tile), tile
        return gemm_kernels.tiled(tile, "copy" if columns.is_dense or columns.run % tile.lanes == 0 else packing), tile

    def _parts(self) -> tuple[int, int]:
        """By shape alone, since the parts decide the order of the sums."""
        tiles = self.batches * self.panels * -(-self.rows // (2 * _LEAST_ROWS))
        wanted = min(_ENOUGH_TILES // tiles, self.terms // _LEAST_TERMS) if self.tile.rows < _SKINNY else 1
        terms = arrays.round_up(-(-self.terms // max(1, wanted)), PANEL_DEPTH)
        return -(-self.terms // terms), terms

    def _shared_by(self, threads: int) -> tuple[int, int]:
        """The number of tasks, and the rows of each. Packing is repeated for every block of rows."""
        others = self.batches * self.parts * self.panels
        least = max(_LEAST_ROWS, _LEAST_WORK // (min(self.terms, self.part_terms) * self.tile.columns))
        blocks = max(-(-self.rows // _MOST_ROWS), min(-(-8 * (threads - 1) // others), self.rows // least))
        rows = arrays.round_up(-(-self.rows // blocks), self.tile.rows)
        return others * -(-self.rows // rows), rows

    def job(self, a: Array, b: Array, out: Destination, bias: Array | None, scale: float) -> Job:
        tasks, block_rows = self._shares(pool().size)
        operands = a, b, out.array, 0 if bias is None else bias, scale, bias is not None, out.add
        sizes = self.rows, self.columns, self.terms, block_rows, self.part_terms, out.array.size // self.parts
        return Job(self.kernel, tasks, (*operands, *self._tables, *sizes))


_plan = functools.lru_cache(4096)(Plan)


@launch.jobs_of(contract)
def contract_jobs(
    empty: Empty, a: Array, b: Array, ranks: Ranks, out: Destination, bias: Array | None = None, scale: float = 1.0
) -> list[Job] | None:
    if not (a.size and b.size):
        return None
    result = out.array
    plan = _plan(a.dtype, ranks, (a.shape, a.strides), (b.shape, b.strides), (result.shape, result.strides))
    if plan.parts == 1:
        return [plan.job(a, b, out, bias, scale)]
    rows = ranks.batch + ranks.rows
    parts, ones = empty((plan.parts, *result.shape), a.dtype), np.ones((plan.parts, *result.shape[rows:]), a.dtype)
    by_row = parts.transpose(*range(1, rows + 1), 0, *range(rows + 1, parts.ndim))
    adding = _plan(a.dtype, Ranks(0, rows, 1, True), *((x.shape, x.strides) for x in (by_row, ones, result)))
    return [plan.job(a, b, Destination(parts), bias, scale), adding.job(by_row, ones, out, None, 1.0)]


def _has_dense_columns(array: Array) -> bool:
    return array.shape[-1] == 1 or array.strides[-1] == array.dtype.itemsize


@launch.jobs_of(arrays.gemm)
def _gemm_jobs(
    empty: Empty, a: Array, b: Array, bias: Array | None = None, scale: float = 1.0, out: Destination | None = None
) -> list[Job] | None:
    if PREFERS_BLAS or out is None or min(a.ndim, b.ndim) < 2 or a.dtype not in (dtypes.float32, dtypes.float64):
        return None
    shapes = [(b, (*a.shape[:-2], a.shape[-1], b.shape[-1])), (out.array, (*a.shape[:-1], b.shape[-1]))]
    shapes += [] if bias is None else [(bias, b.shape[-1:])]
    if any((each.shape, each.dtype) != (shape, a.dtype) for each, shape in shapes):
        return None
    if not all(_has_dense_columns(each) for each, _ in shapes[1:]):
        is_transposed = bias is None and _has_dense_columns(out.array.swapaxes(-1, -2))
        a, b, result = (each.swapaxes(-1, -2) for each in (b, a, out.array))
        return _gemm_jobs(empty, a, b, None, scale, Destination(result, out.add)) if is_transposed else None
    return contract_jobs(empty, a, b, Ranks(a.ndim - 2, 1, 1), out, bias, scale)


@arrays.gemm.llvm
def gemm(
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    scale: float = 1.0,
    out: Destination[np.ndarray] | None = None,
) -> np.ndarray:
    """For the kernels that call it, such as a recurrent layer's. In a schedule it always has its `out`."""
    own = out or Destination(arrays.empty(a, (*a.shape[:-1], *b.shape[1:][-1:])))
    if (jobs := _gemm_jobs(np.empty, a, b, bias, scale, own)) is None:
        return arrays.gemm.forms["cpu"](a, b, bias, scale, out)
    launch.run(jobs)
    return own.array
