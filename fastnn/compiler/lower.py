"""From a group of nodes to a `Loop`: inlined values are written out at their readers' indices, and constants fold."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Group, Level
from fastnn.compiler.graph import Buffer, Concat, Draw, Guard, Map, Memory, Node, Operand, Read, Reduce, Store, whole
from fastnn.compiler.index import Index, canonical
from fastnn.compiler.loop import Access, Instruction, Loop, Output
from fastnn.compiler.partition import Partition
from fastnn.core import dtypes
from fastnn.core.arrays import ROUNDED
from fastnn.core.dtypes import DType
from fastnn.core.expression import PREDICATES, PRIMITIVES, Expr, Scalar
from fastnn.core.modes import modes

Guards = tuple[Guard, ...]

_CACHED = 1 << 14  # elements


class Lowered(NamedTuple):
    loop: Loop
    arrays: list[tuple[Buffer, int]]  # with offsets
    scalars: list[float]
    draws: list[tuple[int, int]]  # sites, and numbers drawn for a sample


def lower(
    group: Group, partition: Partition, needed: Collection[Node], c_expressions: bool
) -> tuple[Lowered, set[Node]]:
    """`needed` has the members that something outside the group reads. Also returns all the nodes that went into it."""
    assert group.space is not None
    builder, outputs = _Builder(group, partition, c_expressions), []
    for node, level in group.members.items():
        value = builder.member(node, group.space.position(Level.ELEMENT if isinstance(node, Reduce) else level))
        builder.unrounded[node] = value
        if isinstance(node, Store) or node in needed:
            target = node.target if isinstance(node, Store) else whole(node)  # type: ignore[arg-type]
            access = builder.access(target.through(group.space.position(level)), ())
            outputs.append((node, Output(access, value, level, isinstance(target.buffer, Memory))))
            value = builder.rounded(value, target.buffer.dtype)  # as other loops will read it
        builder.members[node] = value
    reduced = [node.side for node, output in outputs if output.level in (Level.COLUMN, Level.TOTAL)]
    return builder.finish([output for _, output in outputs], bool(reduced) and all(reduced)), {
        *builder.computed,
        *group.members,
    }


def _wide(dtype: DType) -> DType:
    return dtype if dtype == dtypes.boolean else dtypes.accumulator(dtype)


class _Builder:
    def __init__(self, group: Group, partition: Partition, c_expressions: bool) -> None:
        self.group, self.partition, self.c_expressions = group, partition, c_expressions
        self.computed: set[Node] = set()
        self.instructions: list[Instruction] = []
        self.members: dict[Node, int] = {}
        self.unrounded: dict[Node, int] = {}
        self._numbers: dict[Instruction, int] = {}
        self._values: dict[Hashable, int] = {}
        self._recomputed: frozenset[Buffer] = frozenset()

    def member(self, node: Node, position: Index) -> int:
        self._recomputed = self.partition.recomputed.get(node, frozenset())
        if isinstance(node, Map | Concat):
            return self._compute(node, position, ())
        assert isinstance(node, Store | Reduce)
        value = self._read(node.source.through(position), ())
        if isinstance(node, Store):
            return value
        is_stored_float = node.source.buffer in self.members and node.source.buffer.dtype in dtypes.HALVES
        if is_stored_float and node.how == "sum" and self.group.members[node] is Level.COLUMN:
            value = self.unrounded[node.source.buffer]  # a bias's gradient gains nothing from the rounding
        detail = (node.how, self.group.members[node])
        real = dtypes.accumulator(node.dtype)
        return self._convert(self._add("reduce", real, (self._convert(value, real),), detail), _wide(node.dtype))

    def access(self, read: Read, guards: Guards) -> Access:
        """Its `array` is the buffer and the offset, until `finish` numbers them."""
        at, buffer = canonical(read.at), read.buffer
        address = (buffer.address if isinstance(buffer, Memory) else 0) + at.offset * buffer.dtype.itemsize
        is_free = at.distinct <= _CACHED or at == indices.identity(buffer.size)  # to read where it is not needed
        if is_free and at.bounds[0] >= 0 and at.bounds[1] < buffer.size:
            guards = ()
        array: Any = (buffer, at.offset)
        is_bits = buffer in self.partition.bits
        return Access(array, buffer.dtype, at._replace(offset=0), math.gcd(address, 16), guards, is_bits)

    def rounded(self, value: int, dtype: DType) -> int:
        return value if dtype == _wide(dtype) else self._add("round", _wide(dtype), (value,), dtype)

    def _add(self, op: str, dtype: DType, operands: tuple[int, ...] = (), detail: object = None) -> int:
        instruction = Instruction(op, dtype, operands, detail)
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._numbers[instruction]

    def _read(self, read: Read, guards: Guards) -> int:
        buffer = read.buffer
        if buffer in self.members and buffer not in self._recomputed:
            return self.members[buffer]
        if not self.partition.is_inlined(buffer) and buffer not in self._recomputed:
            return self._add("load", _wide(buffer.dtype), (), self.access(read, guards))
        assert isinstance(buffer, Map | Concat)
        if (key := (read, guards, self._recomputed)) not in self._values:
            self._values[key] = self._compute(buffer, read.at, guards)
        return self._values[key]

    def _compute(self, node: Map | Concat, position: Index, guards: Guards) -> int:
        self.computed.add(node)
        if isinstance(node, Concat):
            return self._select(node, position, guards)
        operands = [self._operand(operand, node.real, position, guards) for operand in node.operands]
        if node.formula.cuda and self.c_expressions:
            value = self._add(
                "formula", node.real, tuple(self._convert(each, node.real) for each in operands), node.formula
            )
        else:
            quick = any(each.dtype in dtypes.HALVES for each in (node, *(read.buffer for read in node.sources())))
            named = dict(zip(node.formula.arguments, operands, strict=True))
            value = self._expression(node.formula.expr, named, node.real, quick)
        value = self._convert(value, _wide(node.dtype))
        rounds = modes.rounds_every_op or node.formula is ROUNDED or not dtypes.is_float(node.dtype)
        return self.rounded(value, node.dtype) if rounds else value

    def _operand(self, operand: Operand, real: DType, position: Index, guards: Guards) -> int:
        if isinstance(operand, Read):
            return self._read(operand.through(position), guards)
        if isinstance(operand, Draw):
            at = canonical(indices.compose(operand.at, position))
            return self._add("draw", dtypes.float32, (), (operand[:2], at, math.gcd(operand.per_sample, 8)))
        if isinstance(operand, Index):
            return self._add("index", dtypes.int64, (), canonical(indices.compose(operand, position)))
        return self._constant(operand, real)

    def _select(self, node: Concat, position: Index, guards: Guards) -> int:
        dtype, choices = _wide(node.dtype), []
        for region in node.regions:
            tests, inside = region.locate(position)
            if any(index.bounds[1] < low or index.bounds[0] >= high for index, low, high in tests):
                continue
            open_tests = [test for test in tests if not test[1] <= test[0].bounds[0] <= test[0].bounds[1] < test[2]]
            own = tuple((canonical(index), low, high) for index, low, high in open_tests)
            choices.append((own, self._read(region.source.through(inside), (*guards, *own))))
            if not own:
                return choices[-1][1]
        if node.background is not None:
            value = self._read(node.background.through(position), guards)
        else:
            value = choices.pop()[1] if choices else self._constant(0, dtype)
        for own, chosen in choices:
            value = self._add("where", dtype, (self._add("inside", dtypes.boolean, (), own), chosen, value), False)
        return value

    def _constant(self, value: Scalar, dtype: DType) -> int:
        kind = bool if dtype == dtypes.boolean else float if dtypes.is_float(dtype) else int
        return self._add("constant", dtype, (), kind(value))

    def _number(self, value: int) -> Scalar | None:
        return self.instructions[value].detail if self.instructions[value].op == "constant" else None

    def _convert(self, value: int, dtype: DType) -> int:
        instruction = self.instructions[value]
        if instruction.dtype == dtype:
            return value
        if instruction.op == "constant" and math.isfinite(instruction.detail):
            return self._constant(instruction.detail, dtype)
        if instruction.op == "convert" and self.instructions[instruction.operands[0]].dtype == dtypes.boolean:
            return self._convert(instruction.operands[0], dtype)
        return self._add("convert", dtype, (value,))

    def _expression(self, expr: Expr, named: dict[str, int], real: DType, quick: bool) -> int:
        if isinstance(expr.value, str):
            return self._convert(named[expr.value], real)
        if expr.value is not None:
            return self._constant(expr.value, real)
        operands = [self._expression(operand, named, real, quick) for operand in expr.operands]
        tests = len(operands) if expr.op.startswith("logical") else expr.op == "where"
        operands = [self._convert(each, dtypes.boolean if n < tests else real) for n, each in enumerate(operands)]
        return self._primitive(expr.op, operands, real, quick and real == dtypes.float32)

    def _primitive(self, op: str, operands: list[int], real: DType, quick: bool) -> int:
        dtype, numbers = dtypes.boolean if op in PREDICATES else real, [self._number(each) for each in operands]
        if None not in numbers:
            with np.errstate(all="ignore"):
                wide = [np.array(each, dtypes.float64 if dtypes.is_float(real) else real) for each in numbers]
                return self._constant(PRIMITIVES[op].numpy(*wide).item(), dtype)
        if op == "where" and numbers[0] is not None:
            return operands[1 if numbers[0] else 2]
        if (op, numbers[-1]) in _NO_CHANGE:
            return operands[0]
        if (op, numbers[0]) in (("add", 0), ("multiply", 1)):
            return operands[1]
        if op == "divide" and quick and numbers[1]:
            return self._primitive("multiply", [operands[0], self._constant(1 / numbers[1], real)], real, quick)
        if op == "power" and numbers[1] in _POWERS and dtypes.is_float(real):
            return self._expression(_POWERS[numbers[1]], {"x": operands[0]}, real, quick)
        return self._add(op, dtype, tuple(operands), quick and op in ("exp", "divide", "tanh"))

    def finish(self, outputs: list[Output], finishes_on_side: bool) -> Lowered:
        """Drop what folding has left unused, and turn what differs between equal blocks into arguments."""
        arrays: dict[Any, int] = {}
        draws: dict[tuple[int, int], int] = {}
        scalars: list[float] = []
        numbers: dict[int, int] = {}
        kept: list[Instruction] = []
        used = {output.value for output in outputs}
        for number in reversed(range(len(self.instructions))):
            used.update(self.instructions[number].operands if number in used else ())
        for number in sorted(used):
            op, dtype, operands, detail = self.instructions[number]
            if op == "load":
                detail = detail._replace(array=arrays.setdefault(detail.array, len(arrays)))
            elif op == "draw":
                detail = (draws.setdefault(detail[0], len(draws)), *detail[1:])
            elif op == "constant" and isinstance(detail, float) and math.isfinite(detail) and detail * 2 % 1:
                scalars.append(detail)
                op, detail = "scalar", len(scalars) - 1
            numbers[number] = len(kept)
            kept.append(Instruction(op, dtype, tuple(numbers[each] for each in operands), detail))
        places = list(arrays)
        for place, output in enumerate(outputs):
            access = output.access._replace(array=len(places))
            places.append(output.access.array)
            outputs[place] = output._replace(access=access, value=numbers[output.value])
        assert self.group.space is not None
        return Lowered(
            Loop(self.group.space, tuple(kept), tuple(outputs), finishes_on_side), places, scalars, list(draws)
        )


_NO_CHANGE = {("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1), ("power", 1)}
_X, _ONE = Expr("argument", value="x"), Expr("constant", value=1)
_SQUARE = Expr("multiply", (_X, _X))
_POWERS: dict[Any, Expr] = {
    0: _ONE,
    2: _SQUARE,
    3: Expr("multiply", (_SQUARE, _X)),
    4: Expr("multiply", (_SQUARE, _SQUARE)),
    0.5: Expr("sqrt", (_X,)),
    -0.5: Expr("rsqrt", (_X,)),
    -1: Expr("divide", (_ONE, _X)),
    -1.5: Expr("divide", (Expr("rsqrt", (_X,)), _X)),
    -2: Expr("divide", (_ONE, _SQUARE)),
}
