"""Running a fused loop."""

import functools

from fastnn.compiler import steps
from fastnn.compiler.fuse import Level
from fastnn.compiler.loop import Loop, LoopArguments
from fastnn.core import dtypes
from fastnn.core.backend import Array
from fastnn.cpu import codegen, jit, launch
from fastnn.cpu.geometry import geometry_of
from fastnn.cpu.launch import Empty, Job, NativeKernel


class CompiledLoop:
    def __init__(self, loop: Loop) -> None:
        geometry = geometry_of(loop, jit.processor().vector_bytes)
        self.kernels = [(NativeKernel(codegen.main_kernel(loop, geometry)), geometry.tasks)]
        for level, tasks in ((Level.COLUMN, geometry.outer * geometry.strips), (Level.TOTAL, 1)):
            if loop.reductions(level):
                self.kernels.append((NativeKernel(codegen.finishing_kernel(loop, geometry, level)), tasks))
        sizes = {Level.COLUMN: geometry.outer * geometry.parts * codegen.padded_columns(geometry)}
        spanning = [loop.instructions[number] for number in loop.reductions(*codegen.SPANNING)]
        self.shares = [((sizes.get(each.detail[1], geometry.tasks),), each.dtype) for each in spanning]


_compiled = functools.lru_cache(4096)(CompiledLoop)


@launch.jobs_of(steps.run_loop)
def loop_jobs(empty: Empty, anchor: Array, loop: Loop, arguments: LoopArguments) -> list[Job] | None:
    """None for a loop on 16-bit floats, which the CPU only converts, and rarely."""
    rounded = [each.detail for each in loop.instructions if each.op == "round"]
    if not loop.space.size or {*rounded, *(each.dtype for each in arguments.arrays)} & {*dtypes.HALVES}:
        return None
    compiled, (arrays, offsets, scalars, noises) = _compiled(loop), arguments
    starts = [launch.moved(array, offset) for array, offset in zip(arrays, offsets, strict=True)]
    words: list[launch.Word] = [*starts, *scalars, *noises, *(empty(*each) for each in compiled.shares)]
    return [Job(kernel, tasks, words) for kernel, tasks in compiled.kernels]
