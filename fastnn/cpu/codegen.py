"""LLVM IR for a fused loop: a kernel that walks the rows, and one that adds up what its tasks reduced down the columns.

Their words are the loop's arrays, its scalars, each noise's stream and first position, and an array of shares for each
reduction that spans tasks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fastnn.compiler.fuse import Level
from fastnn.compiler.graph import Guard
from fastnn.compiler.index import Digit, Index
from fastnn.compiler.loop import Access, Loop, Output
from fastnn.core import dtypes
from fastnn.core.dtypes import DType
from fastnn.cpu import primitives
from fastnn.cpu.geometry import Geometry, step_within
from fastnn.cpu.ir import Function, Pointer, Value, Variable, kind_of

SPANNING = (Level.COLUMN, Level.TOTAL)
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "max": primitives.maximum,
    "min": primitives.minimum,
}
_LONGEST_KEPT = 4096  # columns of a costly value that wait on the stack for the next pass


@dataclass
class Place:
    """A vector of a row, and the values known there. `row` counts through all the matrices."""

    row: Value
    column: Value
    mask: Value | None = None  # of the lanes that the row reaches, in its last vector
    values: dict[int, Value] = field(default_factory=dict)


def _stored_kind(dtype: DType) -> str:
    return "i8" if dtype == dtypes.boolean else kind_of(dtype)


def _both(a: Value | None, b: Value | None) -> Value | None:
    return a if b is None else b if a is None else a & b


class ValueWriter:
    """Writes a loop's instructions on demand. A value that is the same in all lanes stays a scalar."""

    def __init__(self, loop: Loop, geometry: Geometry) -> None:
        self.loop, self.geometry, self.lanes = loop, geometry, geometry.lanes
        self.code = code = Function()
        kinds = {access.array: _stored_kind(access.dtype) for access in loop.accesses}
        self.arrays = [code.array(kinds[number]) for number in range(len(kinds))]
        self.scalars = [code.argument("double").to(kind_of(x.dtype)) for x in loop.instructions if x.op == "scalar"]
        draws = {each.detail[0] for each in loop.instructions if each.op == "draw"}
        self.noises = [(code.argument(), code.argument()) for _ in draws]
        self.shares = {number: code.array(self.kind(number)) for number in loop.reductions(*SPANNING)}

    def kind(self, number: int) -> str:
        return kind_of(self.loop.instructions[number].dtype)

    def vectors(self, row: Value, strip: Value, known: dict[int, Value]) -> Iterator[Place]:
        """Yields inside a loop over the strip's whole vectors, and then once more if some columns are left."""
        width = self.geometry.columns // self.geometry.strips
        whole, first = width - width % self.lanes, strip * width
        if whole:
            with self.code.loop(0, whole, self.lanes) as column:
                yield Place(row, first + column, None, dict(known))
        if width > whole:
            yield Place(row, first + whole, self.code.lane_numbers(self.lanes) < width - whole, dict(known))

    # Indices.

    def _index(self, index: Index, row: Value, column: Value) -> Value:
        terms = sorted(index.terms, key=lambda term: not self.geometry.is_fixed_in_row(Index(0, (term,))))
        total = self.code.constant(index.offset, row.kind)
        for stride, digit in terms:  # in this order, the row's share moves out of the loop
            total += self._digit(digit, row, column) * stride
        return total

    def _digit(self, digit: Digit, row: Value, column: Value) -> Value:
        columns, high = self.geometry.columns, digit.low * digit.size
        if digit.of:
            return self._index(digit.of, row, column) // digit.low % digit.size
        if digit.low % columns == 0:
            value = row // (digit.low // columns)
        elif columns % high == 0:
            return column // digit.low % digit.size if high < columns else column // digit.low
        else:
            value = (row * columns + column) // digit.low
        return value % digit.size if high < self.loop.space.size else value

    def first_lane(self, index: Index, place: Place) -> Value:
        step = step_within(index, self.geometry.columns)
        if step is None:
            return self._index(index, place.row, place.column)
        return self._index(index, place.row, self.code.constant(0, "i64")) + place.column * step

    def each_lane(self, index: Index, place: Place) -> Value:
        step = self.geometry.step(index)
        if step == 0:
            return self.first_lane(index, place)
        kind = "i32" if max(self.loop.space.size, *map(abs, index.bounds)) < 2**30 else "i64"
        lanes = self.code.lane_numbers(self.lanes, kind)
        if step is None:
            return self._index(index, place.row.to(kind), place.column.to(kind) + lanes)
        return self.first_lane(index, place).to(kind) + lanes * step

    def _passes(self, guards: Sequence[Guard], place: Place) -> Value | None:
        passes = None
        for index, low, high in guards:
            at = self.each_lane(index, place)
            passes = _both(passes, (at >= low) & (at < high))
        return passes

    # Memory.

    def _pointer(self, access: Access, place: Place) -> Pointer:
        is_dense = self.geometry.step(access.at) == 1
        return self.arrays[access.array] + (self.first_lane if is_dense else self.each_lane)(access.at, place)

    def load(self, access: Access, place: Place) -> Value:
        pointer, passes = self._pointer(access, place), self._passes(access.guards, place)
        if self.geometry.step(access.at) != 0:
            return pointer.load(self.lanes, _both(passes, place.mask))
        if passes is None:
            return pointer.load()
        is_read = (passes & place.mask if place.mask and passes.lanes > 1 else passes).across_lanes(operator.or_)
        return passes.where(Pointer(is_read.where(pointer.address, self.code.words.address), pointer.kind).load(), 0)

    def store(self, outputs: Sequence[Output], place: Place, is_one: bool = False) -> None:
        """All are computed before any is stored, since one may overwrite what another reads."""
        values = [self.value(output.value, place).to(_stored_kind(output.access.dtype)) for output in outputs]
        for (access, *_), value in zip(outputs, values, strict=True):
            if is_one or self.geometry.step(access.at) == 0:
                (self.arrays[access.array] + self.first_lane(access.at, place)).store(value.lane(0))
            else:
                self._pointer(access, place).store(value.broadcast(self.lanes), place.mask)

    # Instructions.

    def value(self, number: int, place: Place) -> Value:
        if number not in place.values:
            place.values[number] = self._computed(number, place)
        return place.values[number]

    def _computed(self, number: int, place: Place) -> Value:
        op, dtype, operands, detail = self.loop.instructions[number]
        values, kind = [self.value(each, place) for each in operands], kind_of(dtype)
        match op:
            case "load":
                return self.load(detail, place).to(kind, unsigned=detail.dtype.kind == "u")
            case "draw":
                stream, first = self.noises[detail[0]]
                return primitives.uniform(stream, first + self.each_lane(detail[1], place).to("i64"))
            case "index":
                return self.each_lane(detail, place).to(kind)
            case "inside":
                return self._passes(detail, place) or self.code.constant(True, kind)
            case "constant":
                return self.code.constant(detail, kind)
            case "scalar":
                return self.scalars[detail]
            case "convert":
                return values[0].to(kind)
            case "round":
                return values[0].to(kind_of(detail)).to(kind, unsigned=detail.kind == "u")
        return primitives.FORMS[op](*values)

    def combine(self, number: int) -> Callable[[Value, Value], Value]:
        return _COMBINE[self.loop.instructions[number].detail[0]]

    def start(self, number: int, lanes: int, kind: str = "") -> Value:
        """Of a reduction."""
        how, kind = self.loop.instructions[number].detail[0], kind or self.kind(number)
        largest = 2**63 - 1 if kind == "i64" else math.inf
        return self.code.constant({"sum": 0, "max": -largest - 1, "min": largest}[how], kind, lanes)

    def share(self, number: int, part: Value, place: Place) -> Pointer:
        """`part` counts through all the matrices. Each has room for whole vectors."""
        return self.shares[number] + (part * padded_columns(self.geometry) + place.column)


def padded_columns(geometry: Geometry) -> int:
    return -(-geometry.columns // geometry.lanes) * geometry.lanes


class RowWriter(ValueWriter):
    """A row takes one pass, and one more for each reduction along it whose result the row needs."""

    def __init__(self, loop: Loop, geometry: Geometry) -> None:
        super().__init__(loop, geometry)
        self.stages = loop.stages()
        self.fixed: set[int] = set()  # the values that do not change along a row
        for number in range(len(loop.instructions)):
            self.fixed.update([number] * self._is_fixed(number))
        self.kept: dict[int, Pointer] = {}

    def _is_fixed(self, number: int) -> bool:
        op, _, operands, detail = self.loop.instructions[number]
        if op == "reduce":
            return detail[1] is Level.ROW
        guards = detail.guards if op == "load" else detail if op == "inside" else ()
        own = [detail.at] if op == "load" else [detail[1]] if op == "draw" else [detail] * (op == "index")
        indices = [*own, *(guard[0] for guard in guards)]
        return self.fixed.issuperset(operands) and all(map(self.geometry.is_fixed_in_row, indices))

    def write(self) -> Function:
        code, geometry = self.code, self.geometry
        matrix, part, strip = code.digits(code.task, geometry.parts, geometry.strips)
        own_part, first = matrix * geometry.parts + part, part * geometry.rows_at_once
        totals = {number: Variable(self.start(number, self.lanes)) for number in self.loop.reductions(Level.TOTAL)}
        for number in self.loop.reductions(Level.COLUMN):
            for place in self.vectors(first, strip, {}):
                self.share(number, own_part, place).store(self.start(number, self.lanes))
        with code.loop(first, (first + geometry.rows_at_once).at_most(geometry.rows)) as row:
            start = Place(matrix * geometry.rows + row, code.constant(0, "i64"))
            for stage in range(max(self.stages) + 1):
                self._write_pass(stage, start, strip, own_part, totals)
            self.store([each for each in self.loop.outputs if each.level is Level.ROW], start, is_one=True)
        for number, total in totals.items():
            (self.shares[number] + code.task).store(total.value.across_lanes(self.combine(number)))
        return code

    def _work_of(self, stage: int) -> tuple[list[Output], list[int], list[int]]:
        """The outputs and the reductions of a pass, and the values that they take."""
        loop, last = self.loop, max(self.stages)
        elements = [each for each in loop.outputs if each.level is Level.ELEMENT]
        outputs = [each for each in elements if (last if each.is_late else self.stages[each.value]) == stage]
        terms = {number: loop.instructions[number].operands[0] for number in loop.reductions(*Level)}
        sums = [number for number, term in terms.items() if self.stages[term] == stage]
        return outputs, sums, [*(each.value for each in outputs), *(terms[number] for number in sums)]

    def _behind(self, values: Iterable[int]) -> list[int]:
        """All that computing them takes, short of reductions and of what an earlier pass kept."""
        used = set(values)
        for number in reversed(range(len(self.loop.instructions))):
            if number in used and number not in self.kept and self.loop.instructions[number].op != "reduce":
                used.update(self.loop.instructions[number].operands)
        return sorted(used)

    def _write_pass(self, stage: int, start: Place, strip: Value, part: Value, totals: dict[int, Variable]) -> None:
        outputs, sums, values = self._work_of(stage)
        needed = self._behind(values)
        for number in self.fixed.intersection(needed):
            self.value(number, start)
        later = self._behind(each for n in range(stage + 1, max(self.stages) + 1) for each in self._work_of(n)[2])
        costly = [n for n in needed if n in later and self.loop.instructions[n].op in (*primitives.COSTLY, "draw")]
        costly = [n for n in costly if n not in (*self.fixed, *self.kept) and self.geometry.columns <= _LONGEST_KEPT]
        keeping = {number: self.code.scratch(self.kind(number), padded_columns(self.geometry)) for number in costly}
        along = {n: Variable(self.start(n, self.lanes)) for n in sums if n in self.loop.reductions(Level.ROW)}
        for place in self.vectors(start.row, strip, start.values) if values else ():
            place.values |= {n: (row + place.column).load(self.lanes) for n, row in self.kept.items() if n in needed}
            for number, row in keeping.items():
                (row + place.column).store(self.value(number, place).broadcast(self.lanes))
            for number in sums:
                self._accumulate(number, place, part, along.get(number) or totals.get(number))
            self.store(outputs, place)
        self.kept |= keeping
        start.values |= {number: total.value.across_lanes(self.combine(number)) for number, total in along.items()}

    def _accumulate(self, number: int, place: Place, part: Value, total: Variable | None) -> None:
        term, combine = self.value(self.loop.instructions[number].operands[0], place), self.combine(number)
        if total is None:
            share = self.share(number, part, place)
            share.store(combine(share.load(self.lanes), term))
        else:
            total.value = combine(total.value, place.mask.where(term, self.start(number, 1)) if place.mask else term)


def main_kernel(loop: Loop, geometry: Geometry) -> Function:
    return RowWriter(loop, geometry).write()


def finishing_kernel(loop: Loop, geometry: Geometry, level: Level) -> Function:
    """It has a task for each strip of each matrix or, for totals, one. Floats are added in float64."""
    writer = ValueWriter(loop, geometry)
    code, is_total = writer.code, level is Level.TOTAL
    matrix, strip = code.digits(code.task, geometry.strips)
    lanes, parts = (1, geometry.tasks) if is_total else (geometry.lanes, geometry.parts)
    first = Place(code.task, code.task, code.lane_numbers(geometry.lanes) < 1)
    for place in [first] if is_total else writer.vectors(matrix * geometry.rows, strip, {}):
        wide = {n: "i64" if writer.kind(n) == "i64" else "double" for n in loop.reductions(level)}
        totals = {number: Variable(writer.start(number, lanes, kind)) for number, kind in wide.items()}
        with code.loop(0, parts) as part:
            for number, total in totals.items():
                share = writer.shares[number] + part if is_total else writer.share(number, matrix * parts + part, place)
                total.value = writer.combine(number)(total.value, share.load(lanes).to(wide[number]))
        place.values |= {number: total.value.to(writer.kind(number)) for number, total in totals.items()}
        writer.store([each for each in loop.outputs if each.level is level], place, is_total)
    return code
