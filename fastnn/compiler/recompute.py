"""Time for memory: keep only what crosses from one block of the forward pass to the next, and run each block again
when backward reaches it. The very same kernels run on the same inputs, so the gradients keep their bits.

Blocks end where little is alive, which in a residual network is between its blocks, however they are written.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Sequence

from fastnn.compiler.graph import Buffer, Node
from fastnn.compiler.hazards import Accesses
from fastnn.compiler.plan import is_external
from fastnn.compiler.steps import CallStep, PauseStep, Step


def recompute(steps: Sequence[Step], bits: set[Node]) -> list[Step]:
    turn = next((place for place, step in enumerate(steps) if step.is_backward), 0)
    forward, backward = steps[:turn], steps[turn:]
    if not forward:
        return list(steps)
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        for buffer in filter(lambda buffer: not is_external(buffer), step.buffers):
            uses[buffer].append(place)
    spans = {each: (at[0], max(n for n in at if n < turn)) for each, at in uses.items() if at[0] < turn}
    saved = {buffer for buffer in spans if uses[buffer][-1] >= turn}
    cuts, once = _cuts(turn, spans, saved), _unrepeatable(steps, turn)
    block_of: dict[Buffer, range] = {}
    for block in itertools.starmap(range, itertools.pairwise(cuts)):  # the last block is not among them
        made = {target.buffer for place in block for target in forward[place].targets}
        made -= {target.buffer for place in once for target in steps[place].targets}
        block_of.update((each, block) for each in made if each in spans and {*spans[each]} <= {*block})

    result = list(forward)
    twins: dict[Buffer, Buffer] = {}
    for step in backward:
        for block in dict.fromkeys(block_of[each] for each in step.buffers if each in block_of and each not in twins):
            dropped = {each for each in saved if block_of.get(each) == block}
            result += _again([forward[place] for place in block], dropped, block_of, twins, bits)
        result.append(step.renamed(lambda buffer: twins.get(buffer, buffer)))
    return result


def _cuts(count: int, spans: dict[Buffer, tuple[int, int]], saved: set[Buffer]) -> list[int]:
    """Where blocks start. Of several sizes of block, the one that needs the least memory."""
    changes, made = [0] * (count + 1), [0] * count
    for buffer, (first, last) in spans.items():
        changes[first + 1] += buffer.nbytes
        changes[last + 1] -= buffer.nbytes
        made[first] += buffer.nbytes * (buffer in saved)
    alive, before = list(itertools.accumulate(changes)), [0, *itertools.accumulate(made)]

    def with_blocks_of(size: float) -> tuple[int, list[int]]:
        cuts = [0]
        for end in range(1, count):
            if before[end + 1] - before[cuts[-1]] > size:
                late = [at for at in range(cuts[-1] + 1, end + 1) if before[at] - before[cuts[-1]] >= size / 2]
                cuts.append(min(reversed(late or [end]), key=alive.__getitem__))
        kept = itertools.accumulate(alive[cut] for cut in cuts)
        sizes = [before[end] - before[start] for start, end in itertools.pairwise([*cuts, count])]
        return max(map(sum, zip(kept, sizes, strict=True))), cuts

    return min(with_blocks_of(before[-1] / 1.3**power) for power in range(1, 24))[1]


def _unrepeatable(steps: Sequence[Step], turn: int) -> set[int]:
    """The forward steps that change something outside, or whose inputs are overwritten later."""
    accesses: Accesses[int] = Accesses()
    once: set[int] = set()
    for place, step in enumerate(steps):
        once.update(
            each.by for each in accesses.conflicts([], step.targets) if place >= turn or is_external(each.later.buffer)
        )
        accesses.add(place, step.sources, step.targets)
        if isinstance(step, PauseStep) or any(is_external(target.buffer) for target in step.targets):
            once.add(place)
    return once | _mutated_across(steps[:turn])


def _mutated_across(forward: Sequence[Step]) -> set[int]:
    """Those that read a buffer which a later call changes in place."""
    last_write = {target.buffer: place for place, step in enumerate(forward) for target in step.targets}
    return {
        place
        for place, step in enumerate(forward)
        for source in step.sources
        if last_write.get(source.buffer, 0) > place and not (isinstance(step, CallStep) and source in step.targets)
    }


def _again(
    block: Sequence[Step],
    dropped: set[Buffer],
    block_of: dict[Buffer, range],
    twins: dict[Buffer, Buffer],
    bits: set[Node],
) -> list[Step]:
    """The steps of `block` that lead to `dropped`, writing to twins of their buffers."""
    wanted, chosen = set(dropped), []
    for step in reversed(block):
        if any(target.buffer in wanted for target in step.targets):
            chosen.append(step)
            wanted.update(buffer for buffer in step.buffers if buffer in block_of)
    own = {target.buffer: copy.copy(target.buffer) for step in chosen for target in step.targets}
    bits.update(twin for buffer, twin in own.items() if buffer in bits)
    twins.update((buffer, twin) for buffer, twin in own.items() if buffer in block_of)
    return [step.renamed(lambda buffer: own.get(buffer, buffer)) for step in reversed(chosen)]
