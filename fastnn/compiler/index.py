"""Index maps. A loop counts one `position` through its elements, and an `Index` says where an array is read at each.

An index is a sum of digits of the position, so a reshape, permute, slice or broadcast is an index too. Composing two
cancels most divisions. Equal maps then look equal, which is how fusion tells that two loops walk an array in step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Digit(NamedTuple):
    """`of // low % size - start`, where `of` is the position if None. Wherever it is used, it is under `extent`."""

    low: int
    size: int
    start: int
    extent: int
    of: Index | None = None

    def __str__(self) -> str:
        whole = "p" if self.of is None else f"({self.of})"
        text = f"{whole}{f'//{self.low}' * (self.low > 1)}%{self.size}"
        return f"({text}-{self.start})" if self.start else text


Term = tuple[int, Digit]  # a stride and its digit


class Index(NamedTuple):
    offset: int = 0
    terms: tuple[Term, ...] = ()

    @property
    def bounds(self) -> tuple[int, int]:
        """Its least value and its greatest."""
        reaches = [stride * (digit.extent - 1) for stride, digit in self.terms]
        return self.offset + sum(min(each, 0) for each in reaches), self.offset + sum(max(each, 0) for each in reaches)

    @property
    def distinct(self) -> int:
        """How many values it takes, at most."""
        return math.prod(digit.extent for _, digit in self.terms)

    def at(self, positions: np.ndarray) -> np.ndarray:
        total = np.full(positions.shape, self.offset, np.int64)
        for stride, digit in self.terms:
            whole = positions if digit.of is None else digit.of.at(positions)
            total += stride * (whole // digit.low % digit.size - digit.start)
        return total

    def __str__(self) -> str:
        parts = [f"{digit}{f'*{stride}' * (stride != 1)}" for stride, digit in self.terms]
        return " + ".join([*parts, *[str(self.offset)] * bool(self.offset or not parts)])


def _whole(low: int, size: int, of: Index | None = None) -> Digit:
    return Digit(low, size, 0, size, of)


def _sum(offset: int, terms: Iterable[Term]) -> Index:
    """In one order, with neighbouring digits joined."""
    strides: dict[Digit, int] = {}
    for stride, digit in terms:
        if digit.extent > 1:
            strides[digit] = strides.get(digit, 0) + stride
    joined: list[Term] = []
    for digit in sorted(strides, key=lambda digit: (str(digit.of) if digit.of else "", *digit[:4])):
        stride = strides[digit]
        if joined and _continues(*joined[-1], stride, digit):
            stride, below = joined.pop()
            size, start, extent = (below.size * each for each in digit[1:4])
            digit = Digit(below.low, size, start, extent, below.of)
        if stride:
            joined.append((stride, digit))
    return Index(offset, tuple(joined))


def _continues(stride: int, digit: Digit, next_stride: int, above: Digit) -> bool:
    is_whole = not digit.start and digit.extent == digit.size
    return is_whole and (above.of, above.low, next_stride) == (digit.of, digit.low * digit.size, stride * digit.size)


def combination(parts: Iterable[tuple[int, Index]], offset: int = 0) -> Index:
    """The sum of indices, each times a stride."""
    terms: list[Term] = []
    for scale, index in parts:
        offset += scale * index.offset
        terms += [(scale * stride, digit) for stride, digit in index.terms]
    return _sum(offset, terms)


@functools.lru_cache(1 << 14)
def strided(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Index:
    """Of a view, with the position running through `shape` in row-major order."""
    return _sum(offset, [(strides[axis], _whole(math.prod(shape[axis + 1 :]), n)) for axis, n in enumerate(shape)])


def identity(size: int) -> Index:
    return strided((size,), (1,))


def _split(digit: Digit, factor: int) -> tuple[Digit, Digit]:
    """Its remainder and its quotient."""
    extent = -(-digit.extent // factor)
    if digit.size % factor == 0 and digit.start % factor == 0:
        quotient = Digit(digit.low * factor, digit.size // factor, digit.start // factor, extent, digit.of)
        return _whole(digit.low, factor, digit.of), quotient
    alone = Index(0, ((1, digit),))
    return _whole(1, factor, alone), _whole(factor, extent, alone)


def _divided(index: Index, divisor: int) -> tuple[Index, Index] | None:
    """The quotient and the remainder, unless the terms can carry from one into the other."""
    above: list[Term] = []
    below: list[Term] = []
    for stride, digit in index.terms:
        if stride % divisor == 0:
            above.append((stride // divisor, digit))
        elif divisor % stride == 0 and abs(stride) * digit.extent > divisor:
            remainder, quotient = _split(digit, divisor // abs(stride))
            below.append((stride, remainder))
            above.append((stride // abs(stride), quotient))
        else:
            below.append((stride, digit))
    least, greatest = (bound // divisor for bound in Index(index.offset, tuple(below)).bounds)
    return (_sum(least, above), _sum(index.offset - least * divisor, below)) if least == greatest else None


@functools.lru_cache(1 << 14)
def digit_of(index: Index, low: int, size: int) -> Index:
    """`index // low % size`."""
    upper = _divided(index, low)
    lower = upper and _divided(upper[0], size)
    return lower[1] if lower else _sum(0, [(1, _whole(low, size, index))])


def within(index: Index, start: int, extent: int) -> Index:
    """`index - start`, for use only where that is from 0 to `extent` - 1."""
    least, greatest = index.bounds
    if start <= least and greatest < start + extent:
        return index._replace(offset=index.offset - start)
    if len(index.terms) == 1 and index.terms[0][0] == 1:
        digit = index.terms[0][1]
        return _sum(0, [(1, digit._replace(start=digit.start + start - index.offset, extent=extent))])
    return _sum(0, [(1, Digit(1, max(greatest, 0) + 1, start, extent, index))])


@functools.lru_cache(1 << 16)
def compose(index: Index, position: Index) -> Index:
    """`index`, at the position that another index gives."""
    parts = []
    for stride, digit in index.terms:
        value = digit_of(position if digit.of is None else compose(digit.of, position), digit.low, digit.size)
        parts.append((stride, within(value, digit.start, digit.extent)))
    return combination(parts, index.offset)


@functools.lru_cache(1 << 16)
def canonical(index: Index) -> Index:
    """Without what is known of where it is used: for comparing and for rendering, but not for composing."""
    parts = []
    for stride, digit in index.terms:
        if digit.of is not None and digit.low == 1 and 0 <= digit.of.bounds[0] <= digit.of.bounds[1] < digit.size:
            value = canonical(digit.of)
        else:
            value = Index(0, ((1, _whole(digit.low, digit.size, digit.of and canonical(digit.of))),))
        parts.append((stride, value._replace(offset=value.offset - digit.start)))
    return combination(parts, index.offset)
