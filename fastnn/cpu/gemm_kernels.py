"""GEMM kernels. They find every row, column and term through a table of offsets, so one kernel serves any strides, any
batch axes, and a convolution's overlapping patches. Sizes are arguments: a few variants serve every model."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Literal, NamedTuple

from fastnn.cpu.ir import Function, Pointer, Value, Variable
from fastnn.cpu.launch import NativeKernel

PANEL_DEPTH = 256  # terms of `b` that are packed at once
Packing = Literal["copy", "transpose", "gather"]


class Tile(NamedTuple):
    """Of the result, held in registers: `rows` by `vectors` of `lanes`."""

    kind: str
    lanes: int
    rows: int
    vectors: int
    is_ragged: bool  # the last tile of a row of tiles reaches past the columns

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors


class _Task:
    """The arguments, and this task's share: a block of rows, one tile's width of columns, and one part of the terms."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self.code = tile, Function()
        code = self.code
        a, b, out, self.bias = (code.array(tile.kind) for _ in range(4))
        self.scale, self.has_bias, self.adds = code.argument("double").to(tile.kind), code.argument(), code.argument()
        a_batches, self.a_rows, self.a_terms, b_batches, self.b_terms, self.b_columns, out_batches, self.out_rows = (
            code.array("i64") for _ in range(8)
        )
        rows, self.columns, terms, block_rows, part_terms, part_stride = (code.argument() for _ in range(6))
        counts = [(total + each - 1) // each for total, each in ((terms, part_terms), (rows, block_rows))]
        batch, part, block, panel = code.digits(code.task, *counts, (self.columns + (tile.columns - 1)) // tile.columns)
        self.a, self.b = a + a_batches[batch], b + b_batches[batch]
        self.first_row, self.first_term, self.first_column = block * block_rows, part * part_terms, panel * tile.columns
        self.end_row = (self.first_row + block_rows).at_most(rows)
        self.end_term = (self.first_term + part_terms).at_most(terms)
        self.out = out + out_batches[batch] + part * part_stride + self.first_column
        left, numbers = (self.columns - self.first_column).to("i32"), code.lane_numbers(tile.lanes)
        self.masks = [numbers + n * tile.lanes < left if tile.is_ragged else None for n in range(tile.vectors)]

    def rows_from(self, first: Value) -> list[Value]:
        """Past the end the last row is repeated, and so is computed and stored twice."""
        return [(first + row).at_most(self.end_row - 1) for row in range(self.tile.rows)]

    def column_of_b(self, column: Value | int) -> Pointer:
        return self.b + self.b_columns[(self.first_column + column).at_most(self.columns - 1)]

    def zeros(self, rows: int, vectors: int) -> list[list[Variable]]:
        zero = self.code.constant(0, self.tile.kind, self.tile.lanes)
        return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def store(self, rows: list[Value], sums: list[list[Value]], first_term: Value) -> None:
        """The sums of the terms from `first_term` on."""
        code, lanes, is_first = self.code, self.tile.lanes, first_term.equals(self.first_term)
        biases = self.zeros(1, self.tile.vectors)[0]
        with code.when(first_term.equals(0) & self.has_bias.differs(0)):
            for n, bias in enumerate(biases):
                bias.value = (self.bias + self.first_column + n * lanes).load(lanes, self.masks[n])
        places, results = [], []
        for row, own in zip(rows, sums, strict=True):
            start = self.out + self.out_rows[row]
            places += [(start + n * lanes, mask) for n, mask in enumerate(self.masks)]
            results += [Variable(x.times_plus(self.scale, bias.value)) for x, bias in zip(own, biases, strict=True)]
        with code.when(~is_first | self.adds.differs(0)):
            for (place, mask), result in zip(places, results, strict=True):
                result.value += place.load(lanes, mask)
        for (place, mask), result in zip(places, results, strict=True):
            place.store(result.value, mask)


def _copy(task: _Task, panel: Pointer, first: Value, depth: Value) -> None:
    """For columns that lie side by side, a vector at a time."""
    tile = task.tile
    columns = [task.column_of_b(n * tile.lanes) for n in range(tile.vectors)]
    with task.code.loop(0, depth) as term:
        offset = task.b_terms[first + term]
        for n, (column, mask) in enumerate(zip(columns, task.masks, strict=True)):
            (panel + term * tile.columns + n * tile.lanes).store((column + offset).load(tile.lanes, mask))


def _transpose(task: _Task, panel: Pointer, first: Value, depth: Value) -> None:
    """For terms that lie side by side, a square at a time."""
    code, lanes, half = task.code, task.tile.lanes, task.tile.lanes // 2
    zipped = [[start + place // 2 + place % 2 * lanes for place in range(lanes)] for start in (0, half)]
    with code.loop(0, task.tile.columns, lanes) as column, code.loop(0, depth, lanes) as term:
        offset = task.b_terms[first + term]
        square = [(task.column_of_b(column + n) + offset).load(lanes) for n in range(lanes)]
        for _ in range(half.bit_length()):
            square = [square[n].shuffled(square[n + half], places) for n in range(half) for places in zipped]
        for n, row in enumerate(square):
            (panel + (term + n) * task.tile.columns + column).store(row)


def _gather(task: _Task, panel: Pointer, first: Value, depth: Value) -> None:
    code, width = task.code, task.tile.columns
    count = (task.columns - task.first_column).at_most(width)
    with code.loop(0, depth) as term:
        row, source = panel + term * width, task.b + task.b_terms[first + term]
        row.store(code.constant(0, task.tile.kind, width))  # what the stack held could be subnormal, and slow
        with code.loop(0, count) as column:
            (row + column).store(source[task.b_columns[task.first_column + column]])


_PACKINGS: dict[Packing, Callable[[_Task, Pointer, Value, Value], None]] = {
    "copy": _copy,
    "transpose": _transpose,
    "gather": _gather,
}


def _values(sums: list[list[Variable]]) -> list[list[Value]]:
    return [[each.value for each in row] for row in sums]


@functools.cache
def tiled(tile: Tile, packing: Packing) -> NativeKernel:
    """A panel of `b` is packed on the stack, and the block's rows of `a` pass over it where they lie."""
    task = _Task(tile)
    code, panel = task.code, task.code.scratch(tile.kind, PANEL_DEPTH * tile.columns)
    with code.loop(task.first_term, task.end_term, PANEL_DEPTH) as first:
        depth = (task.end_term - first).at_most(PANEL_DEPTH)
        _PACKINGS[packing](task, panel, first, depth)
        with code.loop(task.first_row, task.end_row, tile.rows) as first_row:
            rows, sums = task.rows_from(first_row), task.zeros(tile.rows, tile.vectors)
            starts, terms = [task.a + task.a_rows[row] for row in rows], task.a_terms + first
            with code.loop(0, depth) as term:
                offset, packed = terms[term], panel + term * tile.columns
                vectors = [(packed + n * tile.lanes).load(tile.lanes) for n in range(tile.vectors)]
                for start, own in zip(starts, sums, strict=True):
                    factor = start[offset].broadcast(tile.lanes)
                    for vector, total in zip(vectors, own, strict=True):
                        total.value = factor.times_plus(vector, total.value)
            task.store(rows, _values(sums), first)
    return NativeKernel(code)


@functools.cache
def skinny(tile: Tile) -> NativeKernel:
    """For a few rows, as in decoding: dot products that read `b` once, where it lies. Both have their terms side by
    side, in whole vectors. A row has the same bits whatever the other rows."""
    task = _Task(tile)
    code, lanes = task.code, tile.lanes
    streams = min(4, tile.columns)
    apart = tile.columns // streams  # each stream runs on through memory, so the processor fetches ahead of it
    results = code.scratch(tile.kind, tile.columns)
    with code.loop(task.first_row, task.end_row) as row:
        start = task.a + task.a_rows[row]
        with code.loop(0, apart) as column:
            columns, (sums,) = [task.column_of_b(column + n * apart) for n in range(streams)], task.zeros(1, streams)
            with code.loop(task.first_term, task.end_term, lanes) as term:
                factors = (start + term).load(lanes)
                for each, total in zip(columns, sums, strict=True):
                    total.value = factors.times_plus((each + term).load(lanes), total.value)
            for n, total in enumerate(sums):
                (results + column + n * apart).store(total.value.across_lanes(operator.add))
        task.store([row], [[(results + n * lanes).load(lanes) for n in range(tile.vectors)]], task.first_term)
    return NativeKernel(code)


@functools.cache
def channelwise(tile: Tile) -> NativeKernel:
    """As `tiled`, but `a` has columns too, and each meets only its own of `b`: a depthwise convolution."""
    task = _Task(tile)
    code, lanes = task.code, tile.lanes
    a, b = task.a + task.first_column, task.b + task.first_column
    with (
        code.loop(task.first_term, task.end_term, PANEL_DEPTH) as first,
        code.loop(task.first_row, task.end_row, tile.rows) as first_row,
    ):
        rows, sums = task.rows_from(first_row), task.zeros(tile.rows, tile.vectors)
        starts = [a + task.a_rows[row] for row in rows]
        with code.loop(first, (first + PANEL_DEPTH).at_most(task.end_term)) as term:
            offset, factors = task.a_terms[term], b + task.b_terms[term]
            for (n, mask), (start, own) in itertools.product(enumerate(task.masks), zip(starts, sums, strict=True)):
                pixels, weights = ((each + n * lanes).load(lanes, mask) for each in (start + offset, factors))
                own[n].value = pixels.times_plus(weights, own[n].value)
        task.store(rows, _values(sums), first)
    return NativeKernel(code)
