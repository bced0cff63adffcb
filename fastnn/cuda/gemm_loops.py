"""CUDA source for a fused loop that is a GEMM's prologue or epilogue: the holes of `kernels/gemm_loop.cu`."""

import functools
import textwrap
from collections.abc import Sequence
from typing import Literal

from fastnn.compiler.fuse import Level
from fastnn.compiler.gemm_step import Joined
from fastnn.compiler.loop import Access, Output
from fastnn.cuda import codegen
from fastnn.cuda.addressing import Addressing
from fastnn.cuda.geometry import Geometry, is_streamed
from fastnn.cuda.launch import C_TYPES

Role = Literal["prologue", "epilogue"]

_MOST_STREAMS = 4
_MOST_STAGED = 2
_HELD_REGISTERS = 36  # for the inputs that are on their way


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
        if access.array not in self.in_tile or not is_streamed(access, self.loop):
            return super().load(number, access)
        band = self.in_tile.index(access.array)
        self.run.lines.append(f"Packed<{C_TYPES[access.dtype]}, 8> v{number} = tile.at(nth, {band});")
        return self.run.names.setdefault(number, f"v{number}[i]")

    def store_run(self, output: Output, after: list[str], condition: str, keep: str = "") -> None:
        is_shared = output.access.array in self.joined.places
        super().store_run(output, after if self.joined.stores or not is_shared else [], condition, keep)
        after += [f"tile.put(nth, out{output.access.array});"] * is_shared

    def prefetches(self) -> str:
        lines = [self.prefetch(each) for each in self.streams if not each.guards]
        return textwrap.indent("\n".join(lines), " " * 8)


@functools.lru_cache(1024)
def source_of(joined: Joined, role: Role, columns: int, tiles_down: int) -> tuple[str, Geometry]:
    """It defines `Loop`, in a namespace named for the role. Its members are the values of a `LoopRun`."""
    loop, rows = joined.loop, joined.loop.space.size // columns
    geometry = Geometry(Addressing(loop.space.size, 1, columns, 8), rows, 16, 8, parts=tiles_down)
    in_tile = joined.places if role == "epilogue" else [each.array for each in staged_inputs(joined)]
    writer = _Writer(joined, geometry, in_tile)
    writer.write_passes()
    writer.write_shares(Level.COLUMN, is_whole=False)
    held = sum(1 if each.is_bits else 2 * each.dtype.itemsize for each in writer.streams)
    return writer.source(
        "gemm_loop.cu",
        role=role,
        members="; ".join([*codegen.parameters_of(loop), *writer.share_parameters()]),
        batch=8 if role == "prologue" and held else 4 if 4 * held <= _HELD_REGISTERS else 2,
        prefetches=writer.prefetches(),
    ), geometry
