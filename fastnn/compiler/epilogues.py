"""A loop that walks a GEMM's result in order becomes that GEMM's epilogue, where the device has a kernel for it.

The result is then never read back, and is not written either unless something else needs it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Level
from fastnn.compiler.gemm_step import GemmStep, without_result
from fastnn.compiler.graph import Buffer, whole
from fastnn.compiler.hazards import any_overlap
from fastnn.compiler.loop import Output
from fastnn.compiler.lower import Lowered
from fastnn.compiler.plan import is_external
from fastnn.compiler.steps import LoopStep, Step
from fastnn.core.backend import Backend

_REACH = 8  # steps that a GEMM may move down
_MOST_BANDS = 2  # of the result's columns, that a loop may walk side by side, as a gate does


def fuse_epilogues(steps: Sequence[Step], backend: Backend) -> list[Step]:
    uses = Counter(buffer for step in steps for buffer in step.buffers)
    result: list[Step] = []
    for step in steps:
        for back in range(1, min(_REACH, len(result)) + 1) if type(step) is LoopStep and not step.side else ():
            assert isinstance(step, LoopStep)
            merged, between = _merged(result[-back], step, uses), result[len(result) - back + 1 :]
            is_free = merged and not any(each.must_follow(result[-back]) for each in between)
            if merged and is_free and backend.fuses_gemm(merged.call, None, merged.epilogues):
                del result[-back]
                step = merged
                break
        result.append(step)
    return result


def _merged(gemm: Step, step: LoopStep, uses: Counter[Buffer]) -> GemmStep | None:
    if not (found := without_result(gemm)):
        return None
    (call, out), space = found, step.lowered.loop.space
    result = out.buffer
    loads = _loads_of_bands(step.lowered, result, out.shape[-1])
    if (
        not loads
        or is_external(result)
        or step.writes(result)
        or not space.reduces <= {Level.COLUMN}
        or (space.outer, space.columns) not in ((1, 0), (1, out.shape[-1] // len(loads)))
        or any_overlap(step.targets, gemm.sources)
    ):
        return None
    is_kept = uses[result] > 2  # something else reads it too
    return GemmStep(
        _storing(step.lowered, loads) if is_kept else step.lowered,
        call,
        tuple(step.lowered.loop.instructions[number].detail.array for number in loads),
        origin=step.origin._replace(op=f"{gemm.origin.op.removesuffix(' backward')}+{step.origin.op}"),
        sources=[each for each in (*gemm.sources, *step.sources) if each.buffer is not result],
        targets=[*step.targets, *[whole(result)] * is_kept],
        is_backward=gemm.is_backward,
    )


def _loads_of_bands(lowered: Lowered, matrix: Buffer, columns: int) -> list[int]:
    """The instructions that load it, from the left, if they walk equal bands of its columns in order."""
    loop, places = lowered.loop, lowered.arrays
    loads = [(n, each.detail) for n, each in enumerate(loop.instructions) if each.op == "load"]
    own = sorted((places[at.array][1], number, at) for number, at in loads if places[at.array][0] is matrix)
    if not 1 <= len(own) <= _MOST_BANDS or columns % len(own) or loop.space.size * len(own) != matrix.size:
        return []
    width = columns // len(own)
    in_order = indices.canonical(indices.strided((matrix.size // columns, width), (columns, 1)))
    fits = all((start, at.at, at.guards) == (band * width, in_order, ()) for band, (start, _, at) in enumerate(own))
    return [number for _, number, _ in own] if fits else []


def _storing(lowered: Lowered, loads: Sequence[int]) -> Lowered:
    """The loop, which now also stores those values where it used to load them."""
    loop, places = lowered.loop, list(lowered.arrays)
    for number in loads:
        access = loop.instructions[number].detail
        output = Output(access._replace(array=len(places)), number, Level.ELEMENT, False)
        loop = replace(loop, outputs=(*loop.outputs, output), _hash=[])
        places.append(places[access.array])
    return lowered._replace(loop=loop, arrays=places)
