"""An op list for any batch size and text length.

A recording holds plain numbers. So the model is recorded at several sizes, and each whole number that differs
between the recordings is fitted as a + b × batch + c × length + d × batch × length, then checked at one size more.
"""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastnn import nn
from fastnn.core.modes import enable_grad
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.ops.create import Create
from fastnn.step.trace import Node, Program, is_symbolic, trace
from fastnn.zoo.shapes import symbolic_input

_BATCH, _OTHER_BATCH = 4, 11
_SHORTER = 3  # tokens by which the checked length falls short
_SIZED_OPS = ("reshape", "expand", "slice", "overwrite", "full", "arange")


class Varying(NamedTuple):
    """The four coefficients."""

    constant: int
    batch: int
    length: int
    both: int

    def at(self, batch: int, length: int) -> int:
        return self.constant + self.batch * batch + self.length * length + self.both * batch * length


class NotGeneralError(ValueError):
    """The model does something else at another size."""


@dataclass
class _Fit:
    points: list[tuple[int, int]]  # (batch, length): the corners of a unit square, then the check

    def number(self, values: Sequence[int]) -> Varying:
        batch, length = self.points[0]
        here, wider, *rest = values[:-1]
        shorter, wider_shorter = rest or (here, wider)
        both = (wider - here) - (wider_shorter - shorter)
        per_batch, per_token = wider - here - both * length, here - shorter - both * batch
        fitted = Varying(here - Varying(0, per_batch, per_token, both).at(batch, length), per_batch, per_token, both)
        if fitted.at(*self.points[-1]) != values[-1]:
            raise NotGeneralError("a size in it does not grow evenly")
        return fitted

    def value(self, values: Sequence[Any]) -> Any:
        """One setting or input, from its value in each recording."""
        first = values[0]
        if isinstance(first, Tensor):
            if not is_symbolic(first) and not all(_same_constant(first, each) for each in values):
                raise NotGeneralError("it makes a tensor on the host from its input's shape")
            return first
        if all(each == first for each in values):
            return first
        if all(type(each) is int for each in values):
            return self.number(values)
        if all(isinstance(each, slice) for each in values):
            return slice(*self.value([(each.start, each.stop, each.step) for each in values]))
        if all(isinstance(each, tuple) and len(each) == len(first) for each in values):
            return tuple(map(self.value, zip(*values, strict=True)))
        raise NotGeneralError("it computes a number in Python from its input's shape")

    def node(self, nodes: Sequence[Node]) -> Node:
        op = copy.copy(nodes[0].op)
        if op.name in _SIZED_OPS:
            for field in dataclasses.fields(op):  # type: ignore[arg-type]
                object.__setattr__(op, field.name, self.value([getattr(node.op, field.name) for node in nodes]))
        elif op.name != "rand" and any(node.op != op for node in nodes):
            raise NotGeneralError(f"the settings of {op.name} follow its input's shape")
        if isinstance(op, Create):  # its input only names a device
            return replace(nodes[0], op=op, inputs=[None])
        inputs = [self.value(each) for each in zip(*(node.inputs for node in nodes), strict=True)]
        return replace(nodes[0], op=op, inputs=inputs)


def _same_constant(first: Tensor, other: object) -> bool:
    return other is first or (isinstance(other, Tensor) and np.array_equal(first.numpy(), other.numpy()))


def _outline(program: Program) -> list[object]:
    """Which op reads which result."""
    places = {value: place for place, value in enumerate(v for node in program.nodes for v in node.outputs)}
    calls = [(node.op.name, [places.get(value) for value in node.inputs]) for node in program.nodes]
    return [*calls, [places.get(value) for value in program.outputs]]


def record(model: nn.Module, info: DataInfo, free_length: bool) -> tuple[Program, list[int | Varying]]:
    """The op list, in which `Varying` stands for sizes, and the shape of its result."""
    length, *rest = info.input_shape
    points = [(_BATCH, length), (_BATCH + 1, length)]
    if free_length:
        if length <= _SHORTER + 1:
            raise NotGeneralError("its context is too short to tell")
        points += [(_BATCH, length - 1), (_BATCH + 1, length - 1)]
    points.append((_OTHER_BATCH, length - _SHORTER * free_length))
    inputs = [symbolic_input(replace(info, input_shape=(n, *rest)), batch) for batch, n in points]
    with enable_grad():  # with gradients, a write into a tensor is recorded as a new tensor, which ONNX can hold
        programs = [trace(model, x.requires_grad_(info.input_kind != "tokens")) for x in inputs]
    outline, fit = _outline(programs[0]), _Fit(points)
    if any(_outline(program) != outline for program in programs[1:]):
        raise NotGeneralError("it loops or branches on its input's shape")
    nodes = [fit.node(each) for each in zip(*(program.nodes for program in programs), strict=True)]
    return replace(programs[0], nodes=nodes), list(fit.value([program.outputs[0].shape for program in programs]))
