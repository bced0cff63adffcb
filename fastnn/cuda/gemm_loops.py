"""CUDA source for a fused loop that is a GEMM's prologue or epilogue: the holes of `kernels/gemm_loop.cu`."""

import functools
import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn.compiler.fuse import Level
from fastnn.compiler.gemm_step import Joined
from fastnn.compiler.loop import Access, Output
from fastnn.core.arrays import round_up
from fastnn.cuda import codegen
from fastnn.cuda.addressing import Addressing
from fastnn.cuda.geometry import Geometry, is_streamed
from fastnn.cuda.launch import C_TYPES

_MOST_STREAMS = 4
_MOST_STAGED = 2
_HELD_REGISTERS = 36  # for the inputs that are on their way


class Placement(NamedTuple):
    """Of a loop among the matrix's columns: its own column c is in the tile that has column first + c × spread."""

    columns: int
    first: int = 0
    spread: int = 1


@functools.lru_cache(1024)
def placement_of(joined: Joined, columns: int, tile_width: int) -> Placement | None:
    """None if a slice's column reads from two tiles."""
    if not joined.slice:
        return Placement(columns)
    width, reads = joined.slice
    at, own, wanted = Addressing(joined.loop.space.size, 1, width, 8), np.arange(width), []
    for access, column in reads:
        is_read = np.full(width, True)
        for index, low, high in access.guards:
            is_read &= at.variance(index).row | ((low <= index.at(own)) & (index.at(own) < high))
        wanted.append(np.stack([own, column.at(own)])[:, is_read])
    readers, read = np.concatenate(wanted, 1)
    least, greatest = int(read.min(initial=columns)), int(read.max(initial=0))
    if width % 8 or least < 0 or greatest >= columns or not all(at.is_aligned(column) for _, column in reads):
        return None
    spreads = (1, 2, 4) if tile_width > 64 else (1, 2)  # a thread must have a batch of rows
    for first, spread in itertools.product((least, least // 64 * 64), spreads):
        in_one_tile = np.array_equal((first + readers * spread) // tile_width, read // tile_width)
        if in_one_tile and first % (8 * spread) == 0 and first + width * spread <= round_up(columns, tile_width):
            return Placement(width, first, spread)
    return None


def streams_of(joined: Joined) -> list[Access]:
    """The large inputs that come from memory."""
    return [each for each in joined.loop.loads if each.array not in joined.places and is_streamed(each, joined.loop)]


def staged_inputs(prologue: Joined) -> list[Access]:
    """Those that TMA brings to it, since they lie as `a` does. None if another is larger than a mask of bits."""
    a = next(each.access for each in prologue.loop.outputs if each.access.array in prologue.places)
    large = [each for each in streams_of(prologue) if not each.is_bits]
    like_a = all(each._replace(array=a.array) == a._replace(alignment=16) for each in large)
    return large if like_a and len(large) <= _MOST_STAGED else []


def fits(joined: Joined, columns: int) -> bool:
    loop, streams = joined.loop, streams_of(joined)
    at = Addressing(loop.space.size, 1, columns, 8)
    stores = [output.access for output in loop.outputs if output.level is Level.ELEMENT]
    narrow = all(each.dtype.itemsize < 8 or each.op == "index" for each in loop.instructions)
    return narrow and len(streams) <= _MOST_STREAMS and all(at.is_aligned(each.at) for each in (*streams, *stores))


class _Writer(codegen.KernelWriter):
    """The arrays that the loop shares with the GEMM are in the tile."""

    def __init__(self, joined: Joined, geometry: Geometry, in_tile: Sequence[int]) -> None:
        super().__init__(joined.loop, geometry)
        self.joined, self.in_tile = joined, in_tile
        self.streams = [each for each in streams_of(joined) if each.array not in in_tile]

    def load(self, number: int, access: Access) -> str:
        if access.array not in self.in_tile or not (self.joined.slice or is_streamed(access, self.loop)):
            return super().load(number, access)
        if self.joined.slice:
            place = f"at_column(nth, {self.at.text(dict(self.joined.slice.reads)[access])})"
        else:
            place = f"at(nth, {self.in_tile.index(access.array)})"
        self.run.lines.append(f"Packed<{C_TYPES[access.dtype]}, 8> v{number} = tile.{place};")
        return self.run.names.setdefault(number, f"v{number}[i]")

    def is_fetched_ahead(self, access: Access) -> bool:
        """So is a table with a line for each row, such as rotary positions: so few warps would hide no wait for it."""
        by_row = self.at.variance(access.at).element and np.ptp(access.at.at(np.array([0, self.at.columns]))) > 0
        return super().is_fetched_ahead(access) or bool(self.joined.slice and by_row)

    def store_run(self, output: Output, after: list[str], condition: str, keep: str = "") -> None:
        is_shared = output.access.array in self.joined.places
        super().store_run(output, after if self.joined.stores or not is_shared else [], condition, keep)
        after += [f"tile.put(nth, out{output.access.array});"] * is_shared

    def prefetches(self) -> str:
        lines = [self.prefetch(each) for each in self.streams if not each.guards]
        return textwrap.indent("\n".join(lines), " " * 8)


@functools.lru_cache(1024)
def source_of(joined: Joined, name: str, placement: Placement, parts: int) -> tuple[str, Geometry]:
    """It defines `Loop` in the namespace `name`. Its `Arguments` are the values of a `LoopRun`."""
    loop, columns = joined.loop, placement.columns
    geometry = Geometry(Addressing(loop.space.size, 1, columns, 8), loop.space.size // columns, 16, 8, parts=parts)
    in_tile = [each.array for each in staged_inputs(joined)] if name == "prologue" else joined.places
    writer = _Writer(joined, geometry, in_tile)
    writer.write_passes()
    writer.write_shares(Level.COLUMN, is_whole=False)
    ahead = [each for each in loop.loads if each.array not in in_tile and writer.is_fetched_ahead(each)]
    held = sum(1 if each.is_bits else 2 * each.dtype.itemsize for each in ahead)
    return writer.source(
        "gemm_loop.cu",
        name=name,
        **placement._asdict(),
        members="; ".join([*codegen.parameters_of(loop), *writer.share_parameters()]),
        batch=4 if 4 * held <= _HELD_REGISTERS else 2,
        prefetches=writer.prefetches(),
    ), geometry
