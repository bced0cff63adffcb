"""Looking rows up by number."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays
from fastnn.core.arrays import Destination, Reduction
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, Integers
from fastnn.core.dtypes import DType
from fastnn.core.op import Op, Spec, register

# On a GPU, `add_rows` searches all ids for each common one. With more than this, sorting them is faster.
MOST_IDS_TO_SEARCH = 1 << 16


def out_of_range(value: int, position: int, limit: int) -> IndexError:
    return IndexError(f"the id or label {value}, at position {position} of its batch, is not in 0 to {limit - 1}")


def check_range(ids: np.ndarray, limit: int, exempt: np.ndarray | bool = False, first: int = 0) -> None:
    wrong = ((ids < 0) | (ids >= limit)) & ~np.asarray(exempt)
    if wrong.any():
        position = int(wrong.argmax())
        raise out_of_range(int(ids.flat[position]), first + position, limit)


@Kernel
def take_rows(table: np.ndarray, ids: np.ndarray, dtype: DType | None = None) -> np.ndarray:
    """`table[ids]`, converted to `dtype`. The table's rows may overlap in memory, as windows of a text do."""
    check_range(ids, len(table))
    return np.asarray(table[ids]).astype(dtype or table.dtype, copy=ids.ndim == 0)


@Kernel
def add_rows(rows: np.ndarray, ids: np.ndarray, out: Destination[np.ndarray], skipped: int = -1) -> None:
    """Sum each of `rows` into the row of `out` that its id names, in a fixed order."""
    if not out.add:
        out.array[...] = 0
    order = np.argsort(ids, kind="stable")
    order = order[ids[order] != skipped]
    distinct, starts = np.unique(ids[order], return_index=True)
    if len(distinct):
        out.array[distinct] += np.add.reduceat(rows[order], starts)


@Kernel
def combine_rows(table: np.ndarray, rows: np.ndarray, ids: np.ndarray, how: Reduction) -> np.ndarray:
    """A copy of `table`, with each of `rows` combined into the row that its id names, in a fixed order."""
    combine: np.ufunc = {"sum": np.add, "max": np.maximum, "min": np.minimum}[how]
    result, order = table.copy(), np.argsort(ids, kind="stable")
    distinct, starts = np.unique(ids[order], return_index=True)
    if len(distinct):
        result[distinct] = combine(table[distinct], combine.reduceat(rows[order], starts))
    return result


@register
@dataclass(frozen=True)
class Embedding(Op):
    """Inputs: ids and a table. The row `padding_idx` gets no gradient."""

    name = "embedding"
    autocast = True
    padding_idx: int = -1

    def infer(self, ids: Spec, table: Spec) -> Spec:
        self.require(ids.dtype.kind in "iu", f"ids must be integers, not {ids.dtype}")
        self.require(table.ndim == 2, f"the table must have two dimensions, and has shape {table.shape}")
        return Spec((*ids.shape, table.shape[1]), table.dtype)

    def forward(self, ctx: Context, ids: Array, table: Array) -> Array:
        ctx.save(ids := arrays.contiguous(ids))
        return take_rows(table, ids)

    def backward(self, ctx: Context, g: Array) -> None:
        rows, ids = arrays.as_rows(g), ctx.saved[0].reshape(-1)
        with ctx.gradient_of(1, rows, ids) as out:
            add_rows(rows, ids, out, self.padding_idx)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), Integers((3, 7), 5), (6, 16))
        yield Case(cls(), Integers((40,), 9, np.int32), (1100, 1))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), Integers((64, 1024), 50257), (50257, 768))
