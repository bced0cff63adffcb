"""CUDA source for a fused loop: the holes of `kernels/fused.cu`.

Each value is written in the outermost scope that it does not change in. Large arrays are fetched a whole batch of rows
ahead of their use, since the compiler cannot move a load above a store that might overlap it.
"""

from __future__ import annotations

import string
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastnn.compiler.fuse import Level
from fastnn.compiler.loop import Access, Loop, Output
from fastnn.core import dtypes
from fastnn.cuda import compiler
from fastnn.cuda.addressing import Addressing, Variance
from fastnn.cuda.geometry import Geometry, is_streamed
from fastnn.cuda.launch import C_TYPES
from fastnn.cuda.render import c_function, c_number, c_primitive

_REDUCED = (Level.COLUMN, Level.TOTAL)


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)

    def add_block(self, head: str, lines: Sequence[str], tail: str = "}") -> None:
        self.lines += [head, *(f"    {line}" for line in lines), tail]


class ValueWriter:
    """Writes a loop's instructions, on demand, into nested scopes: the kernel, a row, a run of columns, an element."""

    def __init__(self, loop: Loop, addressing: Addressing) -> None:
        self.loop, self.at, self.vector = loop, addressing, addressing.vector
        self.kernel, self.row, self.run, self.element = Scope(), Scope(), Scope(), Scope()
        self.functions: list[str] = []
        self.variances: list[Variance] = []
        for number in range(len(loop.instructions)):
            self.variances.append(self._variance(number))

    def _variance(self, number: int) -> Variance:
        op, _, operands, detail = self.loop.instructions[number]
        if op == "load":
            return self.at.variance(detail.at) | self.at.guard_variance(detail.guards)
        if op in ("draw", "index"):
            return self.at.variance(detail[1] if op == "draw" else detail)
        if op == "inside":
            return self.at.guard_variance(detail)
        if op == "reduce":
            return Variance(detail[1] is Level.ROW, *[detail[1] is Level.COLUMN] * 2)
        return Variance(*(any(self.variances[each][axis] for each in operands) for axis in range(3)))

    def kind(self, number: int) -> str:
        return C_TYPES[self.loop.instructions[number].dtype]

    def value(self, number: int) -> str:
        for scope in (self.element, self.run, self.row, self.kernel):
            if number in scope.names:
                return scope.names[number]
        op, _, _, detail = self.loop.instructions[number]
        if op in ("constant", "scalar"):
            return c_number(detail, self.kind(number)) if op == "constant" else f"s{detail}"
        if op == "load":
            return self.load(number, detail)
        row, column, element = self.variances[number]
        scope = self.element if element else self.run if column else self.row if row else self.kernel
        text = self._expression(number)
        scope.lines.append(f"{self.kind(number)} v{number} = {text};")
        return scope.names.setdefault(number, f"v{number}")

    def _expression(self, number: int) -> str:
        op, _, operands, detail = self.loop.instructions[number]
        values, column = (
            [self.value(each) for each in operands],
            "(column + i)" if self.variances[number].element else "column",
        )
        match op:
            case "draw":
                noise, at, alignment = detail
                if self.at.is_aligned(at) and alignment % self.vector == 0:
                    return f"uniform_from(stream{noise}, first{noise} + Index({self.at.text(at)}), i)"
                return f"uniform(stream{noise}, first{noise} + Index({self.at.text(at, column)}))"
            case "index":
                return f"Offset({self.at.text(detail, column)})"
            case "inside":
                return self.at.test(detail, column)
            case "convert":
                return f"{self.kind(number)}({values[0]})"
            case "round":
                return f"rounded<{C_TYPES[detail]}>({values[0]})"
            case "formula":
                self.functions.append(c_function(f"formula{number}", detail))
                return f"formula{number}<{self.kind(number)}>({', '.join(values)})"
        return c_primitive(op, values, detail)

    def load(self, number: int, access: Access) -> str:
        """In place, where it is needed."""
        row, column, _ = self.variances[number]
        scope = self.run if column else self.row if row else self.kernel
        kind, text, element = self.fetch(number, access)
        scope.lines.append(f"{kind} v{number} = {text};")
        return scope.names.setdefault(number, element.format(f"v{number}"))

    def fetch(self, number: int, access: Access) -> tuple[str, str, str]:
        """The type that holds a run, the expression that loads it, and the form of one element of it."""
        kind, array, vector = self.kind(number), f"a{access.array}", self.vector
        if access.is_bits:
            return "u32", f"{array}[Index({self.at.text(access.at)}) / 8]", "bool({} >> i & 1)"
        if not self.variances[number].element:
            return kind, self._one(access, kind, "column"), "{}"
        if self.is_vector(access) and not self.at.guard_variance(access.guards).element:
            address = f"{array} + Offset({self.at.text(access.at)})"
            text = (
                f"fetch_if<{vector}>({self.at.test(access.guards)}, {address})"
                if access.guards
                else f"fetch<{vector}>({address})"
            )
            return f"Packed<{C_TYPES[access.dtype]}, {vector}>", text, "bool({}[i])" if kind == "bool" else "{}[i]"
        text = f"gather<{vector}>([&](int i) {{ return {self._one(access, kind, '(column + i)')}; }})"
        return f"Vec<{kind}, {vector}>", text, "{}[i]"

    def _one(self, access: Access, kind: str, column: str) -> str:
        value = f"{kind}(widen(a{access.array}[Offset({self.at.text(access.at, column)})]))"
        return f"{self.at.test(access.guards, column)} ? {value} : {kind}(0)" if access.guards else value

    def prefetch(self, access: Access) -> str:
        return f"prefetch(a{access.array} + Offset({self.at.text(access.at)}){' / 8' * access.is_bits});"

    def is_vector(self, access: Access) -> bool:
        return self.at.is_aligned(access.at) and access.alignment % min(16, self.vector * access.dtype.itemsize) == 0

    @contextmanager
    def over_a_run(self, into: Scope, head: str, tail: str) -> Iterator[list[str]]:
        """Yields a list for the lines that follow the loop over the run's elements."""
        self.run, self.element = Scope(), Scope()
        after: list[str] = []
        yield after
        if self.element.lines:
            self.run.add_block(f"UNROLL for (int i = 0; i < {self.vector}; i++) {{", self.element.lines)
        into.add_block(head, [*self.run.lines, *after], tail)
        self.run, self.element = Scope(), Scope()

    def store_run(self, output: Output, after: list[str], condition: str, keep: str = "") -> None:
        access, value = output.access, self.value(output.value)
        array, name, kind = f"a{access.array}", f"out{access.array}", C_TYPES[access.dtype]
        if access.is_bits:
            self.run.lines.append(f"u32 {name} = 0;")
            self.element.lines.append(f"{name} |= u32({value}) << i;")
            after.append(f"if ({condition}) {array}[Index({self.at.text(access.at)}) / 8] = {name};")
            return
        self.run.lines.append(f"Vec<{self.kind(output.value)}, {self.vector}> {name};")
        self.element.lines.append(f"{name}[i] = {value};")
        if self.is_vector(access):
            after.append(f"if ({condition}) store({array} + Offset({self.at.text(access.at)}), {name});")
        else:
            one = f"{array}[Offset({self.at.text(access.at, '(column + i)')})] = narrow<{kind}>({name}[i]);"
            after.append(f"UNROLL for (int i = 0; i < {self.vector}; i++) if ({condition}) {one}")
        after += [f"{keep}.set({name});"] * bool(keep)

    def store_one(self, output: Output, into: Scope, condition: str) -> None:
        access, value = output.access, self.value(output.value)
        place = f"a{access.array}[Offset({self.at.text(access.at)})]"
        into.lines.append(f"if ({condition}) {place} = narrow<{C_TYPES[access.dtype]}>({value});")


class KernelWriter(ValueWriter):
    def __init__(self, loop: Loop, geometry: Geometry) -> None:
        super().__init__(loop, geometry.addressing)
        self.geometry, self.stages = geometry, loop.stages()
        self.totals, self.inputs, self.loads, self.results = Scope(), Scope(), Scope(), Scope()
        self._fetches: list[str] = []  # of `loads`, those for each run
        self._prefetches: list[str] = []
        self._packed: list[str] = []

    def how(self, number: int) -> str:
        return self.loop.instructions[number].detail[0].title()

    def start(self, number: int) -> str:
        return f"{self.how(number)}::start<{self.kind(number)}>()"

    def is_fetched_ahead(self, access: Access) -> bool:
        return is_streamed(access, self.loop)

    def load(self, number: int, access: Access) -> str:
        (row, column, _), items = self.variances[number], self.geometry.items
        kind, text, element = self.fetch(number, access)
        if column and not row and items == 1:
            self.kernel.lines.append(f"{kind} v{number} = [&](Index column) {{ return {text}; }}(tile.first_column);")
            return self.kernel.names.setdefault(number, element.format(f"v{number}"))
        if row and not column:
            self.inputs.lines.append(f"{kind} v{number};")
            self.loads.lines.append(f"in.v{number} = {text};")
            return self.row.names.setdefault(number, f"in.v{number}")
        if row and self.geometry.holds_rows and self.is_fetched_ahead(access):
            self.inputs.lines.append(f"{kind} v{number}[{items}];")
            self._fetches.append(f"in.v{number}[item] = {text};")
            if self.geometry.prefetches and self.is_vector(access) and not (access.guards or access.is_bits):
                self._prefetches.append(self.prefetch(access))
            self._packed += [f"in.v{number}[item].keep_packed();"] * kind.startswith("Packed")
            return self.row.names.setdefault(number, element.format(f"in.v{number}[item]"))
        return super().load(number, access)

    def write_passes(self) -> None:
        loop, last = self.loop, max(self.stages)
        for number in loop.reductions(*_REDUCED):
            start, kind = self.start(number), self.kind(number)
            if loop.instructions[number].detail[1] is Level.TOTAL:
                self.totals.lines.append(f"{kind} r{number} = {start};")
            else:
                each = ", ".join([f"filled<{self.vector}>({start})"] * self.geometry.items)
                self.totals.lines.append(f"Vec<{kind}, {self.vector}> r{number}[{self.geometry.items}] = {{{each}}};")
        for stage in range(last + 1):
            due = [each for each in loop.outputs if (last if each.is_late else self.stages[each.value]) == stage]
            sums = [n for n in loop.reductions(*Level) if self.stages[loop.instructions[n].operands[0]] == stage]
            self._write_pass([each for each in due if each.level is Level.ELEMENT], sums, stage < last)
        for output in loop.outputs:
            if output.level is Level.ROW:
                self.store_one(output, self.row, "live && threadIdx.x == 0")
        if self._fetches:
            self.loads.add_block("tile.each([&](int item, Index column) {", self._fetches, "});")
        if self._prefetches:
            self.loads.lines.append("row = tile.row_after(row);")
            self.loads.add_block("tile.each([&](int, Index column) {", self._prefetches, "});")

    def _write_pass(self, outputs: Sequence[Output], sums: Sequence[int], has_next: bool) -> None:
        along_row = [number for number in sums if number in self.loop.reductions(Level.ROW)]
        self.row.lines += [f"{self.kind(number)} v{number} = {self.start(number)};" for number in along_row]
        kept: dict[int, str] = {}
        if outputs or sums:
            with self.over_a_run(self.row, "tile.each([&](int item, Index column) {", "});") as after:
                for output in outputs:
                    rounding = self._rounding_of(output) if has_next and self.geometry.holds_rows else None
                    if rounding is not None and rounding not in kept:
                        kind = f"Packed<{C_TYPES[output.access.dtype]}, {self.vector}>"
                        self.row.lines.append(f"{kind} kept{rounding}[{self.geometry.items}];")
                        kept[rounding] = f"kept{rounding}[item]"
                    self.store_run(output, after, "live", "" if rounding is None else kept[rounding])
                for number in sums:
                    self._accumulate(number)
                after += self._packed * (has_next and (self.geometry.resident > 0 or self.geometry.items > 4))
        self.row.names.update({number: f"{name}[i]" for number, name in kept.items()})
        for number in along_row:
            self.row.lines.append(f"v{number} = tile.across<{self.how(number)}>(v{number});")
            self.row.names[number] = f"v{number}"

    def _rounding_of(self, output: Output) -> int | None:
        """The instruction through which later passes read a stored 16-bit value. They get it from registers."""
        wanted = ("round", dtypes.float32, (output.value,), output.access.dtype)
        is_used = wanted in self.loop.instructions and self.variances[output.value].element
        return self.loop.instructions.index(wanted) if is_used else None

    def _accumulate(self, number: int) -> None:
        _, _, (operand,), (_, level) = self.loop.instructions[number]
        total = {Level.ROW: f"v{number}", Level.COLUMN: f"r{number}[item][i]", Level.TOTAL: f"r{number}"}[level]
        line = f"{total} = {self.how(number)}::of({total}, {self.value(operand)});"
        self.element.lines.append(line if level is Level.ROW else f"if (live) {line}")

    def write_shares(self, level: Level, is_whole: bool) -> None:
        """Combine the block's results at `level`. Unless they are whole, a second kernel takes them from there."""
        numbers = self.loop.reductions(level)
        for number in numbers:
            how, name = self.how(number), f"r{number}"
            if level is Level.TOTAL:
                self.results.lines.append(f"{name} = tile.whole<{how}>({name});")
                self.results.lines += [f"if (threadIdx.x + threadIdx.y == 0) shares{number}[blockIdx.x] = {name};"] * (
                    not is_whole
                )
                continue
            self.results.lines += [
                f"{name}[{n}] = tile.template down<{how}>({name}[{n}]);" for n in range(self.geometry.items)
            ]
            if not is_whole:
                line = (
                    f"if (tile.inside && tile.is_top) store(shares{number} + tile.place_of_part(column), {name}[item]);"
                )
                self.results.add_block("tile.each([&](int item, Index column) {", [line], "});")
        if numbers and is_whole:
            self.write_results(level, {n: f"r{n}" if level is Level.TOTAL else f"r{n}[item][i]" for n in numbers})

    def write_results(self, level: Level, names: dict[int, str], before: Sequence[str] = ()) -> None:
        """What follows from whole results. Its loads go out ahead of `before`, the lines that make those."""
        writer = ValueWriter(self.loop, self.at)
        outputs = [output for output in self.loop.outputs if output.level is level]
        for number in self._loads_behind(outputs):
            access = self.loop.instructions[number].detail
            if self.geometry.items == 1:
                kind, text, element = writer.fetch(number, access)
                writer.kernel.lines.append(
                    f"{kind} v{number} = [&](Index column) {{ return {text}; }}(tile.first_column);"
                )
                writer.kernel.names[number] = element.format(f"v{number}")
        writer.kernel.lines += before
        writer.kernel.names.update(names)
        if level is Level.TOTAL:
            for output in outputs:
                writer.store_one(output, writer.kernel, "threadIdx.x + threadIdx.y == 0")
        else:
            with writer.over_a_run(writer.kernel, "tile.each([&](int item, Index column) {", "});") as after:
                for output in outputs:
                    writer.store_run(output, after, "tile.inside && tile.is_top")
        self.results.add_block("{", writer.kernel.lines)
        self.functions += writer.functions

    def _loads_behind(self, outputs: Sequence[Output]) -> list[int]:
        used, instructions = {output.value for output in outputs}, self.loop.instructions
        for number in reversed(range(len(instructions))):
            if number in used and instructions[number].op != "reduce":
                used.update(instructions[number].operands)
        return [number for number in sorted(used) if instructions[number].op == "load"]

    def source(self, template: str = "fused.cu", **others: object) -> str:
        geometry, at = self.geometry, self.at
        is_small = (
            max(at.size, *(abs(bound) for each in self.loop.accesses for bound in each.at.bounds)) < 2**31 - 2**24
        )
        flags = [str(flag).lower() for flag in (geometry.whole_rows, at.outer > 1)]
        streams = [f"const u64 stream{n} = stream_of(key, site{n});" for n in range(count_of(self.loop, "draw"))]
        sections = {
            "constants": [*streams, *self.kernel.lines],
            "inputs": self.inputs.lines,
            "results": self.results.lines,
        }
        sections |= {"totals": self.totals.lines, "loads": self.loads.lines, "passes": self.row.lines}
        indents = {"inputs": 8, "loads": 12, "passes": 12}
        return string.Template(compiler.source_of(template)).substitute(
            {name: textwrap.indent("\n".join(lines), " " * indents.get(name, 4)) for name, lines in sections.items()},
            functions="\n".join(dict.fromkeys(self.functions)),
            bounds=f"{geometry.lanes * geometry.down}{f', {geometry.resident}' * bool(geometry.resident)}",
            parameters=", ".join([*parameters_of(self.loop), *self.share_parameters(), "i64 rows", "u32 parts"]),
            **others,
            index="u32" if is_small else "u64",
            offset="int" if is_small else "i64",
            tile=", ".join(map(str, [at.columns, at.vector, geometry.lanes, geometry.down, geometry.items, *flags])),
            walk=f"{geometry.depth}, {str(geometry.reversed).lower()}",
        )

    def share_parameters(self) -> list[str]:
        return [f"{self.kind(number)}* shares{number}" for number in self.loop.reductions(*_REDUCED)]


def count_of(loop: Loop, op: str) -> int:
    return len({each.detail[0] for each in loop.instructions if each.op == op})


def parameters_of(loop: Loop) -> list[str]:
    """The arrays, the scalars, and then the noise."""
    written = {output.access.array for output in loop.outputs}
    kinds = {each.array: "u8" if each.is_bits else C_TYPES[each.dtype] for each in loop.accesses}
    arrays = [f"{'const ' * (number not in written)}{kinds[number]}* a{number}" for number in sorted(kinds)]
    scalars = [f"{C_TYPES[each.dtype]} s{each.detail}" for each in loop.instructions if each.op == "scalar"]
    noises = [f"i64 {name}{number}" for number in range(count_of(loop, "draw")) for name in ("site", "first")]
    return [*arrays, *scalars, *["const i64* key"] * bool(noises), *noises]


def is_whole(geometry: Geometry, level: Level) -> bool:
    """Whether one block sees all that goes into a result."""
    return (geometry.parts if level is Level.COLUMN else geometry.blocks) == 1


def main_source(loop: Loop, geometry: Geometry) -> str:
    writer = KernelWriter(loop, geometry)
    writer.write_passes()
    for level in _REDUCED:
        writer.write_shares(level, is_whole(geometry, level))
    return writer.source()


def finishing_source(loop: Loop, geometry: Geometry, level: Level) -> str:
    """Of the kernel that combines the blocks' shares, and computes what follows from them."""
    writer, numbers = KernelWriter(loop, geometry), loop.reductions(level)
    before = [f"Vec<{writer.kind(n)}, 1> r{n} = {{tile.own_parts<{writer.how(n)}>(shares{n})}};" for n in numbers]
    before += [f"r{number} = tile.down<{writer.how(number)}>(r{number});" for number in numbers]
    writer.write_results(level, {number: f"r{number}[0]" for number in numbers}, before)
    return writer.source()
