"""Writing to the places that an index names. Values for one place are combined in a fixed order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Formula, Reduction, pointwise, positions
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.core.cases import Case, Integers
from fastnn.core.op import Op, Spec, register
from fastnn.ops.embedding import combine_rows, take_rows
from fastnn.ops.index import as_table, require_index, row_numbers

_OR_FIRST = Formula(lambda writer: np.maximum(writer, 0))
_IF_WRITTEN = Formula(lambda writer, value, old: np.where(writer < 0, old, value))
_IF_EQUAL = Formula(lambda x, y, value: np.where(x == y, value, 0))
_SHARED = Formula(lambda g, ties: g / ties)


@register
@dataclass(frozen=True)
class Scatter(Op):
    """A copy of `x`, with each of `values` put where `gather` would have read it.

    With `replace`, the last value for a place stays. Values that tie for `max` or `min` share the gradient.
    """

    name = "scatter"
    float32_inputs = (0, 2)
    axis: int
    how: Reduction | Literal["replace"]

    def infer(self, x: Spec, index: Spec, values: Spec) -> Spec:
        require_index(self, x, index, self.axis)
        self.require(
            values.shape == index.shape, f"values of shape {values.shape} do not fit an index of {index.shape}"
        )
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, index: Array, values: Array) -> Array:
        ids, width = row_numbers(x.shape, index, self.axis)
        table, rows = as_table(x, width), as_table(arrays.cast(values, x.dtype), width)
        if not index.size:
            ctx.save(ids, width)
            return pointwise(arrays.IDENTITY, x)
        if self.how == "replace":
            nobody = arrays.assign(arrays.empty(ids, (len(table), 1)), -1)
            writers = combine_rows(nobody, positions(ids, len(ids)).reshape((-1, 1)), ids, "max")
            ctx.save(ids, width, writers)
            written = take_rows(rows, pointwise(_OR_FIRST, writers).reshape(-1))
            return pointwise(_IF_WRITTEN, writers, written, table, dtype=x.dtype).reshape(x.shape)
        result = combine_rows(table, rows, ids, self.how)
        ctx.save(ids, width, *(() if self.how == "sum" else (table, rows, result)))
        return result.reshape(x.shape)

    def backward(self, ctx: Context, g: Array) -> tuple[Array, None, Array]:
        ids, width, *kept = ctx.saved
        for_table = as_table(g, width)
        if not kept:
            for_rows = take_rows(for_table, ids)
        elif self.how == "replace":
            last, own = take_rows(kept[0], ids), positions(ids, len(ids)).reshape((-1, 1))
            for_rows = _kept_where_equal(last, own, take_rows(for_table, ids))
            for_table = pointwise(_IF_WRITTEN, kept[0], 0, for_table, dtype=g.dtype)
        else:
            table, rows, best = kept
            best_of_rows = take_rows(best, ids)
            won = [pointwise(_IF_EQUAL, *pair, 1) for pair in ((table, best), (rows, best_of_rows))]
            shares = pointwise(_SHARED, for_table, combine_rows(won[0], won[1], ids, "sum"))
            for_table = pointwise(_IF_EQUAL, table, best, shares)
            for_rows = pointwise(_IF_EQUAL, rows, best_of_rows, take_rows(shares, ids))
        return arrays.reshape(for_table, g.shape), None, arrays.reshape(for_rows, ctx.inputs[2].shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for how in ("replace", "sum", "max", "min"):
            yield Case(cls(1, how), (3, 5), Integers((2, 7), 5), (2, 7))
        yield Case(cls(0, "max"), (2, 1), Integers((150, 1), 2), (150, 1))


def _kept_where_equal(first: Array, second: Array, values: Array) -> Array:
    """The integers are compared by themselves: beside 16-bit values they would lose digits."""
    same = pointwise(_IF_EQUAL, first, second, 1, dtype=dtypes.int64)
    return pointwise(_IF_EQUAL, same, 1, values, dtype=values.dtype)
