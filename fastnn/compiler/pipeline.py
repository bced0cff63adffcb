"""The passes in their order, and the schedule that they end in. Print a `Graph` or a `Schedule` to see each stage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from fastnn.compiler import memory
from fastnn.compiler.accumulate import accumulate_gemms
from fastnn.compiler.concat import store_regions
from fastnn.compiler.epilogues import fuse_epilogues
from fastnn.compiler.fuse import fuse
from fastnn.compiler.graph import Buffer, Graph, Memory, Node, View
from fastnn.compiler.lend import lend
from fastnn.compiler.partition import partition
from fastnn.compiler.plan import plan
from fastnn.compiler.prologues import fuse_prologues
from fastnn.compiler.quantization import fuse_quantization
from fastnn.compiler.recompute import recompute as with_recomputation
from fastnn.compiler.record import KernelRecorder
from fastnn.compiler.rematerialize import keep_bits, rematerialize
from fastnn.compiler.simplify import simplify
from fastnn.compiler.slices import fuse_slices
from fastnn.compiler.steps import Arrays, PauseStep, Step, array_of, steps_of
from fastnn.core import dtypes, trees
from fastnn.core.backend import Array, Backend, backend_of
from fastnn.core.modes import modes, using

P = ParamSpec("P")
R = TypeVar("R")


def compile_graph(graph: Graph, recompute: bool = False, lends: bool = False) -> Schedule:
    """With `lends`, nothing else looks at memory that the graph overwrites while it runs."""
    graph = accumulate_gemms(simplify(graph))
    choices = partition(graph)
    graph = store_regions(graph, choices)
    groups = fuse(graph, choices)
    if rematerialize(groups, choices):
        groups = fuse(graph, choices)
    if graph.backend.packs_bits:
        keep_bits(graph, groups, choices)
    steps = steps_of(groups, choices, c_expressions=graph.backend.device != "cpu")
    for move_loops in (fuse_quantization, fuse_epilogues, fuse_slices, fuse_prologues):
        steps = move_loops(steps, graph.backend)
    if recompute:
        steps = with_recomputation(steps, choices.bits)
    plan(steps, choices.bits)
    return Schedule(graph.backend, steps, choices.bits, lend(steps, choices.bits) if lends else {})


class Schedule:
    def __init__(self, backend: Backend, steps: Sequence[Step], bits: Collection[Node], homes: Arrays) -> None:
        self.backend, self.steps, self._bits = backend, steps, bits
        held = (each for step in steps for each in step.buffers if isinstance(each, Memory))
        self._held: Arrays = {each: each.array for each in held if each.array is not None} | homes
        self._batches: dict[int, Sequence[Step]] = {}
        self._uses_side = any(step.side or _finishes_on_side(step) for step in steps)

    def __call__(self, *inputs: Array) -> Any:
        return self.start(list(inputs))[0]

    def start(self, inputs: list[Array]) -> tuple[Any, Callable[[list[Array]], Any]]:
        """The outputs at the first pause, and a function that goes on from there.

        Inputs have the recorded layouts. The list is emptied, so that each is freed after its last use.
        """
        run = self._run()
        with self.backend.compiled_forms():
            next(run)

        def resume(given: list[Array]) -> Any:
            with self.backend.compiled_forms():
                return run.send(given)

        return resume(inputs), resume

    def _run(self) -> Generator[object, list[Array], None]:
        arrays, backend = dict(self._held), self.backend
        for step in backend.batched(self.steps, self._batches):
            if step.waits or (self._uses_side and isinstance(step, PauseStep)):
                backend.join()
            modes.running_op, modes.source_line = step.origin
            arrays.update((buffer, self._empty(buffer)) for buffer in step.allocates)
            arrays.update((buffer, arrays[old]) for buffer, old in step.takes_over.items())
            if isinstance(step, PauseStep):
                modes.source_line = ""
                given = yield trees.mapped(lambda view: array_of(view, arrays), step.pause.outputs, View)
                arrays.update(zip(step.pause.inputs, map(_flat, given), strict=True))
                given.clear()
            elif step.side:
                with backend.side_stream(
                    *(arrays[each] for each in step.buffers if each in arrays and each not in self._held)
                ):
                    step.run(arrays, backend)
            else:
                step.run(arrays, backend)
            for buffer in step.frees:
                del arrays[buffer]

    def _empty(self, buffer: Buffer) -> Array:
        if buffer in self._bits:
            return self.backend.empty((buffer.size // 8,), dtypes.uint8)
        return self.backend.empty((buffer.size,), buffer.dtype)

    def __str__(self) -> str:
        def listed(step: Step) -> str:
            sources, targets = (
                ", ".join(dict.fromkeys(str(r.buffer) for r in each)) for each in (step.sources, step.targets)
            )
            return f"{'  side ' * step.side}{step}({sources}) -> {targets}  # {' '.join(step.origin)}"

        return "\n".join(map(listed, self.steps))


def _finishes_on_side(step: Step) -> bool:
    return hasattr(step, "lowered") and step.lowered.loop.finishes_on_side


def _flat(array: Array) -> Array:
    return memory.flattened(array, *memory.layout_of(array).extent)


@contextmanager
def recording(backend: Backend) -> Iterator[KernelRecorder]:
    recorder = KernelRecorder(backend)
    with backend.compiled_forms(), using(kernel_recorder=recorder):
        yield recorder


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Decorator for a function of arrays that an op makes from `pointwise` and `reduce`, such as a norm.

    In a compiled step it fuses with its neighbours. Called eagerly on a GPU, it is compiled alone, for each layout of
    its arguments. On the CPU it is then plain NumPy, and so the oracle.
    """

    @functools.lru_cache(256)
    def compiled(backend: Backend, arguments: tuple[object, ...]) -> Schedule:
        with recording(backend) as recorder:
            stand_ins = trees.mapped(recorder.input, arguments, memory.Layout)
            return compile_graph(recorder.finish(function(*stand_ins)))  # type: ignore[call-arg]

    @functools.wraps(function)
    def call(*arguments: Any) -> R:
        backend = backend_of(arguments[0])
        if modes.kernel_recorder or backend.device == "cpu":
            return function(*arguments)  # type: ignore[call-arg]
        schedule = compiled(backend, trees.mapped(memory.layout_of, arguments, memory.ARRAYS))
        with using(running_op=modes.running_op, source_line=modes.source_line):
            return schedule(*trees.leaves(arguments, memory.ARRAYS))

    return call  # type: ignore[return-value]
