"""How a fused loop is shared out among threads: the `Tile` of `kernels/fused.cuh`. Only shapes decide it."""

from dataclasses import dataclass, replace

from fastnn.compiler.fuse import Level
from fastnn.compiler.loop import Access, Loop
from fastnn.cuda.addressing import Addressing
from fastnn.cuda.launch import THREADS, blocks_for

_SMALL = 1 << 13  # elements, up to which latency counts for more than bandwidth
_WIDEST_HOISTED = 1 << 14  # columns
_REGISTERS = 1 << 16  # of a multiprocessor
_MOST_PARTS = 1024
_CACHED = 10 << 20  # elements, up to which much of a loop's input is in the L2 cache already


@dataclass(frozen=True)
class Geometry:
    addressing: Addressing
    rows: int  # of each outer matrix
    lanes: int
    down: int
    items: int = 1
    depth: int = 1  # rows in flight
    parts: int = 1  # blocks down a column
    resident: int = 0  # blocks that a multiprocessor must hold, if the grid is one wave
    whole_rows: bool = False
    holds_rows: bool = True  # in registers; otherwise each pass reads the row again, from the L2 cache
    reversed: bool = False

    @property
    def prefetches(self) -> bool:
        """Its next row, into the L2 cache: the few threads of one wave leave memory idle while they work."""
        return self.whole_rows and self.resident > 0 and self.addressing.size > _CACHED

    @property
    def blocks(self) -> int:
        at = self.addressing
        return at.outer * self.parts * blocks_for(at.columns, self.lanes * self.items * at.vector)


def is_streamed(access: Access, loop: Loop) -> bool:
    """Whether it comes from memory, rather than from a cache."""
    return 8 * access.at.distinct > loop.space.size


def geometry_of(loop: Loop, multiprocessors: int) -> Geometry:
    size = loop.space.size
    outer, columns = (loop.space.outer, loop.space.columns) if loop.space.columns else _free_shape(loop)
    is_wide = size > _SMALL or Level.ROW in loop.space.reduces or any(each.is_bits for each in loop.accesses)
    vector = next(each for each in (8, 4, 2, 1) if columns % each == 0) if is_wide else 1
    addressing, rows = Addressing(size, outer, columns, vector), size // outer // columns
    streams = [each for each in loop.loads if is_streamed(each, loop) and not each.is_bits]
    if Level.ROW in loop.space.reduces and size > columns:  # so that a row's sum has one order, however few the rows
        streams = [each for each in streams if each.at.distinct > columns]
    held = max(4, sum(max(1, vector * each.dtype.itemsize // 4) for each in streams))  # registers for a run of each
    if Level.ROW in loop.space.reduces:
        geometry = _along_rows(addressing, rows, held, bool(loop.reductions(Level.COLUMN)))
    else:
        geometry = _down_columns(addressing, rows, held, bool(loop.reductions(Level.COLUMN, Level.TOTAL)))
    if _transposed_columns(loop) == columns and not geometry.whole_rows and rows >= THREADS:
        # A warp takes a few columns of many rows, so that it uses all of each line that it touches, on both sides.
        lanes = min(32 // vector if vector > 2 else 8, columns // vector)
        geometry = replace(geometry, lanes=lanes, down=THREADS // lanes, depth=min(geometry.depth, 2))
    batches = blocks_for(rows, geometry.down * geometry.depth)
    if not loop.reductions(Level.COLUMN, Level.TOTAL):
        # Threads take more rows, to pay for their coefficients, once the GPU is full.
        twice = geometry.depth > 1 and size // vector >= 16 * 2048 * multiprocessors
        return replace(geometry, parts=blocks_for(batches, 1 + twice))
    # One wave, of as many blocks as the registers hold: a second, partial wave would idle most multiprocessors.
    threads = geometry.lanes * geometry.down
    resident = max(
        1, min(_REGISTERS // (blocks_for(threads, 32) * 32 * _registers(loop, geometry, held)), 1024 // threads)
    )
    least = 1 if geometry.whole_rows else blocks_for(8, geometry.depth)
    parts = min(blocks_for(batches, least), resident * multiprocessors // geometry.blocks, _MOST_PARTS)
    return replace(geometry, parts=max(1, parts), resident=resident, reversed=not geometry.whole_rows)


def _free_shape(loop: Loop) -> tuple[int, int]:
    """With no reduction to settle it, the (outer, columns) that keep the most broadcast operands in registers."""
    size, outer, columns = loop.space.size, 1, 0
    if turned := _transposed_columns(loop):
        return 1, turned
    for access in loop.loads:
        digits = [digit for _, digit in access.at.terms]
        if not digits or is_streamed(access, loop) or any(digit.of for digit in digits):
            continue
        top = digits.pop() if len(digits) > 1 and digits[-1].low * digits[-1].size == size else None
        high = digits[-1].low * digits[-1].size
        if columns <= high <= _WIDEST_HOISTED and size % high == 0 and high % 8 == 0 and size >= 16 * high:
            fits = top is not None and top.low % high == 0 and top.low >= 16 * high
            outer, columns = size // top.low if top and fits else outer if high == columns else 1, high
    if not columns and Level.TOTAL in loop.space.reduces:
        columns = next(
            (each for each in range(min(size, 2048), 0, -1) if size % each == 0 and each % 8 == size % 8 == 0), 1
        )
    return outer, columns or size


def _transposed_columns(loop: Loop) -> int:
    """If a large array lies across the loop, so that its neighbours are a row apart: that row's length."""
    for access in loop.accesses:
        along = [digit for stride, digit in access.at.terms if stride == 1 and digit.of is None]
        if along and is_streamed(access, loop) and along[0].low >= 8 and along[0].size >= 8:
            return along[0].low * (loop.space.size % along[0].low == 0 and access.at.terms[0][1].low == 1)
    return 0


def _along_rows(addressing: Addressing, rows: int, held: int, sums_columns: bool) -> Geometry:
    runs = addressing.columns // addressing.vector
    wanted = blocks_for(runs, 3 if held <= 16 else 2 if held <= 24 else 1)
    lanes = _power_of_two_from(wanted) if wanted <= 32 else min(blocks_for(wanted, 32) * 32, 1024)
    items = blocks_for(runs, lanes)
    holds = sums_columns or lanes < 1024 or (items <= 8 and items * held <= 32)
    return Geometry(addressing, rows, lanes, max(1, 128 // lanes), items, whole_rows=True, holds_rows=holds)


def _down_columns(addressing: Addressing, rows: int, held: int, reduces: bool) -> Geometry:
    runs = addressing.columns // addressing.vector
    if rows == 1:
        return Geometry(addressing, rows, min(THREADS, runs), 1)
    # The widest block that leaves few lanes idle. Its rows are then whole lines of memory.
    widths = [32, 16, *range(min(runs, 64), 7, -1)] if runs > 32 else [runs]
    lanes = next((each for each in widths if runs % each == 0 and THREADS % each <= THREADS // 16), min(runs, 32))
    down = min(THREADS // lanes, _power_of_two_from(rows))
    if down * lanes < THREADS // 2:
        lanes = min(runs, THREADS // down)
    depth = max(1, min(32 // held, 8 if reduces else 4, rows // down))
    return Geometry(addressing, rows, lanes, down, depth=depth)


def finishing(main: Geometry, level: Level) -> Geometry:
    """For the kernel that combines what the blocks leave. Only latency counts, so a thread gets one batch of loads."""
    at, parts = main.addressing, main.parts if level is Level.COLUMN else main.blocks
    addressing = replace(at, vector=1) if level is Level.COLUMN else Addressing(at.size, 1, 1, 1)
    down = min(_power_of_two_from(blocks_for(parts, 8)), 128)
    return Geometry(addressing, parts, min(max(8, 128 // down), addressing.columns), down)


def _registers(loop: Loop, geometry: Geometry, held: int) -> int:
    """An estimate, for each thread."""
    at = geometry.addressing
    hoisted = sum(not at.variance(each.at).row and at.variance(each.at).element for each in loop.loads)
    kept = len(loop.reductions(Level.COLUMN)) + hoisted * (geometry.items == 1)
    stored = sum(output.level is Level.ELEMENT and not output.access.is_bits for output in loop.outputs)
    slow = sum(each.op in ("exp", "sigmoid", "tanh", "normal_cdf", "erf", "draw") for each in loop.instructions)
    wide = 2 if any(each.dtype.itemsize == 8 for each in loop.instructions) else 1
    base = 32 if geometry.whole_rows else 8
    return wide * (base + geometry.items * (geometry.depth * held + kept * at.vector) + 8 * stored + 8 * min(slow, 3))


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
