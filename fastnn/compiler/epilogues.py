"""A loop that walks a GEMM's result in order becomes that GEMM's epilogue, where the device has a kernel for it.

The result is then never read back, and is not written either unless something else needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Level
from fastnn.compiler.graph import Buffer, Memory, View, substituted, views_in, whole
from fastnn.compiler.hazards import overlap
from fastnn.compiler.loop import Loop, LoopArguments, Output
from fastnn.compiler.steps import Arrays, CallStep, LoopStep, Step, array_of, run_loop
from fastnn.core import arrays as kernels
from fastnn.core.backend import Backend, Kernel

_REACH = 8  # steps that a GEMM may move down


@Kernel
def gemm_into_loop(
    a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, loop: Loop, arguments: LoopArguments[np.ndarray], place: int
) -> None:
    """The loop's array number `place` is `a @ b + bias`."""
    given = [*arguments.arrays[:place], kernels.gemm(a, b, bias).reshape(-1), *arguments.arrays[place + 1 :]]
    run_loop(a, loop, arguments._replace(arrays=given))


@dataclass(eq=False)
class GemmStep(LoopStep):
    operands: tuple[View, View, View | None]  # a, b and the bias
    place: int

    def run(self, arrays: Arrays, backend: Backend) -> None:
        a, b = (array_of(each, arrays) for each in self.operands[:2])
        bias = None if self.operands[2] is None else array_of(self.operands[2], arrays)
        given = self.arguments(
            {self.lowered.arrays[self.place][0]: a, **{each: arrays[each] for each in self.buffers}}, backend
        )
        gemm_into_loop(a, b, bias, self.lowered.loop, given, self.place)

    @property
    def read_across_threads(self) -> list[Buffer]:
        return [view.buffer for view in views_in(self.operands)]

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        return {**super()._renamed_work(rename), "operands": substituted(self.operands, rename)}

    def __str__(self) -> str:
        return f"gemm+{super().__str__()}"


def fuse_epilogues(steps: Sequence[Step], backend: Backend) -> list[Step]:
    uses = Counter(buffer for step in steps for buffer in step.buffers)
    result: list[Step] = []
    for step in steps:
        for back in range(1, min(_REACH, len(result)) + 1) if type(step) is LoopStep and not step.side else ():
            assert isinstance(step, LoopStep)
            merged, between = _merged(result[-back], step, uses), result[len(result) - back + 1 :]
            is_free = merged and not any(_depends(each, result[-back]) for each in between)
            if merged and is_free and backend.takes_epilogue(*merged.operands[:2], merged.lowered.loop, merged.place):
                del result[-back]
                step = merged
                break
        result.append(step)
    return result


def _depends(later: Step, gemm: Step) -> bool:
    touched = any(buffer is gemm.targets[0].buffer for buffer in later.buffers)
    return touched or any(overlap(target, source) for target in later.targets for source in gemm.sources)


def _as_matrix(view: View) -> View | None:
    is_one = all(size == 1 for size in view.shape[:-2])
    return replace(view, shape=view.shape[-2:], strides=view.strides[-2:]) if is_one else None


def _merged(gemm: Step, step: LoopStep, uses: Counter[Buffer]) -> GemmStep | None:
    if not isinstance(gemm, CallStep) or gemm.call.function is not kernels.gemm or gemm.side:
        return None
    given, (loop, places, *_) = gemm.call.arguments, step.lowered
    (out, adds), a, b = given["out"], _as_matrix(given["a"]), _as_matrix(given["b"])
    result, in_order = out.buffer, indices.identity(loop.space.size)
    reads = [access for access in loop.loads if places[access.array][0] is result]
    if not (reads and a and b) or adds or given.get("scale", 1) != 1 or result.dtype != a.buffer.dtype:
        return None
    operands, space = (a, b, given.get("bias")), loop.space
    if (
        not isinstance(result, Memory)
        or result.external
        or not out.read == whole(result)._replace(at=in_order) == whole(result)
        or any((access.at, access.guards, places[access.array][1]) != (in_order, (), 0) for access in reads)
        or not space.reduces <= {Level.COLUMN}
        or (space.outer, space.columns) not in ((1, 0), (1, b.shape[1]))
        or any(overlap(target, source) for target in step.targets for source in gemm.sources)
    ):
        return None
    targets, lowered = step.targets, step.lowered
    if uses[result] > 2:  # something else reads it too
        value = next(
            number for number, each in enumerate(loop.instructions) if each.detail == reads[0] and each.op == "load"
        )
        outputs = (*loop.outputs, Output(reads[0]._replace(array=len(places)), value, Level.ELEMENT, False))
        loop = Loop(space, loop.instructions, outputs, loop.finishes_on_side)
        targets, lowered = [*targets, whole(result)], lowered._replace(loop=loop, arrays=[*places, (result, 0)])
    return GemmStep(
        lowered,
        operands,
        reads[0].array,
        origin=step.origin._replace(op=f"{gemm.origin.op.removesuffix(' backward')}+{step.origin.op}"),
        sources=[each for each in (*gemm.sources, *step.sources) if each.buffer is not result],
        targets=targets,
        is_backward=gemm.is_backward,
    )
