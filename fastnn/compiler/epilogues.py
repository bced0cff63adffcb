"""A loop that walks a GEMM's result in order becomes that GEMM's epilogue, where the device has a kernel for it.

The result is then never read back, and is not written either unless something else needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Level
from fastnn.compiler.graph import Buffer, Call, Memory, View, substituted, views_in, whole
from fastnn.compiler.hazards import overlap
from fastnn.compiler.loop import Loop, LoopArguments, Output
from fastnn.compiler.steps import Arrays, CallStep, LoopStep, Step, array_of, run_loop
from fastnn.core import trees
from fastnn.core.backend import Backend, Kernel

_REACH = 8  # steps that a GEMM may move down


@Kernel
def gemm_into_loop(
    anchor: np.ndarray,
    kernel: Kernel[..., Any],
    operands: Mapping[str, object],
    loop: Loop,
    arguments: LoopArguments[np.ndarray],
    place: int,
) -> None:
    """The loop's array number `place` is the result of `kernel`."""
    given = [*arguments.arrays[:place], kernel.by_name(operands).reshape(-1), *arguments.arrays[place + 1 :]]
    run_loop(anchor, loop, arguments._replace(arrays=given))


@dataclass(eq=False)
class GemmStep(LoopStep):
    call: Call  # of a linear layer or a convolution, with nowhere to put its result
    place: int

    def run(self, arrays: Arrays, backend: Backend) -> None:
        assert isinstance(self.call.function, Kernel)
        own = {each: arrays[each] for each in self.buffers}
        anchor = next(iter(own.values()))
        given = self.arguments({self.lowered.arrays[self.place][0]: anchor, **own}, backend)
        operands = trees.mapped(lambda view: array_of(view, arrays), self.call.arguments, View)
        gemm_into_loop(anchor, self.call.function, operands, self.lowered.loop, given, self.place)

    @property
    def read_across_threads(self) -> list[Buffer]:
        return [view.buffer for view in views_in(self.call.arguments)]

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        call = replace(self.call, arguments=substituted(self.call.arguments, rename))
        return {**super()._renamed_work(rename), "call": call}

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
            if merged and is_free and backend.takes_epilogue(merged.call, merged.lowered.loop, merged.place):
                del result[-back]
                step = merged
                break
        result.append(step)
    return result


def _depends(later: Step, gemm: Step) -> bool:
    touched = any(buffer is gemm.targets[0].buffer for buffer in later.buffers)
    return touched or any(overlap(target, source) for target in later.targets for source in gemm.sources)


def _merged(gemm: Step, step: LoopStep, uses: Counter[Buffer]) -> GemmStep | None:
    if not isinstance(gemm, CallStep) or not getattr(gemm.call.function, "is_gemm", False) or gemm.side:
        return None
    given, (loop, places, *_) = dict(gemm.call.arguments), step.lowered
    out, adds = given.pop("out", None) or (gemm.call.results[0], False)
    result, space, in_order = out.buffer, loop.space, indices.identity(loop.space.size)
    reads = [access for access in loop.loads if places[access.array][0] is result]
    if not reads or adds or result.dtype != views_in(given)[0].buffer.dtype:
        return None
    if (
        not isinstance(result, Memory)
        or result.external
        or not out.read == whole(result)._replace(at=in_order) == whole(result)
        or any((access.at, access.guards, places[access.array][1]) != (in_order, (), 0) for access in reads)
        or not space.reduces <= {Level.COLUMN}
        or (space.outer, space.columns) not in ((1, 0), (1, out.shape[-1]))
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
        Call(gemm.call.function, given),
        reads[0].array,
        origin=step.origin._replace(op=f"{gemm.origin.op.removesuffix(' backward')}+{step.origin.op}"),
        sources=[each for each in (*gemm.sources, *step.sources) if each.buffer is not result],
        targets=targets,
        is_backward=gemm.is_backward,
    )
