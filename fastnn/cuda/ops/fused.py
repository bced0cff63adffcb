"""Running a fused loop: one generated kernel and, if several blocks share a column, a second that finishes it."""

import ctypes
import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from fastnn.compiler import steps
from fastnn.compiler.fuse import Level
from fastnn.compiler.loop import Loop, LoopArguments
from fastnn.core import dtypes
from fastnn.cuda import codegen
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.geometry import Geometry, finishing, geometry_of
from fastnn.cuda.launch import KernelInstance, parameter_block


class Finisher(NamedTuple):
    launchable: KernelInstance
    geometry: Geometry
    level: Level

    @property
    def results(self) -> int:
        return self.geometry.addressing.outer * self.geometry.addressing.columns


def _generated(source: str, label: str) -> KernelInstance:
    return KernelInstance("fused.cu", "fused", (), text=source, title=label)


@functools.lru_cache(4096)
def _kernel(loop: Loop, multiprocessors: int) -> tuple[KernelInstance, Geometry]:
    geometry = geometry_of(loop, multiprocessors)
    label = "_".join(["fused", *(level.name.lower() + "s" for level in Level if level in loop.space.reduces)])
    return _generated(codegen.main_source(loop, geometry), label), geometry


@functools.lru_cache(4096)
def finishers_of(loop: Loop, main: Geometry, always: bool = False) -> list[Finisher]:
    levels = [each for each in (Level.COLUMN, Level.TOTAL) if loop.reductions(each)]
    geometries = {level: finishing(main, level) for level in levels if always or not codegen.is_whole(main, level)}
    sources = {level: codegen.finishing_source(loop, geometry, level) for level, geometry in geometries.items()}
    return [Finisher(_generated(sources[level], "finish"), geometries[level], level) for level in sources]


class LoopRun:
    """The arguments of a loop's kernels, in the order of `codegen.parameters_of`, with room for the blocks' shares."""

    def __init__(self, loop: Loop, arguments: LoopArguments[DeviceArray], finishers: Sequence[Finisher]) -> None:
        self.loop, self.finishers, self.backend = loop, finishers, arguments.arrays[0].backend
        counts = {each.level: each.geometry.rows * each.results for each in finishers}
        reductions = [loop.instructions[number] for number in loop.reductions(Level.COLUMN, Level.TOTAL)]
        self.shares = [self.backend.empty((counts.get(each.detail[1], 0),), each.dtype) for each in reductions]
        sizes: Counter[int] = Counter()
        for access in loop.accesses:
            sizes[access.array] += access.at.distinct // (8 if access.is_bits else 1)
        self.touched = [
            each.with_layout([min(sizes[place], each.size)], each.strides[:1])
            for place, each in enumerate(arguments.arrays)
        ]
        places = zip(arguments.arrays, arguments.offsets, strict=True)
        kinds = [
            ctypes.c_double if each.dtype == dtypes.float64 else ctypes.c_float
            for each in loop.instructions
            if each.op == "scalar"
        ]
        self.values = [
            *(ctypes.c_void_p(array.pointer + offset * array.dtype.itemsize) for array, offset in places),
            *(kind(scalar) for kind, scalar in zip(kinds, arguments.scalars, strict=True)),
            *(ctypes.c_void_p(noise.key.pointer) for noise in arguments.noises[:1]),
            *(ctypes.c_int64(word) for noise in arguments.noises for word in (noise.site, noise.first)),
            *(ctypes.c_void_p(each.pointer) for each in self.shares),
        ]

    def values_for(self, geometry: Geometry) -> list[object]:
        return [*self.values, ctypes.c_int64(geometry.rows), ctypes.c_uint32(geometry.parts)]

    def start(self, launchable: KernelInstance, geometry: Geometry, touched: Sequence[DeviceArray]) -> None:
        extents = (geometry.blocks, 1, 1), (geometry.lanes, geometry.down, 1)
        self.backend.execute(launchable, (*extents, parameter_block(self.values_for(geometry))), touched)

    def finish(self) -> None:
        for each in self.finishers:
            small = [array for array in self.touched if array.size <= each.results]
            with self.backend.side_stream(*self.shares, *small) if self.loop.finishes_on_side else nullcontext():
                self.start(each.launchable, each.geometry, self.shares)


@steps.run_loop.cuda
def run_loop(anchor: DeviceArray, loop: Loop, arguments: LoopArguments[DeviceArray]) -> None:
    launchable, geometry = _kernel(loop, anchor.backend.runtime.multiprocessors)
    run = LoopRun(loop, arguments, finishers_of(loop, geometry))
    run.start(launchable, geometry, run.touched)
    run.finish()
