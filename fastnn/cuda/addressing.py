"""An `Index` in a generated kernel: its C expression, and how it moves along the V columns that a thread has."""

from dataclasses import dataclass
from typing import NamedTuple

from fastnn.compiler.graph import Guard
from fastnn.compiler.index import Digit, Index


class Variance(NamedTuple):
    """What a value changes with."""

    row: bool = False
    column: bool = False  # from one run of V columns to the next
    element: bool = False  # within a run

    def __or__(self, other: "Variance") -> "Variance":
        return Variance(self.row or other.row, self.column or other.column, self.element or other.element)


@dataclass(frozen=True)
class Addressing:
    """For a loop of `size` positions. `row` counts through all the `outer` matrices."""

    size: int
    outer: int
    columns: int
    vector: int

    def _parts(self, digit: Digit) -> list[tuple[int, str, int, int]]:
        low, high, columns, matrix = digit.low, digit.low * digit.size, self.columns, self.size // self.outer
        modulus = digit.size * (high < self.size)
        if columns % high == 0:
            return [(1, "column", low, digit.size * (high < columns))]
        if self.outer > 1 and low % matrix == 0:
            return [(1, "outer", low // matrix, modulus)]
        if low % columns == 0:
            return [(1, "row", low // columns, modulus)]
        if columns % low == 0 and high % columns == 0:
            return [(1, "column", low, 0), (columns // low, "row", 1, modulus and high // columns)]
        return [(1, "position", low, modulus)]

    def text(self, index: Index, column: str = "column") -> str:
        """It wraps round below zero: cast it to a signed type."""
        parts = [str(index.offset)] * bool(index.offset)
        for stride, digit in index.terms:
            nested = [(1, f"Index({self.text(digit.of, column)})", digit.low, digit.size)] if digit.of else None
            for scale, name, divisor, modulus in nested or self._parts(digit):
                name = {"column": column, "position": f"(row * {self.columns} + {column})"}.get(name, name)
                factors = [(" / ", divisor, 1), (" % ", modulus, 0), (" * ", stride * scale, 1)]
                parts.append(name + "".join(f"{sign}{number}" for sign, number, idle in factors if number != idle))
        return " + ".join(parts) or "0"

    def test(self, guards: tuple[Guard, ...], column: str = "column") -> str:
        tests = (
            f"Index({self.text(at._replace(offset=at.offset - low), column)}) < {high - low}"
            for at, low, high in guards
        )
        return " && ".join(tests)

    def variance(self, index: Index) -> Variance:
        total = Variance(element=self.step(index) != 0)
        for _, digit in index.terms:
            names = {"position"} if digit.of else {name for _, name, _, _ in self._parts(digit)}
            own = Variance(not names.isdisjoint(["row", "position"]), not names.isdisjoint(["column", "position"]))
            total |= self.variance(digit.of)._replace(element=False) if digit.of else own
        return total

    def guard_variance(self, guards: tuple[Guard, ...]) -> Variance:
        total = Variance()
        for at, low, high in guards:
            whole_runs = self.is_aligned(at) and low % self.vector == high % self.vector == 0
            total |= self.variance(at)._replace(element=not whole_runs and self.step(at) != 0)
        return total

    def step(self, index: Index) -> int | None:
        """From one element of a run to the next. None if that varies."""
        total = 0
        for stride, digit in index.terms if self.vector > 1 else ():
            if (digit.of and self.step(digit.of) == 0) or (
                self._is_aligned_digit(digit) and digit.low % self.vector == 0
            ):
                continue
            if not self._is_aligned_digit(digit) or digit.low > 1 or digit.size % self.vector:
                return None
            total += stride
        return total

    def _is_aligned_digit(self, digit: Digit) -> bool:
        return digit.of is None or self.is_aligned(digit.of)

    def is_aligned(self, index: Index) -> bool:
        """Whether a run's elements lie side by side, from a multiple of V."""
        others = [stride for stride, digit in index.terms if self.step(Index(0, ((1, digit),))) == 0]
        whole_runs = not any(each % self.vector for each in (index.offset, *others))
        return self.step(index) == 1 and len(others) == len(index.terms) - 1 and whole_runs
