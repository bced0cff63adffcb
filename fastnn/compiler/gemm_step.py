"""A GEMM or a convolution in one kernel with the loops that read its result, and perhaps the one that makes `a`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.graph import Buffer, Call, View, substituted, views_in
from fastnn.compiler.index import Index
from fastnn.compiler.loop import Access, Loop, LoopArguments
from fastnn.compiler.steps import Arrays, CallStep, LoopStep, Step, array_of, run_loop
from fastnn.core import trees
from fastnn.core.backend import Backend, Kernel


class Slice(NamedTuple):
    """Of an epilogue that does not walk the result in order. Its rows are still the result's."""

    width: int  # of the loop's own rows
    reads: tuple[tuple[Access, Index], ...]  # each load of the result, and its column there


class Joined(NamedTuple):
    """A loop, and which of its arrays it shares with the GEMM: `a`, or each band of the result's columns."""

    loop: Loop
    places: tuple[int, ...]
    stores: bool = False  # whether a prologue must also leave `a` in memory
    slice: Slice | None = None


@Kernel
def fused_gemm(
    anchor: np.ndarray,
    kernel: Kernel[..., Any],
    operands: Mapping[str, object],
    prologue: tuple[Joined, LoopArguments[np.ndarray]] | None,
    epilogues: Sequence[tuple[Joined, LoopArguments[np.ndarray]]],
) -> None:
    if prologue:
        run_loop(anchor, prologue[0].loop, prologue[1])
    result = kernel.by_name(operands).reshape(-1)
    for joined, arguments in epilogues:
        given = [result if place in joined.places else array for place, array in enumerate(arguments.arrays)]
        run_loop(anchor, joined.loop, arguments._replace(arrays=given))


@dataclass(eq=False)
class GemmStep(LoopStep):
    """Its own loop is the epilogue."""

    call: Call  # of a linear layer or a convolution, with nowhere to put its result
    places: tuple[int, ...]
    before: LoopStep | None = None
    prologue: Joined | None = None  # of that step
    slice: Slice | None = None
    beside: tuple[GemmStep, ...] = ()  # further epilogues, for other slices

    @property
    def epilogues(self) -> list[Joined]:
        return [Joined(each.lowered.loop, each.places, slice=each.slice) for each in (self, *self.beside)]

    def run(self, arrays: Arrays, backend: Backend) -> None:
        assert isinstance(self.call.function, Kernel)
        own = {each: arrays[each] for each in self.buffers}
        anchor = next(iter(own.values()))
        with_result = {self.lowered.arrays[self.places[0]][0]: anchor, **own}
        given = [each.arguments(with_result, backend) for each in (self, *self.beside)]
        operands = trees.mapped(lambda view: array_of(view, arrays), self.call.arguments, View)
        prologue = (self.prologue, self.before.arguments(own, backend)) if self.prologue and self.before else None
        fused_gemm(anchor, self.call.function, operands, prologue, list(zip(self.epilogues, given, strict=True)))

    @property
    def read_across_threads(self) -> list[Buffer]:
        others = [buffer for step in (self.before, *self.beside) if step for buffer in step.buffers]
        return [*(view.buffer for view in views_in(self.call.arguments)), *others]

    def _renamed_work(self, rename: Callable[[Buffer], Buffer]) -> dict[str, Any]:
        call = replace(self.call, arguments=substituted(self.call.arguments, rename))
        before, beside = (
            self.before and self.before.renamed(rename),
            tuple(each.renamed(rename) for each in self.beside),
        )
        return {**super()._renamed_work(rename), "call": call, "before": before, "beside": beside}

    def __str__(self) -> str:
        return "+".join([*[str(self.before)] * bool(self.before), "gemm", *map(LoopStep.__str__, (self, *self.beside))])


def without_result(step: Step) -> tuple[Call, View] | None:
    """If it is a GEMM that only fills a whole buffer of its operands' dtype: the call less that, and that."""
    if not isinstance(step, CallStep) or not getattr(step.call.function, "is_gemm", False) or step.side:
        return None
    given = dict(step.call.arguments)
    out, adds = given.pop("out", None) or (step.call.results[0], False)
    is_plain = not adds and out.buffer.dtype == views_in(given)[0].buffer.dtype and out.is_whole
    return (Call(step.call.function, given), out) if is_plain else None
