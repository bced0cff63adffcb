"""Reverse-mode differentiation: what an op keeps for its backward pass, and the walk back over those."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, cast

from fastnn.core import arrays
from fastnn.core.arrays import Destination
from fastnn.core.backend import Array, backend_of, memory_order
from fastnn.core.modes import modes, using
from fastnn.core.op import Op, Spec

_ages = itertools.count()


class Leaf(Protocol):
    def gradient_destination(self) -> Destination: ...


class Output(NamedTuple):
    """One output of an earlier op."""

    context: Context
    position: int


class Context:
    """One call of an op. It holds what `forward` saved, and no other array, so the rest can be freed."""

    def __init__(self, op: Op, sources: Sequence[Output | Leaf | None], inputs: Sequence[Spec | None]) -> None:
        self.op = op
        self.sources = sources
        self.inputs = cast("Sequence[Spec]", inputs)  # before autocast; an op knows which of them are not tensors
        self.needs = [source is not None for source in sources]
        self.saved: Any = ()
        self.output_count = 1
        self.age = next(_ages)
        self._modes = {"tf32": modes.tf32, "deterministic": modes.deterministic, "source_line": modes.source_line}
        self._written: dict[int, Array] = {}

    def save(self, *values: object) -> None:
        self.saved = values

    @contextmanager
    def gradient_of(self, position: int, *reads: Array) -> Iterator[Destination]:
        """Where to put an input's gradient, instead of returning it. `reads` is what the block reads.

        A parameter's gradient goes straight to its place in the optimizer's buffer. Nothing in the backward
        pass waits for it, so it is computed on the side stream.
        """
        source, spec = self.sources[position], self.inputs[position]
        if source is None or isinstance(source, Output):
            order = memory_order(reads[0]) if reads[0].ndim == spec.ndim == 4 else tuple(range(spec.ndim))
            self._written[position] = arrays.empty_in_order(reads[0], spec.shape, order, spec.dtype)
            yield Destination(self._written[position])
        else:
            with backend_of(reads[0]).side_stream(*reads):
                yield source.gradient_destination()

    def sum_into(self, position: int, terms: Array) -> None:
        """Give an input, if it needs one, the gradient that is `terms` summed down to its shape."""
        if self.needs[position]:
            with self.gradient_of(position, terms) as out:
                arrays.sum_to_shape(terms, self.inputs[position].shape, out)

    def propagate(self, terms: list[list[Array]]) -> Iterator[tuple[Output, Array]]:
        """Run the op's backward pass. Leaves get their gradients here; those for earlier ops are yielded."""
        if self.saved is None:
            raise RuntimeError(f"backward reached {self.op.name} a second time: pass retain_graph=True the first time")
        several = self.op.gradient_terms > 1
        given = [(tuple(parts) if several else parts[0]) if parts else None for parts in terms]
        with using(running_op=f"{self.op.name} backward", **self._modes):
            results = self.op.backward(self, *given[: self.op.differentiable_outputs])
            results = results if isinstance(results, tuple) else (results,)
            if modes.observer:
                modes.observer(modes.running_op, (*results, *self._written.values()))
            for position, source in enumerate(self.sources):
                gradient = self._written.pop(position, results[position] if position < len(results) else None)
                if gradient is None or source is None:
                    continue
                if isinstance(source, Output):
                    spec = self.inputs[position]
                    yield source, arrays.cast(arrays.sum_to_shape(gradient, spec.shape), spec.dtype)
                else:
                    self.sum_into(position, gradient)


def backward(
    root: Output, gradient: Array, retain_graph: bool = False, on_ready: Callable[[Any], None] | None = None
) -> None:
    """Send `gradient` back from `root`. `on_ready` is called with each leaf once its gradient is queued."""
    contexts = _reachable(root.context)
    uses = Counter(id(source) for context in contexts for source in context.sources)
    pending: dict[Output, list[Array]] = {root: [gradient]}
    # A graph may cross devices.
    backends = {backend_of(spec) for context in contexts for spec in context.inputs if spec}
    try:
        for context in contexts:
            terms = [pending.pop(Output(context, position), []) for position in range(context.output_count)]
            if any(terms):
                _collect(pending, context.propagate(terms))
            if not retain_graph:
                context.saved = None
            for source in context.sources:
                if on_ready and source is not None and not isinstance(source, Output):
                    uses[id(source)] -= 1
                    if not uses[id(source)]:
                        on_ready(source)
    finally:
        for backend in backends:
            backend.join()


def _collect(pending: dict[Output, list[Array]], gradients: Iterator[tuple[Output, Array]]) -> None:
    for output, gradient in gradients:
        terms = pending.setdefault(output, [])
        if len(terms) < output.context.op.gradient_terms:
            terms.append(gradient)
        else:
            terms[-1] = arrays.pointwise(arrays.SUM, terms[-1], gradient)


def _reachable(root: Context) -> list[Context]:
    """Newest first: every op then comes after all that read its outputs, in an order that never varies."""
    seen, stack = {root}, [root]
    while stack:
        for source in stack.pop().sources:
            if isinstance(source, Output) and source.context not in seen:
                seen.add(source.context)
                stack.append(source.context)
    return sorted(seen, key=lambda context: -context.age)
