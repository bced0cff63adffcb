"""A loop whose result is only converted to FP8 moves into the kernel that converts it, and stores no 16-bit copy.

A scale follows from the largest value, which is known only after a pass. So that pass converts with the last run's
scale, and is repeated if that turns out wrong. The results never depend on the guess, and no checkpoint needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Level
from fastnn.compiler.graph import Buffer, Memory, View, substituted
from fastnn.compiler.index import canonical
from fastnn.compiler.loop import Loop, LoopArguments, Output, copying_loop
from fastnn.compiler.lower import Lowered
from fastnn.compiler.plan import is_external
from fastnn.compiler.steps import Arrays, CallStep, LoopStep, Step, array_of, run_loop
from fastnn.core import arrays as kernels
from fastnn.core import fp8, trees
from fastnn.core.backend import Array, Backend, Kernel
from fastnn.core.dtypes import DType

_MOST_BANDS = 2  # each takes a tile of shared memory


@Kernel
def quantize_loop(
    guess: np.ndarray, loop: Loop, arguments: LoopArguments[np.ndarray], out: fp8.Quantized[np.ndarray]
) -> None:
    """But for its column sums, the loop writes bands of the matrix to convert. `guess` is left holding the scale."""
    values, written = kernels.empty(guess, (out.plain.size,)), {band.access.array for band in bands_of(loop)}
    given = [values if place in written else array for place, array in enumerate(arguments.arrays)]
    run_loop(guess, with_bands_in(loop, values.dtype), arguments._replace(arrays=given))
    fp8.quantize(values.reshape(out.plain.shape), out)
    kernels.assign(guess, out.scale)


@dataclass(eq=False)
class QuantizeStep(LoopStep):
    out: fp8.Quantized  # of views
    guess: Array

    def run(self, arrays: Arrays, backend: Backend) -> None:
        out = trees.mapped(lambda view: array_of(view, arrays), self.out, View)
        quantize_loop(self.guess, self.lowered.loop, self.arguments(arrays, backend), out)

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        return {**super()._renamed_work(rename), "out": substituted(self.out, rename)}

    def __str__(self) -> str:
        return f"{super().__str__()}+quantize"


def bands_of(loop: Loop) -> list[Output]:
    return [output for output in loop.outputs if output.level is Level.ELEMENT]


def with_bands_in(loop: Loop, dtype: DType) -> Loop:
    bands = {band: band._replace(access=band.access._replace(dtype=dtype)) for band in bands_of(loop)}
    return Loop(
        loop.space, loop.instructions, tuple(bands.get(each, each) for each in loop.outputs), loop.finishes_on_side
    )


def fuse_quantization(steps: Sequence[Step], backend: Backend) -> list[Step]:
    uses = Counter(buffer for step in steps for buffer in step.buffers)
    makers = {target.buffer: step for step in steps for target in step.targets}
    result: dict[Step, Step] = {}
    for step in steps:
        if not isinstance(step, CallStep) or step.call.function is not fp8.quantize:
            result[step] = step
            continue
        x, out = step.call.arguments["x"], step.call.arguments["out"]
        maker = makers.get(x.buffer)
        first = maker if type(maker) is LoopStep and uses[x.buffer] == 2 and _makes_only(maker, x) else step
        lowered = first.lowered if isinstance(first, LoopStep) else _copy_of(x, out.plain)
        written = {band.access.array for band in bands_of(lowered.loop)}
        places = [(out.plain.buffer if n in written else each, at) for n, (each, at) in enumerate(lowered.arrays)]
        made = {target.buffer for target in step.targets}
        result[first] = QuantizeStep(
            lowered._replace(arrays=places),
            out,
            backend.upload(np.ones(1, np.float32)),
            origin=first.origin,
            sources=[source for source in first.sources if source.buffer not in made],
            targets=[*step.targets, *(each for each in first.targets if each.buffer not in {x.buffer, *made})],
            side=step.side,
            is_backward=step.is_backward,
        )
    return list(result.values())


def _copy_of(x: View, plain: View) -> Lowered:
    address = (x.buffer.address if isinstance(x.buffer, Memory) else 0) + x.offset * x.buffer.dtype.itemsize
    loop = copying_loop(x.shape, x.strides, x.buffer.dtype, address)
    return Lowered(loop, [(x.buffer, x.offset), (plain.buffer, 0)], [], [])


def _makes_only(step: LoopStep, x: View) -> bool:
    """Whether all that it does is to write `x`, in bands of columns, and to reduce down those columns."""
    (loop, places, *_), (rows, columns) = step.lowered, x.shape
    bands, space = bands_of(loop), loop.space
    if not 1 <= len(bands) <= _MOST_BANDS or step.side or is_external(x.buffer):
        return False
    width = columns // len(bands)
    return (
        x.is_whole
        and space.reduces <= {Level.COLUMN}
        and (space.size, space.outer, space.columns or width) == (rows * width, 1, width)
        and all(source.buffer is not x.buffer for source in step.sources)
        and {places[band.access.array] for band in bands} == {(x.buffer, at) for at in range(0, columns, width)}
        and all(band.access.at == canonical(indices.strided((rows, width), (columns, 1))) for band in bands)
    )
