"""`fastnn.compile`: the trainer's fusion and replay, for a plain Python loop."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from fastnn.compiler import memory
from fastnn.compiler.pipeline import compile_graph, recording
from fastnn.compiler.record import KernelRecorder
from fastnn.core import arrays, random, trees
from fastnn.core.backend import Backend
from fastnn.core.modes import modes, using
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError
from fastnn.nn import Module
from fastnn.optim import FusedOptimizer
from fastnn.step.compile import CompiledProgram, are_same, bindings_of, can_compile
from fastnn.step.python_state import Change, Snapshot
from fastnn.step.repeatable import ChangingStateError, refuse_lasting
from fastnn.step.replay import ReplayedStep, settle_gradients
from fastnn.step.rewrite import rewrite
from fastnn.step.trace import Program, Recorder, is_symbolic, run_node, symbol

logger = logging.getLogger("fastnn")

Target = TypeVar("Target", bound=Callable[..., object])

_MOST_VARIANTS = 16  # for one set of shapes: more means that a Python value changes at every call
_MODES = ("grad_enabled", "half", "tf32", "deterministic", "explicit_convolution", "explicit_attention")


def compile(target: Target | None = None, *, recompute: bool = False, **ignored: object) -> Any:
    """A module or a function whose kernels are fused. A function that calls `backward` is replayed as one graph.

    The module shares its parameters and `state_dict` with `target`. `recompute` is `compute.recompute`. PyTorch's
    options, such as `mode`, are accepted: they choose among optimisations that are always on here.
    """
    if unknown := ignored.keys() - {"mode", "fullgraph", "dynamic", "backend", "options"}:
        raise TypeError(f"compile has no option {min(unknown)!r}")
    if target is None:
        return functools.partial(compile, recompute=recompute)
    if not isinstance(target, Module):
        return functools.wraps(target)(_as_function(CompiledFunction(target, recompute)))
    plain, compiled = type(target), weakref.WeakKeyDictionary[Module, CompiledFunction]()

    def call(self: Module, *args: object, **kwargs: object) -> object:
        if self not in compiled:  # a deep copy gets its own
            compiled[self] = CompiledFunction(plain.__call__, recompute)
        return compiled[self](self, *args, **kwargs)

    twin: Module = object.__new__(
        type(plain.__name__, (plain,), {"__call__": call, "__module__": "fastnn.step.function"})
    )
    object.__setattr__(twin, "__dict__", vars(target))
    return twin


def _as_function(compiled: CompiledFunction) -> Callable[..., object]:
    """So that it binds as a method too."""
    return lambda *args, **kwargs: compiled(*args, **kwargs)


@dataclass(frozen=True)
class _Place:
    """Of a tensor among the arguments or the results."""

    number: int


def _without_tensors(tree: object) -> tuple[object, list[Tensor]]:
    found: dict[Tensor, int] = {}
    return trees.mapped(lambda tensor: _Place(found.setdefault(tensor, len(found))), tree, Tensor), list(found)


def _with_tensors(tree: object, tensors: Sequence[Tensor]) -> Any:
    return trees.mapped(lambda place: tensors[place.number], tree, _Place)


@dataclass
class _Variant:
    """One recording, and all that it assumes."""

    arguments: object
    state: Snapshot
    bindings: list[object]
    run: CompiledProgram | ReplayedStep
    results: object  # with the notes' new values
    notes: list[Change]  # tensors that the function leaves in attributes, such as an auxiliary loss
    sites: range

    def fits(self, arguments: object) -> bool:
        noted = {(id(note.holder), note.key) for note in self.notes}
        return (
            not trees.leaves(arguments, np.ndarray)
            and arguments == self.arguments
            and all((id(each.holder), each.key) in noted and each.swaps_tensors for each in self.state.changes())
            and are_same(self.bindings, bindings_of(self.state.tensors))
            and (isinstance(self.run, CompiledProgram) or self.run.fits())
        )

    def __call__(self, inputs: list[Tensor]) -> object:
        key = random.key_that_moves(self.sites)
        if isinstance(self.run, ReplayedStep):
            outputs: Sequence[Tensor] = self.run(inputs, key)
        else:
            with random.keyed(inputs[0].backend, inputs[0].backend.upload(key)):
                outputs = self.run(inputs)
        result, noted = _with_tensors(self.results, outputs)
        for note, value in zip(self.notes, noted, strict=True):
            note.assign(value)
        return result


class CompiledFunction:
    def __init__(self, function: Callable[..., object], recompute: bool) -> None:
        self.function, self.recompute = function, recompute
        self.variants: dict[object, list[_Variant]] = {}
        self.is_eager = False
        self._was_settling: set[object] = set()

    def __call__(self, *args: object, **kwargs: object) -> object:
        arguments, inputs = _without_tensors((args, kwargs))
        if not (inputs or self.is_eager or modes.recorder or modes.kernel_recorder):
            self._give_up("none of its arguments is a tensor: pass the batch as tensors")
        if self.is_eager or not can_compile(inputs) or random.is_keyed():
            return self.function(*args, **kwargs)
        specs = [(each.shape, each.dtype, each.backend, each.requires_grad) for each in inputs]
        key = (*specs, *(getattr(modes, name) for name in _MODES))
        variants = self.variants.setdefault(key, [])
        variant = next((each for each in reversed(variants) if each.fits(arguments)), None)
        if variant is None and (variant := self._try_to_record(key, arguments, inputs)):
            variants.append(variant)
        return variant(inputs) if variant else self.function(*args, **kwargs)

    def _try_to_record(self, key: object, arguments: object, inputs: list[Tensor]) -> _Variant | None:
        try:
            if trees.leaves(arguments, np.ndarray):
                raise HostReadError("one of its arguments is a NumPy array: pass a tensor")
            if len(self.variants[key]) >= _MOST_VARIANTS:
                raise HostReadError("a Python value that it reads keeps changing: pass it as a tensor")
            variant = _record(self.function, arguments, inputs, self.recompute)
        except HostReadError as reason:
            # A cache or a flag may settle in one call, so a change gets one eager call and one more try.
            if key in self._was_settling or not isinstance(reason, ChangingStateError):
                self._give_up(str(reason))
            self._was_settling.add(key)
            return None
        self._was_settling.discard(key)
        return variant

    def _give_up(self, reason: str) -> None:
        logger.warning("A compiled function runs eagerly, without fusion or graph replay: %s.", reason)
        self.is_eager = True


@dataclass
class _Deferring(Recorder):
    """Lists ops until the backward pass, so that they can be rewritten. From there on, kernels are recorded."""

    kernels: KernelRecorder = field(kw_only=True)
    inputs: list[Tensor] = field(kw_only=True)
    examples: list[Tensor] = field(kw_only=True)

    def flush(self) -> None:
        if any(each.requires_grad for each in self.inputs):
            raise HostReadError("it calls backward, and one of its arguments requires a gradient")
        program, modes.recorder = rewrite(Program(self.inputs, self.nodes, [])), None
        with using(kernel_recorder=None):
            settle_gradients(program.stored_tensors(), give_room=True)
        dense = [memory.layout_of(arrays.empty_like(each.array)) for each in self.examples]
        values = {each: Tensor(self.kernels.input(layout)) for each, layout in zip(self.inputs, dense, strict=True)}
        for node in program.nodes:
            for each in (*node.replaces, node):  # Python may yet use what a rewrite skipped; if not, it is dead code
                run_node(each, values)
        for tensor, value in values.items():
            tensor.array, tensor.origin, tensor.requires_grad = value.array, value.origin, value.requires_grad


def _record(function: Callable[..., object], arguments: object, inputs: list[Tensor], recompute: bool) -> _Variant:
    backend: Backend = inputs[0].backend
    before, symbols, first_site = Snapshot([function, arguments]), list(map(symbol, inputs)), random.sites_used()
    bindings, had_gradients = bindings_of(before.tensors), settle_gradients(before.tensors)
    args, kwargs = _with_tensors(arguments, symbols)
    try:
        with (
            recording(backend) as kernels,
            using(recorder=(ops := _Deferring(kernels=kernels, inputs=symbols, examples=inputs))),
            random.from_site(first_site),
        ):
            result = function(*args, **kwargs)
            sites, notes = range(first_site, random.sites_used()), _notes(before, ops)
            if not are_same(bindings, bindings_of(before.tensors)):
                raise HostReadError("it points a stored tensor at other memory: use copy_ inside fastnn.no_grad()")
            results, outputs = _without_tensors((result, [note.new for note in notes]))
            learns = modes.recorder is not None and any(each.requires_grad for each in outputs)
            if not learns:
                ops.flush() if modes.recorder else None
                kept = [arrays.assign(backend.empty(each.shape, each.dtype), each.array) for each in outputs]
                graph = kernels.finish(None)
        if learns:
            run: CompiledProgram | ReplayedStep = CompiledProgram(
                rewrite(Program(symbols, ops.nodes, outputs)), recompute
            )
        else:
            run = ReplayedStep(compile_graph(graph, recompute), inputs, kept, had_gradients, kernels.before_each_run)
    finally:
        before.restore()
        _rebind(before.tensors, bindings, had_gradients)
    state = Snapshot([function, arguments], closed=(FusedOptimizer,), generators=False)
    replaced = set(trees.leaves([note.old for note in notes], Tensor))
    state.tensors = [each for each in state.tensors if each not in replaced]
    return _Variant(arguments, state, bindings_of(state.tensors), run, results, notes, sites)


def _notes(before: Snapshot, ops: _Deferring) -> list[Change]:
    """Raises ChangingStateError for any other change, and for a note that the next call would read."""
    read = {
        value for node in ops.nodes for value in node.inputs if isinstance(value, Tensor) and not is_symbolic(value)
    }
    changes = [each for each in before.changes() if not isinstance(each.holder, FusedOptimizer)]
    refuse_lasting(each for each in changes if not (each.can_assign and isinstance(each.new, Tensor)))
    for change in changes:
        is_read = any(old in read or ops.kernels.has_used(old.array) for old in trees.leaves(change.old, Tensor))
        if is_read or not change.can_assign:
            raise ChangingStateError(
                f"it keeps a tensor from one call for the next, in {change.name}: use a buffer and copy_"
            )
    return changes


def _rebind(tensors: Sequence[Tensor], bindings: list[Any], had_gradients: dict[Tensor, bool]) -> None:
    for place, tensor in enumerate(tensors):
        if tensor.array is not bindings[3 * place]:
            tensor.array, tensor.half_copy, tensor.requires_grad = bindings[3 * place : 3 * place + 3]
            tensor.origin = None
    for leaf, had in had_gradients.items():
        leaf.grad = None
        if had:
            leaf.gradient_destination()
