"""Making sure that a function would do the same at its next call, before its recording takes its place."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from fastnn.core import random, trees
from fastnn.core.modes import modes, using
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError
from fastnn.ops.convert import Assign
from fastnn.ops.create import Create
from fastnn.step.python_state import GENERATORS, Change, Snapshot
from fastnn.step.trace import Node, Recorder, is_symbolic

R = TypeVar("R")


class ChangingStateError(HostReadError):
    """The function keeps state in Python, which a recording would freeze."""


def record_repeatable(call: Callable[[], R], roots: Sequence[object], check: Callable[[list[Change]], None]) -> R:
    """`call()`, into the recording under way, with the Python state that `roots` reach left as it was.

    It is called a second time on the side. A cache or a flag may change in the first call, but the second must compute
    the same, and change nothing more. Otherwise this raises ChangingStateError. `check` sees the first call's changes.
    """
    assert modes.recorder
    before, start, first_site = Snapshot(roots), len(modes.recorder.nodes), random.sites_used()
    try:
        result, first = call(), modes.recorder.nodes[start:]
        check(changes := list(before.changes()))
        between = Snapshot(roots)
        with using(recorder=(recorder := Recorder())), random.from_site(first_site):
            again = call()
        refuse_lasting(between.changes())
        if not _computes_the_same(first, result, recorder.nodes, again):
            raise ChangingStateError(_why_different(changes))
        return result
    finally:
        before.restore()


def refuse_lasting(changes: Iterable[Change]) -> None:
    """A recorded tensor may take the place of another: that is a note for later in the same step."""
    changes = list(changes)
    if any(isinstance(each.holder, GENERATORS) for each in changes):
        raise ChangingStateError("it draws from Python's or NumPy's generator: use fastnn.rand, which also repeats")
    for change in changes:
        if isinstance(change.new, int | float):
            raise ChangingStateError(f"it changes the number {change.name}: use a buffer and copy_")
        if not change.swaps_tensors and not _are_equal(change.old, change.new):
            raise ChangingStateError(f"it changes {change.name} at every call: keep such state in a buffer, with copy_")


def _are_equal(old: object, new: object) -> bool:
    """A shape that is noted afresh at each call, say."""
    return isinstance(new, tuple | list | dict) and not trees.leaves(new, Tensor) and repr(old) == repr(new)


def _why_different(changes: Sequence[Change]) -> str:
    if not changes:
        return "two calls with the same inputs compute different things: keep what changes in a buffer"
    if isinstance(changes[0].new, int | float):
        return f"it changes the number {changes[0].name}: use a buffer and copy_"
    return f"it keeps a tensor from one call for the next, in {changes[0].name}: use a buffer and copy_"


def _computes_the_same(first: Sequence[Node], result: object, second: Sequence[Node], again: object) -> bool:
    """Values are numbered by how they are made. So a cached constant equals one that is computed afresh."""
    numbers: dict[Hashable, int] = {}
    named: dict[Tensor, int] = {}
    constants: set[int] = set()
    shared = {value for node in second for value in node.inputs if isinstance(value, Tensor)}
    shared &= {value for node in first for value in node.inputs if isinstance(value, Tensor)}

    def name(value: object) -> Hashable:
        if not isinstance(value, Tensor):
            return repr(value)
        if value not in named:
            is_literal = not is_symbolic(value) and value not in shared and not value.requires_grad
            named[value] = numbers.setdefault(_contents(value) if is_literal else id(value), len(numbers))
            constants.update([named[value]] * (not is_symbolic(value) and not value.requires_grad))
        return named[value]

    def summary(nodes: Sequence[Node], outputs: object) -> list[Hashable]:
        for node in nodes:
            inputs = () if isinstance(node.op, Create) else tuple(map(name, node.inputs))
            is_constant = not hasattr(node.op, "site") and not hasattr(node.op, "sites")
            is_constant &= all(each in constants for each in inputs if isinstance(each, int))
            for place, output in enumerate(node.outputs):
                named[output] = numbers.setdefault((repr(node.op), inputs, place), len(numbers))
                constants.update([named[output]] * is_constant)
        writes = [node.outputs[0] for node in nodes if isinstance(node.op, Assign) and not is_symbolic(node.inputs[0])]
        return [name(each) for each in (*writes, *trees.leaves(outputs, Tensor))]

    expected = summary(first, result)
    for value in [value for node in first for value in node.outputs if named[value] not in constants]:
        named[value] = numbers.setdefault(("from the call before", id(value)), len(numbers))
    return summary(second, again) == expected


def _contents(tensor: Tensor) -> Hashable:
    with using(kernel_recorder=None), tensor.backend.for_real():
        return tensor.shape, tensor.dtype, tensor.backend.download(tensor.array).tobytes()
