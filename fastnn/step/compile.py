"""A function of tensors that runs as a schedule of fused kernels where it can be recorded, and as it is where not."""

import copy
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from fastnn.compiler import memory
from fastnn.compiler.pipeline import Schedule, compile_graph, recording
from fastnn.core import arrays, autograd, overlap, random
from fastnn.core.autograd import Context, Output
from fastnn.core.backend import Array, inverse, memory_order
from fastnn.core.modes import modes, using
from fastnn.core.op import Op, Spec
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError, UserError
from fastnn.step.fp8 import use_fp8
from fastnn.step.rewrite import rewrite
from fastnn.step.trace import Program, trace

logger = logging.getLogger("fastnn")


class Compiled:
    """Records once for each set of input shapes. Modes (train or eval, autocast, no_grad) are fixed then."""

    def __init__(
        self, function: Callable[..., Any], fusion: bool = True, constant_buffers: bool = False, fp8: bool = False
    ) -> None:
        self.function, self.fusion, self.constant_buffers, self.fp8 = function, fusion, constant_buffers, fp8
        self.programs: dict[Hashable, Program] = {}
        self.recordable = True
        self._kernels: dict[Hashable, CompiledProgram] = {}

    def record(self, *examples: Tensor) -> Program | None:
        """The op list for inputs like these, or None if the function cannot be recorded."""
        signature = tuple((example.shape, example.dtype, example.requires_grad) for example in examples)
        if self.recordable and signature not in self.programs:
            try:
                program = trace(self.function, *examples)
                program = rewrite(program, self.constant_buffers) if self.fusion else program
                self.programs[signature] = use_fp8(program, report=not self.programs) if self.fp8 else program
            except HostReadError as reason:
                self.give_up(reason)
        return self.programs[signature] if self.recordable else None

    def give_up(self, reason: Exception) -> None:
        if self.fp8:
            raise UserError(f"fp8 needs a model that can be recorded, but {reason}. Or use bf16", ("precision",))
        logger.warning("The model runs eagerly, without fusion or graph replay: %s.", reason)
        self.recordable = False

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        program = self.record(*inputs)
        if program is None or modes.observer:
            outputs = self.function(*inputs)
            return tuple(outputs) if isinstance(outputs, Sequence) else (outputs,)
        if not (self.fusion and can_compile(inputs) and program.repays_compiling):
            return program(*inputs)
        if id(program) not in self._kernels:
            self._kernels[id(program)] = CompiledProgram(program)
        return self._kernels[id(program)](inputs)


def can_compile(inputs: Sequence[Tensor]) -> bool:
    """Not inside another recording, which fuses it anyway, nor while each op's results are watched."""
    is_busy = modes.recorder or modes.kernel_recorder or modes.observer
    return not is_busy and bool(inputs)


def bindings_of(tensors: Sequence[Tensor]) -> list[object]:
    """What a schedule assumes of the stored tensors that it reads."""
    return [each for tensor in tensors for each in (tensor.array, tensor.half_copy, tensor.requires_grad)]


def are_same(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))


class CompiledProgram:
    """A program's kernels, forward and backward, for each layout of its inputs. To autograd it is one op."""

    def __init__(self, program: Program, recompute: bool = False) -> None:
        self.program, self.stored, self.recompute = program, program.stored_tensors(), recompute
        self.schedules: dict[Hashable, tuple[Schedule, _Signature]] = {}
        self._bindings: list[object] = []

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not are_same(self._bindings, bindings := bindings_of(self.stored)):
            self._bindings, self.schedules = bindings, {}
        layouts = tuple(memory.layout_of(each.array) for each in inputs)
        key = (layouts, random.samples(), modes.tf32, modes.deterministic)
        if key not in self.schedules:
            self.schedules[key] = self._compile(inputs, layouts)
        schedule, signature = self.schedules[key]
        results, resume = schedule.start([each.array for each in inputs])
        outputs = [Tensor(result) for result in results]
        if signature.outputs:
            leaves = [(*inputs, *self.stored)[place] for place in signature.leaves]
            specs = [Spec(each.shape, each.dtype, each.backend) for each in leaves]
            context = Context(_Resumed(signature), [each._source() for each in leaves], specs)
            context.output_count = len(signature.outputs)
            context.save(resume, modes.random_stream, [each.array for each in (*inputs, *leaves)])
            overlap.watch(context)
            for position, place in enumerate(signature.outputs):
                outputs[place].requires_grad, outputs[place].origin = True, Output(context, position)
        return tuple(outputs)

    def _compile(self, inputs: Sequence[Tensor], layouts: Sequence[memory.Layout]) -> tuple[Schedule, "_Signature"]:
        with recording(inputs[0].backend) as recorder:
            given = [Tensor(recorder.input(each), x.requires_grad) for each, x in zip(layouts, inputs, strict=True)]
            twins = {tensor: _as_leaf(tensor) for tensor in self.stored if tensor.requires_grad}
            outputs = self.program.run(given, twins)
            learning = [place for place, output in enumerate(outputs) if output.requires_grad]
            results = [output.array for output in outputs]
            if not learning:
                return compile_graph(recorder.finish(results)), _Signature([], [], [])
            recorder.pause(results)
            wanted = [_dense_layout(results[place]) for place in learning]
            _send_back([outputs[place] for place in learning], [recorder.input(layout) for layout in wanted])
            gradients = [
                each.grad for each in (*given, *(twins.get(tensor, Tensor(tensor.array)) for tensor in self.stored))
            ]
            reached = {place: each.array for place, each in enumerate(gradients) if each is not None}
            graph = recorder.finish(list(reached.values()))
        return compile_graph(graph, self.recompute), _Signature(learning, wanted, list(reached))


@dataclass(frozen=True)
class _Signature:
    outputs: list[int]  # those that have gradients
    layouts: list[memory.Layout]  # in which backward takes these
    leaves: list[int]  # of the inputs and then the stored tensors, those that get gradients


def _as_leaf(tensor: Tensor) -> Tensor:
    twin = copy.copy(tensor)
    Tensor.__init__(twin, tensor.array, requires_grad=True)
    twin.half_copy, twin._gate = tensor.half_copy, None
    return twin


def _dense_layout(like: Array) -> memory.Layout:
    order = memory_order(like)
    return memory.layout_of(arrays.empty(like, [like.shape[axis] for axis in order]).transpose(inverse(order)))


@dataclass(frozen=True)
class _Given(Op):
    """The root of a backward pass that starts from several tensors."""

    name = "gradients"
    gradients: tuple[Array, ...]

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        return self.gradients


def _send_back(outputs: Sequence[Tensor], gradients: Sequence[Array]) -> None:
    specs = [Spec(each.shape, each.dtype, each.backend) for each in outputs]
    root = Context(_Given(tuple(gradients)), [each._source() for each in outputs], specs)
    autograd.backward(Output(root, 0), gradients[0])


@dataclass(frozen=True)
class _Resumed(Op):
    name = "the compiled function"
    differentiable_outputs = 1 << 16
    signature: _Signature

    def backward(self, ctx: Context, *gradients: Array) -> tuple[Array, ...]:
        resume, stream, backend = ctx.saved[0], ctx.saved[1], ctx.inputs[0].backend
        if resume is None:
            raise RuntimeError("a compiled function frees what it saved in its first backward pass: add the losses up")
        ctx.save(None, None)
        assert backend is not None
        given = []
        for gradient, layout in zip(gradients, self.signature.layouts, strict=True):
            if gradient is None or memory.layout_of(gradient) != layout:
                room = memory.viewed(backend.empty(layout.extent[1:], layout.dtype), 0, layout.shape, layout.strides)
                gradient = arrays.assign(room, 0 if gradient is None else gradient)
            given.append(gradient)
        with using(running_op=modes.running_op, random_stream=stream):
            return tuple(resume(given))
