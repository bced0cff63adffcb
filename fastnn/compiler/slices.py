"""Pointwise loops over slices of a GEMM's columns become its epilogues together, as rotary positions on q and k do.

Each may read any columns of its own row. Only the columns that something else reads are then stored.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fastnn.compiler import index as indices
from fastnn.compiler.gemm_step import GemmStep, Slice, without_result
from fastnn.compiler.graph import Buffer, Call, Read
from fastnn.compiler.hazards import any_overlap
from fastnn.compiler.index import Index, canonical
from fastnn.compiler.loop import copying_loop
from fastnn.compiler.lower import Lowered
from fastnn.compiler.plan import is_external
from fastnn.compiler.steps import LoopStep, PauseStep, Step
from fastnn.core.backend import Backend

_REACH = 8  # steps that a GEMM may move down
_MOST_LOOPS = 3


def fuse_slices(steps: Sequence[Step], backend: Backend) -> list[Step]:
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer in step.buffers:
            readers[buffer].append(step)
    result = list(steps)
    for gemm in steps:
        if not (found := without_result(gemm)) or is_external(found[1].buffer):
            continue
        (call, out), start = found, result.index(gemm)
        if not (loops := _loops_after(gemm, call, out.buffer, out.shape[-1], result[start + 1 : start + 1 + _REACH])):
            continue
        others = [each for each in readers[out.buffer] if each is not gemm and each not in loops]
        epilogues = [*loops.values(), *_storing(gemm, call, out.buffer, out.shape[-1], others)]
        merged = _merged(gemm, out.buffer, epilogues)
        if backend.fuses_gemm(call, None, merged.epilogues):
            end = result.index([*loops][-1]) + 1
            result[start:end] = [*(each for each in result[start + 1 : end] if each not in loops), merged]
    return result


def _loops_after(gemm: Step, call: Call, matrix: Buffer, columns: int, steps: Sequence[Step]) -> dict[Step, GemmStep]:
    """Each as an epilogue, up to the first step that has to wait for the GEMM or for one of them."""
    found: dict[Step, GemmStep] = {}
    for step in steps:
        if isinstance(step, PauseStep) or len(found) == _MOST_LOOPS or any(map(step.must_follow, found)):
            break
        if type(step) is LoopStep and not step.side and (epilogue := _as_epilogue(step, call, matrix, columns)):
            if any_overlap(step.targets, gemm.sources):
                break
            found[step] = epilogue
        elif step.must_follow(gemm):
            break
    return found


def _as_epilogue(step: LoopStep, call: Call, matrix: Buffer, columns: int) -> GemmStep | None:
    loop, arrays, rows = step.lowered.loop, step.lowered.arrays, matrix.size // columns
    loads = [each for each in loop.loads if arrays[each.array][0] is matrix]
    if not loads or loop.space.reduces or loop.space.size % rows or step.writes(matrix):
        return None
    width, reads = loop.space.size // rows, []
    for access in loads:
        if (across := _across(access.at, rows, width, columns)) is None:
            return None
        reads.append((access, across._replace(offset=across.offset + arrays[access.array][1])))
    places = tuple(dict.fromkeys(each.array for each in loads))
    sliced = Slice(width, tuple(reads))
    return GemmStep(
        step.lowered, call, places, slice=sliced, origin=step.origin, sources=step.sources, targets=step.targets
    )


def _across(at: Index, rows: int, width: int, columns: int) -> Index | None:
    """If each of the loop's rows reads that row of the matrix in the same way: the index within it."""
    row, column = (indices.strided((rows, width), strides) for strides in ((1, 0), (0, 1)))
    across = indices.compose(at, column)
    return canonical(across) if canonical(indices.combination([(columns, row), (1, across)])) == at else None


def _storing(gemm: Step, call: Call, matrix: Buffer, columns: int, steps: Sequence[Step]) -> list[GemmStep]:
    """The epilogue, if one is needed, that stores the columns which these steps use."""
    reads = [each for step in steps for each in (*step.sources, *step.targets) if each.buffer is matrix]
    if not (bounds := [bound for each in reads for bound in indices.digit_of(each.at, 1, columns).bounds]):
        return []
    first = min(bounds) // 8 * 8
    rows, width = matrix.size // columns, min(max(bounds) // 8 * 8 + 8, columns) - first
    loop = copying_loop((rows, width), (columns, 1), matrix.dtype, 0, keeps_layout=True)
    lowered, source = Lowered(loop, [(matrix, first)] * 2, [], []), loop.loads[0]
    sliced = Slice(width, ((source, indices.strided((width,), (1,), first)),))
    targets = [Read(matrix, source.at._replace(offset=first))]
    return [GemmStep(lowered, call, (0,), slice=sliced, origin=gemm.origin, sources=[], targets=targets)]


def _merged(gemm: Step, matrix: Buffer, epilogues: Sequence[GemmStep]) -> GemmStep:
    names = dict.fromkeys(each.origin.op.removesuffix(" backward") for each in (gemm, *epilogues))
    return replace(
        epilogues[0],
        beside=tuple(epilogues[1:]),
        origin=gemm.origin._replace(op="+".join(names) + " backward" * gemm.is_backward),
        sources=[read for each in (gemm, *epilogues) for read in each.sources if read.buffer is not matrix],
        targets=[target for each in epilogues for target in each.targets],
        is_backward=gemm.is_backward,
    )
