"""A fused loop, as every target takes it: typed instructions on one element. Equal blocks give equal loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from fastnn.compiler import index as indices
from fastnn.compiler.fuse import Level, Space
from fastnn.compiler.graph import Guard
from fastnn.compiler.index import Index, canonical
from fastnn.core import dtypes
from fastnn.core.backend import A_co, Shape
from fastnn.core.dtypes import DType
from fastnn.core.random import Noise


class Access(NamedTuple):
    """Elements of the loop's array number `array`. The index's offset is in that array's pointer."""

    array: int
    dtype: DType
    at: Index
    alignment: int  # of that pointer, in bytes, up to 16
    guards: tuple[Guard, ...] = ()  # where one fails, nothing is read
    is_bits: bool = False


class Instruction(NamedTuple):
    """`dtype` is bool, int64, float32 or float64. `operands` are earlier instructions, by number.

    | op | detail |
    | --- | --- |
    | load | an `Access` |
    | draw | the number of a `Noise`, an `Index` into it, and what its first position is a multiple of |
    | index, inside | an `Index`; guards |
    | constant, scalar | a number; the number of one that is passed in |
    | convert, round | None; the narrower dtype that it goes through |
    | reduce | sum, max or min, and the `Level` of the result |
    | formula | a `Formula` that only its own C expression can compute |
    | a primitive | whether the result is stored in 16 bits, and so may be approximate |
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


class Output(NamedTuple):
    access: Access
    value: int
    level: Level
    is_late: bool  # it may overwrite what the loop reads, so it is stored after every read of its row


@dataclass(frozen=True)
class Loop:
    """Every index in it counts from the loop's own position."""

    space: Space
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    finishes_on_side: bool  # nothing on the main stream needs what it reduces down the columns
    _hash: list[int] = field(default_factory=list, compare=False, repr=False)

    def __hash__(self) -> int:
        if not self._hash:
            self._hash.append(hash((self.space, self.instructions, self.outputs)))
        return self._hash[0]

    @property
    def loads(self) -> list[Access]:
        return [each.detail for each in self.instructions if each.op == "load"]

    @property
    def accesses(self) -> list[Access]:
        return [*self.loads, *(output.access for output in self.outputs)]

    def reductions(self, *levels: Level) -> list[int]:
        return [n for n, each in enumerate(self.instructions) if each.op == "reduce" and each.detail[1] in levels]

    def stages(self) -> list[int]:
        """For each instruction, how many passes along the row must come before it."""
        stages: list[int] = []
        for each in self.instructions:
            ends_a_pass = each.op == "reduce" and each.detail[1] is Level.ROW
            stages.append(max((stages[operand] for operand in each.operands), default=0) + ends_a_pass)
        return stages


class LoopArguments(NamedTuple, Generic[A_co]):
    """`arrays` are whole buffers, and `offsets` are in elements."""

    arrays: Sequence[A_co]
    offsets: Sequence[int]
    scalars: Sequence[float]
    noises: Sequence[Noise[A_co]]


def copying_loop(shape: Shape, strides: Shape, dtype: DType, address: int, keeps_layout: bool = False) -> Loop:
    """From its array 0, which has that layout, to its array 1, which is contiguous or else has the same."""
    size = math.prod(shape)
    source = Access(0, dtype, canonical(indices.strided(shape, strides)), math.gcd(address, 16))
    target = source._replace(array=1) if keeps_layout else Access(1, dtype, indices.identity(size), 16)
    output = Output(target, 0, Level.ELEMENT, False)
    return Loop(Space(size), (Instruction("load", dtypes.accumulator(dtype), (), source),), (output,), False)
