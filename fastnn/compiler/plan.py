"""Memory from lifetimes, and where the main stream must wait for the side stream."""

from collections.abc import Collection, Sequence

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Level
from fastnn.compiler.graph import Buffer, Memory, Node, Read
from fastnn.compiler.hazards import Accesses
from fastnn.compiler.record import Notice
from fastnn.compiler.steps import CallStep, LoopStep, PauseStep, Step


def is_external(buffer: Buffer) -> bool:
    return isinstance(buffer, Memory) and buffer.external


def plan(steps: Sequence[Step], bits: Collection[Node]) -> None:
    last_use = {buffer: step for step in steps for buffer in step.buffers}
    existing: set[Buffer] = set()
    handed_over: set[Buffer] = set()
    on_side: Accesses[None] = Accesses()
    read_on_side: set[Buffer] = set()
    for step in steps:
        sources, targets = _on_side(step)
        if not step.side and not (isinstance(step, CallStep) and isinstance(step.call.function, Notice)):
            main = [target for target in step.targets if target not in targets]
            step.waits = any(True for _ in on_side.conflicts(step.sources, main))
        if step.waits or isinstance(step, PauseStep):
            on_side = Accesses()
            read_on_side.clear()
        on_side.add(None, sources, targets)
        read_on_side.update(source.buffer for source in sources)
        if isinstance(step, PauseStep):
            handed_over.update(step.buffers)
        if isinstance(step, CallStep):
            existing.update(view.buffer for view in step.call.results.values())
        step.allocates = [each for each in step.buffers if each not in existing and not is_external(each)]
        step.frees, step.takes_over = [each for each in step.buffers if last_use[each] is step], {}
        existing.update(step.allocates)
        if isinstance(step, LoopStep):
            spare = [each for each in step.frees if each not in read_on_side and each not in handed_over]
            _take_over(step, [each for each in spare if not is_external(each) and each not in bits], bits)


def _on_side(step: Step) -> tuple[list[Read], list[Read]]:
    """What it reads and writes there."""
    if step.side:
        return step.sources, step.targets
    if not isinstance(step, LoopStep) or not step.lowered.loop.finishes_on_side:
        return [], []
    space = step.lowered.loop.space
    results = max(space.outer * space.columns, 1)
    small = [[read for read in reads if read.at.distinct <= results] for reads in (step.sources, step.targets)]
    return small[0], small[1]


def _take_over(step: LoopStep, spare: list[Buffer], bits: Collection[Node]) -> None:
    """A result may overwrite an input that dies here, if each element is read only by the thread that writes it."""
    loop, places = step.lowered.loop, step.lowered.arrays
    in_step, stages = indices.identity(loop.space.size), loop.stages()

    def is_walked(buffer: Buffer) -> bool:
        uses = [access for access in loop.accesses if places[access.array][0] is buffer]
        return buffer.size == loop.space.size and all((each.at, places[each.array][1]) == (in_step, 0) for each in uses)

    spare = [each for each in spare if each not in (*step.allocates, *step.read_across_threads) and is_walked(each)]
    for output in loop.outputs:
        result = places[output.access.array][0]
        is_last = output.level is Level.ELEMENT and stages[output.value] == max(stages)
        if is_last and result in step.allocates and result not in bits and is_walked(result):
            old = next((each for each in spare if each.dtype == result.dtype), None)
            if old is not None:
                spare.remove(old)
                step.allocates.remove(result)
                step.takes_over[result] = old


def peak_bytes(steps: Sequence[Step]) -> int:
    """Of the buffers that the steps make, if each lives from its first use to its last."""
    last_use = {buffer: step for step in steps for buffer in step.buffers}
    live: set[Buffer] = set()
    now = peak = 0
    for step in steps:
        own = [buffer for buffer in step.buffers if not is_external(buffer)]
        now += sum(buffer.nbytes for buffer in own if buffer not in live)
        live.update(own)
        peak = max(peak, now)
        now -= sum(buffer.nbytes for buffer in own if last_use[buffer] is step)
    return peak
