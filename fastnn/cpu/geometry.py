"""How a fused loop is cut into rows of vectors, and into tasks. It follows from the loop alone, never from the number
of threads, so sums are always added in the same order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fastnn.compiler.fuse import Level
from fastnn.compiler.index import Digit, Index
from fastnn.compiler.loop import Loop
from fastnn.core import dtypes

_TASK = 1 << 14  # elements: some microseconds
_LONGEST = 4096  # columns, where they can be chosen
_ROWS_SUMMED = range(32, 512)  # by one task: fewer leave many shares to add up, and more lose digits in float32


@dataclass(frozen=True)
class Geometry:
    """A task has `rows_at_once` rows of one of the `outer` matrices, and one of the `strips` of their columns."""

    outer: int
    rows: int
    columns: int
    lanes: int
    rows_at_once: int = 1
    strips: int = 1

    @property
    def parts(self) -> int:
        return -(-self.rows // self.rows_at_once)

    @property
    def tasks(self) -> int:
        return self.outer * self.parts * self.strips

    def step(self, index: Index) -> int | None:
        """From one lane of a vector to the next. None if that varies."""
        step = step_within(index, self.columns)
        return step_within(index, self.lanes) if step is None and self.columns % self.lanes == 0 else step

    def is_fixed_in_row(self, index: Index) -> bool:
        return step_within(index, self.columns) == 0


def step_within(index: Index, run: int) -> int | None:
    """Its step within every `run` positions that start at a multiple of `run`."""
    steps = [_digit_step(digit, run) for _, digit in index.terms]
    return None if None in steps else sum(stride for (stride, _), step in zip(index.terms, steps, strict=True) if step)


def _digit_step(digit: Digit, run: int) -> int | None:
    if run == 1 or (digit.of and step_within(digit.of, run) == 0):
        return 0
    if digit.of:
        others = [stride for stride, inner in digit.of.terms if _digit_step(inner, run) == 0]
        if step_within(digit.of, run) != 1 or any(each % run for each in (digit.of.offset, *others)):
            return None
    return 0 if digit.low % run == 0 else 1 if digit.low == 1 and digit.size % run == 0 else None


def indices_of(loop: Loop) -> Iterator[Index]:
    for access in loop.accesses:
        yield from (access.at, *(guard[0] for guard in access.guards))
    for op, _, _, detail in loop.instructions:
        if op in ("draw", "index", "inside"):
            yield from [detail[1]] if op == "draw" else [detail] if op == "index" else [guard[0] for guard in detail]


def _digits(index: Index) -> Iterator[Digit]:
    for _, digit in index.terms:
        yield from (digit, *(_digits(digit.of) if digit.of else ()))


def _shortened(length: int, lanes: int) -> int:
    """A divisor that is a good length for a row."""
    divisors = [each for each in range(_LONGEST, 127, -1) if length % each == 0] if length > _LONGEST else []
    return next((each for each in divisors if each % lanes == 0), divisors[0] if divisors else length)


def _cost(geometry: Geometry, indices: list[Index], instructions: int) -> float:
    """Roughly, in instructions for each element."""
    each_row, each_vector = 8, instructions
    for index in indices:
        step, digits = geometry.step(index), len(list(_digits(index)))
        if step_within(index, geometry.columns) is None:
            each_vector += digits * (2 if step is not None else 6)
        each_row += 2 * digits
        each_vector += 2 * geometry.lanes * (step not in (0, 1))
    return (each_row + each_vector * -(-geometry.columns // geometry.lanes)) / geometry.columns


def geometry_of(loop: Loop, vector_bytes: int) -> Geometry:
    space, indices = loop.space, list(indices_of(loop))
    widest = vector_bytes // (8 if any(each.dtype == dtypes.float64 for each in loop.instructions) else 4)
    edges = {edge for index in indices for each in _digits(index) for edge in (each.low, each.low * each.size)}
    lengths = {_shortened(math.gcd(space.size, edge), widest) for edge in (*edges, space.size)}
    choices = [
        Geometry(space.outer, space.size // space.outer // columns, columns, lanes)
        for columns in ([space.columns] if space.columns else sorted(lengths))
        for lanes in (widest, widest // 2, widest // 4)
        if lanes > 1
    ]
    best = min(choices, key=lambda each: _cost(each, indices, len(loop.instructions)))
    rows = max(1, _TASK // best.columns)
    if not loop.reductions(Level.COLUMN):
        return replace(best, rows_at_once=rows)
    width = best.columns if Level.ROW in space.reduces else _shortened(best.columns, best.lanes)
    strips = best.columns // width if width % best.lanes == 0 else 1
    return replace(best, rows_at_once=min(max(rows, _ROWS_SUMMED.start), _ROWS_SUMMED.stop), strips=strips)
