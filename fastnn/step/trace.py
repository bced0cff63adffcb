"""Record a function of tensors as a list of ops, without running any."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

from fastnn.core.dtypes import DType
from fastnn.core.modes import modes, using
from fastnn.core.op import Op, Spec
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import HostReadError

T = TypeVar("T")

_LIBRARY = ("fastnn.core", "fastnn.ops", "fastnn.nn", "fastnn.step", "fastnn.zoo.recording", "contextlib")


@dataclass(eq=False)
class Node:
    """One call. Tensors that hold a `Spec` stand for values to come; any other is a weight or a constant."""

    op: Op
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]
    grad_enabled: bool
    half: DType | None
    line: str = ""  # of the model
    replaces: Sequence["Node"] = ()  # those whose results a rewrite did away with


@dataclass
class Recorder:
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: Op, inputs: Sequence[object], outputs: Sequence[Tensor]) -> None:
        self.nodes.append(Node(op, inputs, outputs, modes.grad_enabled, modes.half, _calling_line()))

    def flush(self) -> None:
        """The function needs the listed ops to have run."""
        raise HostReadError("it calls backward, or an optimizer, in its forward pass")


def _calling_line() -> str:
    """The innermost that is not in fastnn's own layers and ops."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARY):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def is_symbolic(value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(value.array, Spec)


def symbol(like: Tensor) -> Tensor:
    return Tensor(Spec(like.shape, like.dtype, like.backend), like.requires_grad)


@dataclass
class Program:
    inputs: Sequence[Tensor]
    nodes: list[Node]
    outputs: Sequence[Tensor]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.run(inputs, {})

    @functools.cached_property
    def repays_compiling(self) -> bool:
        read = sum(value.numel() for node in self.nodes for value in node.inputs if isinstance(value, Tensor))
        return bool(self.inputs) and read >= self.inputs[0].backend.least_to_compile

    def stored_tensors(self) -> list[Tensor]:
        """The weights, buffers and constants that it reads."""
        values = [*(value for node in self.nodes for value in node.inputs), *self.outputs]
        return list(dict.fromkeys(value for value in values if isinstance(value, Tensor) and not is_symbolic(value)))

    def run(self, inputs: Sequence[Tensor], stand_ins: Mapping[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Run the ops, with autograd, and with `stand_ins` for stored tensors. A value is let go after its last use."""
        values = {**stand_ins, **dict(zip(self.inputs, inputs, strict=True))}
        last_use = {value: node for node in self.nodes for value in _tensors_of(node)}
        kept = set(self.outputs)
        for node in self.nodes:
            run_node(node, values)
            for value in _tensors_of(node):
                if last_use[value] is node and value not in kept:
                    values.pop(value, None)
        return tuple(_known(output, values) for output in self.outputs)


def _tensors_of(node: Node) -> list[Tensor]:
    return [value for value in (*node.inputs, *node.outputs) if isinstance(value, Tensor)]


def _known(value: T, values: Mapping[Tensor, Tensor]) -> T | Tensor:
    if is_symbolic(value) and value not in values:
        raise HostReadError("it keeps a tensor from one call for the next: use a buffer and copy_")
    return values.get(value, value) if isinstance(value, Tensor) else value


def run_node(node: Node, values: dict[Tensor, Tensor]) -> None:
    with using(grad_enabled=node.grad_enabled, half=node.half, source_line=node.line):
        results = apply(node.op, *(_known(value, values) for value in node.inputs))
    values.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True))


def trace(function: Callable[..., Any], *examples: Tensor) -> Program:
    """Only the examples' shapes, dtypes and devices count. Raises HostReadError if `function` reads a value."""
    inputs, recorder = [symbol(example) for example in examples], Recorder()
    with using(recorder=recorder):
        outputs = function(*inputs)
    return Program(inputs, recorder.nodes, tuple(outputs) if isinstance(outputs, Sequence) else (outputs,))
