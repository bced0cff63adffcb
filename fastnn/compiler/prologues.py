"""A pointwise loop that makes a GEMM's `a` becomes that GEMM's prologue, where the device has a kernel for it.

The GEMM then never reads `a` back, and writes it only if something else needs it, as the weight's gradient does.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fastnn.compiler import index as indices
from fastnn.compiler.gemm_step import GemmStep, Joined, without_result
from fastnn.compiler.graph import Buffer
from fastnn.compiler.hazards import any_overlap
from fastnn.compiler.loop import copying_loop
from fastnn.compiler.lower import Lowered
from fastnn.compiler.plan import is_external
from fastnn.compiler.steps import LoopStep, PauseStep, Step
from fastnn.core import arrays
from fastnn.core.backend import Backend

_REACH = 12  # steps that a loop may move down


def fuse_prologues(steps: Sequence[Step], backend: Backend) -> list[Step]:
    uses = Counter(buffer for step in steps for buffer in step.buffers)
    result: list[Step] = []
    for step in steps:
        result.append(step)
        if not (gemm := _with_epilogue(step)) or gemm.call.function is not arrays.gemm:
            continue
        recent = range(max(0, len(result) - 1 - _REACH), len(result) - 1)
        at = next((n for n in reversed(recent) if result[n].writes(gemm.call.arguments["a"].buffer)), None)
        if at is None or not (merged := _merged(result[at], gemm, uses)):
            continue
        if not backend.fuses_gemm(merged.call, merged.prologue, merged.epilogues):
            continue
        between, waiting = result[at + 1 : -1], _waiting_for(result[at], result[at + 1 : -1])
        if not any(isinstance(each, PauseStep) or (each in waiting and gemm.must_follow(each)) for each in between):
            result[at:] = [*(each for each in between if each not in waiting), merged, *waiting]
    return result


def _with_epilogue(step: Step) -> GemmStep | None:
    """A GEMM that has none gets one that only stores its result."""
    if isinstance(step, GemmStep):
        return step
    if not (found := without_result(step)) or is_external(found[1].buffer):
        return None
    call, result = found[0], found[1].buffer
    lowered = Lowered(copying_loop((result.size,), (1,), result.dtype, 0), [(result, 0)] * 2, [], [])
    sources = [each for each in step.sources if each.buffer is not result]
    return GemmStep(
        lowered, call, (0,), origin=step.origin, sources=sources, targets=step.targets, is_backward=step.is_backward
    )


def _waiting_for(first: Step, steps: Sequence[Step]) -> list[Step]:
    waiting = [first]
    for step in steps:
        if any(step.must_follow(each) for each in waiting):
            waiting.append(step)
    return waiting[1:]


def _merged(maker: Step, gemm: GemmStep, uses: Counter[Buffer]) -> GemmStep | None:
    if type(maker) is not LoopStep or maker.side or maker.is_backward != gemm.is_backward:
        return None
    a, (loop, places, *_) = gemm.call.arguments["a"], maker.lowered
    written = [output.access for output in loop.outputs if places[output.access.array][0] is a.buffer]
    others = [each for each in gemm.sources if each.buffer is not a.buffer]
    # Blocks run in no order, so no part of the kernel may read from memory what another part writes.
    if (
        loop.space.reduces
        or not (a.is_whole and a.buffer.size == loop.space.size)
        or [each.at for each in written] != [indices.identity(loop.space.size)]
        or len(others) != len(gemm.sources) - 1
        or any_overlap(maker.targets, [*maker.sources, *others, *gemm.targets])
        or any_overlap(gemm.targets, maker.sources)
    ):
        return None
    return replace(
        gemm,
        before=maker,
        prologue=Joined(loop, (written[0].array,), stores=uses[a.buffer] > 2 or is_external(a.buffer)),
        origin=gemm.origin._replace(op=f"{maker.origin.op.removesuffix(' backward')}+{gemm.origin.op}"),
        sources=[*maker.sources, *others],
        targets=[*gemm.targets, *maker.targets],
    )
