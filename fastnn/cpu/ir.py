"""Writing LLVM IR from Python: values with operators, variables, loops and branches.

A value is a scalar or a vector, and a scalar beside a vector is broadcast. No instruction carries a fast-math flag, so
a value has the same bits in every kernel that computes it.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from fastnn.core.dtypes import DType

Operand: TypeAlias = "Value | bool | int | float"

_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}  # in the names of intrinsics
_BITS = {"float": 32, "double": 64, "ptr": 64}
_TESTS = {"lt": ("slt", "olt"), "le": ("sle", "ole"), "eq": ("eq", "oeq"), "ne": ("ne", "une")}


def kind_of(dtype: DType) -> str:
    """LLVM's name for it, in registers."""
    return {"b": "i1", "f": "double" if dtype.itemsize == 8 else "float"}.get(dtype.kind, f"i{8 * dtype.itemsize}")


def bits_of(kind: str) -> int:
    return _BITS.get(kind) or int(kind[1:])


def _type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _literal(number: float, kind: str) -> str:
    if kind.startswith("i"):
        return str(int(number))
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", np.float32(number) if kind == "float" else number).hex()


def _arithmetic(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = self.code.alike(*((other, self) if swapped else (self, other)))
        return self.code.emit(a.kind, a.lanes, f"{on_floats if a.is_float else on_integers} {a}, {b.name}")

    return operator


def _comparison(test: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = self.code.alike(*((other, self) if swapped else (self, other)))
        return self.code.emit("i1", a.lanes, f"{'if'[a.is_float]}cmp {_TESTS[test][a.is_float]} {a}, {b.name}")

    return operator


class Value:
    """`//`, `%` and `>>` take integers as unsigned. Comparisons take them as signed."""

    def __init__(self, code: Function, name: str, kind: str, lanes: int = 1) -> None:
        self.code, self.name, self.kind, self.lanes = code, name, kind, lanes
        self.type, self.is_float = _type(kind, lanes), kind in ("float", "double")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("sdiv", "fdiv"), _arithmetic("sdiv", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", swapped=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", swapped=True)
    equals, differs = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> Value:
        return self.code.emit(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ True

    def __abs__(self) -> Value:
        return self.code.intrinsic("fabs", self) if self.is_float else (self < 0).where(-self, self)

    def where(self, chosen: Operand, other: Operand) -> Value:
        a, b = self.code.alike(chosen, other, lanes=self.lanes)
        return self.code.emit(a.kind, a.lanes, f"select {self}, {a}, {b}")

    def at_most(self, limit: Operand) -> Value:
        """A NaN here stays one, as in `at_least`."""
        return (self > limit).where(limit, self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).where(limit, self)

    def times_plus(self, factor: Operand, term: Operand) -> Value:
        """Fused, where the processor can."""
        return self.code.intrinsic("fmuladd", self, factor, term)

    def to(self, kind: str, unsigned: bool = False) -> Value:
        if kind == self.kind:
            return self
        if kind == "i1":
            return self.differs(0)
        unsigned, grows = unsigned or self.kind == "i1", bits_of(kind) > bits_of(self.kind)
        if kind in ("float", "double"):
            how = ("fpext" if grows else "fptrunc") if self.is_float else "uitofp" if unsigned else "sitofp"
        else:
            how = "fptosi" if self.is_float else ("zext" if unsigned else "sext") if grows else "trunc"
        value = self.code.emit(kind, self.lanes, f"{how} {self} to {_type(kind, self.lanes)}")
        return self.code.emit(kind, self.lanes, f"freeze {value}") if how == "fptosi" else value  # of a NaN, poison

    def viewed_as(self, kind: str) -> Value:
        return self.code.emit(kind, self.lanes, f"bitcast {self} to {_type(kind, self.lanes)}")

    def broadcast(self, lanes: int) -> Value:
        if self.lanes >= lanes:
            return self
        first = self.code.emit(self.kind, lanes, f"insertelement {_type(self.kind, lanes)} poison, {self}, i32 0")
        return first.shuffled(first, [0] * lanes)

    def shuffled(self, other: Value, places: Sequence[int]) -> Value:
        """The lanes of `other` are numbered on from these."""
        picks = ", ".join(f"i32 {place}" for place in places)
        return self.code.emit(self.kind, len(places), f"shufflevector {self}, {other}, <{len(places)} x i32> <{picks}>")

    def lane(self, number: int) -> Value:
        return self if self.lanes == 1 else self.code.emit(self.kind, 1, f"extractelement {self}, i32 {number}")

    def across_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        if self.lanes <= 2:
            return combine(self.lane(0), self.lane(1)) if self.lanes == 2 else self
        low, high = (self.shuffled(self, range(start, start + self.lanes // 2)) for start in (0, self.lanes // 2))
        return combine(low, high).across_lanes(combine)


class Pointer:
    """To elements of `kind`. At a vector of offsets it gathers and scatters."""

    def __init__(self, address: Value, kind: str) -> None:
        self.code, self.address, self.kind = address.code, address, kind

    def __add__(self, offset: Value | int) -> Pointer:
        at = offset if isinstance(offset, Value) else self.code.constant(offset, "i64")
        return Pointer(self.code.emit("ptr", at.lanes, f"getelementptr {self.kind}, {self.address}, {at}"), self.kind)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes that `mask` shuts are not read, and hold 0."""
        lanes = max(lanes, self.address.lanes)
        if mask is None and self.address.lanes == 1:
            return self.code.emit(self.kind, lanes, f"load {_type(self.kind, lanes)}, {self.address}, align 1")
        zeros = self.code.constant(0, self.kind, lanes)
        name, rest = self._masked("load", "gather", zeros, mask)
        return self.code.call(name, zeros, self.address, *rest, zeros)

    def store(self, value: Value, mask: Value | None = None) -> None:
        value = value.broadcast(self.address.lanes)
        if mask is None and self.address.lanes == 1:
            self.code.lines.append(f"store {value}, {self.address}, align 1")
        else:
            name, rest = self._masked("store", "scatter", value, mask)
            self.code.call(name, None, value, self.address, *rest)

    def _masked(self, dense: str, sparse: str, value: Value, mask: Value | None) -> tuple[str, list[Value]]:
        name = f"llvm.masked.{dense if self.address.lanes == 1 else sparse}.{_suffix(value)}.{_suffix(self.address)}"
        mask = self.code.constant(True, "i1", value.lanes) if mask is None else mask.broadcast(value.lanes)
        return name, [self.code.constant(bits_of(self.kind) // 8, "i32"), mask]


class Variable:
    """It lives in a register."""

    def __init__(self, start: Value) -> None:
        self._home, self._lanes = start.code.scratch(start.kind, start.lanes), start.lanes
        self.value = start

    @property
    def value(self) -> Value:
        return self._home.load(self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._home.store(new.broadcast(self._lanes))


def _suffix(value: Value) -> str:
    return f"v{value.lanes}" * (value.lanes > 1) + _SUFFIXES.get(value.kind, value.kind)


class Function:
    """Every kernel is `void (words, task)`: its arguments, of 8 bytes each, and which share of the work to do."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.words, self.task = Pointer(Value(self, "%words", "ptr"), "i64"), Value(self, "%task", "i64")
        self._allocations: list[str] = []
        self._declarations: dict[str, None] = {}
        self.arguments: list[str] = []  # their kinds
        self._count = 0

    def argument(self, kind: str = "i64") -> Value:
        """The next of the words."""
        self.arguments.append(kind)
        return Pointer(self.words.address, kind)[len(self.arguments) - 1]

    def array(self, kind: str) -> Pointer:
        return Pointer(self.argument("ptr"), kind)

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit(self, kind: str, lanes: int, instruction: str) -> Value:
        value = Value(self, f"%{self._name()}", kind, lanes)
        self.lines.append(f"{value.name} = {instruction}")
        return value

    def constant(self, number: float, kind: str, lanes: int = 1) -> Value:
        literal = _literal(number, kind)
        return Value(self, literal if lanes == 1 else f"splat ({kind} {literal})", kind, lanes)

    def lane_numbers(self, lanes: int, kind: str = "i32") -> Value:
        return Value(self, f"<{', '.join(f'{kind} {lane}' for lane in range(lanes))}>", kind, lanes)

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        values = [each for each in operands if isinstance(each, Value)]
        kind, lanes = values[0].kind, max(lanes, *(each.lanes for each in values))
        return [x.broadcast(lanes) if isinstance(x, Value) else self.constant(x, kind, lanes) for x in operands]

    def call(self, name: str, like: Value | None, *arguments: Value) -> Value:
        """`like` has the result's type."""
        returned = "void" if like is None else like.type
        self._declarations[f"declare {returned} @{name}({', '.join(each.type for each in arguments)})"] = None
        instruction = f"call {returned} @{name}({', '.join(map(str, arguments))})"
        if like is not None:
            return self.emit(like.kind, like.lanes, instruction)
        self.lines.append(instruction)
        return self.task

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{_suffix(values[0])}", values[0], *values)

    def scratch(self, kind: str, count: int) -> Pointer:
        """On the thread's stack."""
        name = f"%{self._name()}"
        self._allocations.append(f"{name} = alloca [{count} x {kind}], align 64")
        return Pointer(Value(self, name, "ptr"), kind)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._name(), self._name()
        self.lines += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = self._name(), self._name(), self._name()
        self.lines += [f"br label %{head}", f"{head}:"]
        holds = condition()
        self.lines += [f"br {holds}, label %{body}, label %{after}", f"{body}:"]
        yield
        self.lines += [f"br label %{head}", f"{after}:"]

    @contextmanager
    def loop(self, start: Value | int, end: Value | int, step: int = 1) -> Iterator[Value]:
        counter = Variable(start if isinstance(start, Value) else self.constant(start, "i64"))
        with self.while_(lambda: counter.value < end):
            now = counter.value
            yield now
            counter.value = self.emit("i64", 1, f"add nsw {now}, {step}")

    def digits(self, number: Value, *sizes: Value | int) -> list[Value]:
        """`number`, as a position in an array of shape (any, *sizes)."""
        digits = []
        for size in reversed(sizes):
            digits.append(number % size)
            number //= size
        return [number, *reversed(digits)]

    def source(self) -> str:
        head = 'define void @kernel(ptr %words, i64 %task) nounwind "min-legal-vector-width"="512" {'
        return "\n".join([*self._declarations, head, *self._allocations, *self.lines, "ret void", "}"])


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power's coefficient comes first."""
    start = x.code.constant(coefficients[0], x.kind, x.lanes)
    return functools.reduce(lambda total, each: total.times_plus(x, each), coefficients[1:], start)
