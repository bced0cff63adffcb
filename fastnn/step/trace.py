"""Record a function of tensors as a list of ops, without running any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastnn.core.dtypes import DType
from fastnn.core.modes import modes, using
from fastnn.core.op import Op, Spec
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import HostReadError


@dataclass(eq=False)
class Node:
    """One call. Tensors that hold a `Spec` stand for values to come; any other is a weight or a constant."""

    op: Op
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]
    grad_enabled: bool
    half: DType | None


@dataclass
class Recorder:
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        self.nodes.append(Node(op, inputs, outputs, modes.grad_enabled, modes.half))


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Tensor) and isinstance(value.array, Spec)


def symbol(like: Tensor) -> Tensor:
    return Tensor(Spec(like.shape, like.dtype, like.backend), like.requires_grad)


@dataclass
class Program:
    inputs: Sequence[Tensor]
    nodes: list[Node]
    outputs: Sequence[Tensor]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the ops, with autograd. A value is let go after its last use."""
        values = dict(zip(self.inputs, inputs, strict=True))
        last_use = {value: node for node in self.nodes for value in (*node.outputs, *node.inputs)}
        kept = set(self.outputs)

        def known(value: Any) -> Any:
            if is_symbolic(value) and value not in values:
                raise HostReadError("it keeps a tensor from one call for the next: use a buffer and copy_")
            return values[value] if is_symbolic(value) else value

        def run(node: Node) -> None:
            with using(grad_enabled=node.grad_enabled, half=node.half):
                results = apply(node.op, *map(known, node.inputs))
            values.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True))

        for node in self.nodes:
            run(node)
            for value in (*node.inputs, *node.outputs):
                if last_use[value] is node and value not in kept:
                    values.pop(value, None)
        return tuple(map(known, self.outputs))


def trace(function: Callable[..., Any], *examples: Tensor) -> Program:
    """Only the examples' shapes, dtypes and devices count. Raises HostReadError if `function` reads a value."""
    inputs, recorder = [symbol(example) for example in examples], Recorder()
    with using(recorder=recorder):
        outputs = function(*inputs)
    return Program(inputs, recorder.nodes, tuple(outputs) if isinstance(outputs, Sequence) else (outputs,))
