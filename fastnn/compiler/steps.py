"""What a compiled function runs: fused loops and kernel calls, on buffers that exist from first write to last use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastnn.compiler import memory
from fastnn.compiler.fuse import Group, Level, writes_of
from fastnn.compiler.graph import Buffer, Call, Node, Origin, Pause, Read, View, substituted
from fastnn.compiler.hazards import any_overlap
from fastnn.compiler.interpret import interpret
from fastnn.compiler.loop import Loop, LoopArguments
from fastnn.compiler.lower import Lowered, lower
from fastnn.compiler.partition import Partition
from fastnn.core import random, trees
from fastnn.core.backend import Array, Backend, Kernel
from fastnn.core.modes import using
from fastnn.core.random import Noise

Arrays = dict[Buffer, Array]  # each is flat


@Kernel
def run_loop(anchor: np.ndarray, loop: Loop, arguments: LoopArguments[np.ndarray]) -> None:
    interpret(loop, arguments)


@dataclass(eq=False, kw_only=True)
class Step:
    origin: Origin
    sources: list[Read]
    targets: list[Read]
    side: bool = False  # it runs on the side stream
    is_backward: bool = False
    # The plan fills these in.
    waits: bool = False  # for the side stream
    allocates: list[Buffer] = field(default_factory=list)
    takes_over: dict[Buffer, Buffer] = field(default_factory=dict)  # a result, and the input whose memory it gets
    frees: list[Buffer] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(read.buffer for read in (*self.sources, *self.targets)))

    def writes(self, buffer: Buffer) -> bool:
        return any(target.buffer is buffer for target in self.targets)

    def must_follow(self, earlier: Step) -> bool:
        reads_or_overwrites = any_overlap(earlier.targets, [*self.sources, *self.targets])
        return reads_or_overwrites or any_overlap(self.targets, earlier.sources)

    def run(self, arrays: Arrays, backend: Backend) -> None:
        raise NotImplementedError

    def renamed(self, rename: Callable[[Buffer], Buffer]) -> Step:
        sources, targets = ([Read(rename(b), at) for b, at in reads] for reads in (self.sources, self.targets))
        return replace(self, sources=sources, targets=targets, **self._renamed_work(rename))

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        raise NotImplementedError


@dataclass(eq=False)
class LoopStep(Step):
    lowered: Lowered

    def run(self, arrays: Arrays, backend: Backend) -> None:
        given = self.arguments(arrays, backend)
        run_loop(given.arrays[0], self.lowered.loop, given)

    @property
    def read_across_threads(self) -> list[Buffer]:
        """What its kernel reads besides the loop's own arrays."""
        return []

    def arguments(self, arrays: Arrays, backend: Backend) -> LoopArguments:
        _, places, scalars, draws = self.lowered
        noises = [random.noise_at(backend, site, per_sample, ()) for site, per_sample in draws]
        return LoopArguments([arrays[buffer] for buffer, _ in places], [at for _, at in places], scalars, noises)

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        return {"lowered": self.lowered._replace(arrays=[(rename(buffer), at) for buffer, at in self.lowered.arrays])}

    def __str__(self) -> str:
        space = self.lowered.loop.space
        reduces = "".join(f", {level.name.lower()}" for level in Level if level in space.reduces)
        return f"loop[{space.size}{f' / {space.columns}' * bool(space.columns)}{reduces}]"


@dataclass(eq=False)
class CallStep(Step):
    call: Call

    def arguments(self, arrays: Arrays, backend: Backend) -> dict[str, object]:
        def bound(value: View | Noise) -> Array | Noise:
            if isinstance(value, Noise):
                return random.noise_at(backend, value.site, value.per_sample, value.shape, value.first)
            return array_of(value, arrays)

        kinds: trees.Kinds[View | Noise] = (View, Noise)
        return trees.mapped(bound, self.call.arguments, kinds)

    def run(self, arrays: Arrays, backend: Backend) -> None:
        with using(**self.call.modes):
            result = self.call.function.by_name(self.arguments(arrays, backend))
        returned = trees.leaves(result, memory.ARRAYS) if self.call.results else []
        for place, view in self.call.results.items():
            assert returned[place].shape == view.shape, f"{self} returned another shape than when it was recorded"
            arrays[view.buffer] = memory.flattened(returned[place], view.offset, view.buffer.size)

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        arguments, results = substituted((self.call.arguments, self.call.results), rename)
        return {"call": replace(self.call, arguments=arguments, results=results)}

    def __str__(self) -> str:
        return self.call.function.name


@dataclass(eq=False)
class PauseStep(Step):
    pause: Pause

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        return {"pause": replace(self.pause, outputs=substituted(self.pause.outputs, rename))}

    def __str__(self) -> str:
        return "pause"


def array_of(view: View, arrays: Arrays) -> Array:
    return memory.viewed(arrays[view.buffer], view.offset, view.shape, view.strides)


def steps_of(groups: Sequence[Group], partition: Partition, c_expressions: bool) -> list[Step]:
    """A member that nothing outside its loop reads is not stored, and a loop that stores nothing is left out."""
    needed: set[Node] = set()
    steps: list[Step] = []
    for group in reversed(groups):
        node = group.first
        members = [each for each in group.members if each in needed or not isinstance(each, Buffer)]
        common: dict[str, Any] = {
            "sources": [
                read for each in group.members for read in partition.reads(each) if read.buffer not in group.members
            ],
            "targets": [target for each in members for target in writes_of(each)],
            "side": all(each.side for each in members),
            "is_backward": all(each.origin.op.endswith("backward") for each in group.members),
        }
        if isinstance(node, Call):
            steps.append(CallStep(node, origin=node.origin, **common))
        elif isinstance(node, Pause):
            steps.append(PauseStep(node, origin=node.origin, **common))
        elif members:
            lowered, origins = lower(group, partition, needed, c_expressions)
            loaded = {buffer for buffer, _ in lowered.arrays}
            common["sources"] = [read for read in common["sources"] if read.buffer in loaded]
            steps.append(LoopStep(lowered, origin=_joined(origins), **common))
        else:
            continue
        needed.update(read.buffer for read in steps[-1].sources)
    return steps[::-1]


def _joined(nodes: Iterable[Node]) -> Origin:
    """Named by the ops of the direction that it ends in: backward's loops recompute forward's values."""
    origins = [node.origin for node in sorted(nodes, key=lambda node: node.position)]
    suffix = " backward" * origins[-1].op.endswith(" backward")
    own = [origin for origin in origins if origin.op.endswith(suffix)]
    names = dict.fromkeys(origin.op.removesuffix(" backward") for origin in own)
    return Origin("+".join(names) + suffix, own[-1].line)
