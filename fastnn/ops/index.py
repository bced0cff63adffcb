"""Picking and placing elements. The backward passes add repeats up in a fixed order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fastnn.core import arrays
from fastnn.core.arrays import Destination, Formula, Scalar, positions
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Shape, Shaped, Subscript, inverse, memory_order
from fastnn.core.cases import Case, Integers, image
from fastnn.core.op import Op, Spec, register
from fastnn.ops.embedding import MOST_IDS_TO_SEARCH, add_rows, combine_rows, take_rows
from fastnn.ops.shape import Slice, broadcasts_to

_ADVANCED = Formula(lambda start, count, stride: start + count * stride)


def require_index(op: Op, x: Spec, index: Spec, axis: int) -> None:
    op.require(index.dtype.kind in "iu", f"the index must hold integers, not {index.dtype}")
    fits = x.ndim == index.ndim > 0 and all(index.shape[n] <= x.shape[n] for n in range(x.ndim) if n != axis)
    op.require(fits, f"an index of shape {index.shape} does not fit {x.shape} along dimension {axis}")


def row_numbers(shape: Shape, index: Array, axis: int) -> tuple[Array, int]:
    """What `index` names along `axis`, as rows of the flattened tensor, and those rows' width.

    An index that was expanded over its last axes names whole rows. Otherwise a row is one element.
    """
    outer = index.ndim
    while outer > axis + 1 and not index.strides[outer - 1] and index.shape[outer - 1] == shape[outer - 1] > 0:
        outer -= 1
    index = index[(..., *[0] * (index.ndim - outer))]
    # Looking the index up, and not just multiplying it, checks it against its own axis.
    own = positions(index, shape[axis]).reshape((shape[axis], 1))
    checked = take_rows(own, arrays.contiguous(index)).reshape(index.shape)
    flat: Array | int = 0
    for each, size in enumerate(index.shape):
        along = (size, *[1] * (outer - each - 1))
        count = checked if each == axis else positions(index, size).reshape(along)
        flat = arrays.pointwise(_ADVANCED, flat, count, math.prod(shape[each + 1 : outer]))
    assert not isinstance(flat, int)
    return arrays.contiguous(flat).reshape((index.size,)), math.prod(shape[outer:])


def as_table(array: Array, width: int) -> Array:
    return arrays.contiguous(array).reshape((array.size // width, width))


def _summed_rows(rows: Array, ids: Array, count: int) -> Array:
    if ids.size > MOST_IDS_TO_SEARCH:
        return combine_rows(arrays.zeros(rows, (count, rows.shape[1])), rows, ids.reshape(-1), "sum")
    total = Destination(arrays.empty(rows, (count, rows.shape[1])))
    add_rows(rows, ids.reshape(-1), total)
    return total.array


@register
@dataclass(frozen=True)
class IndexSelect(Op):
    """The index may have any shape, which takes the place of `axis`."""

    name = "index_select"
    axis: int

    def infer(self, x: Spec, index: Spec) -> Spec:
        self.require(index.dtype.kind in "iu", f"the index must hold integers, not {index.dtype}")
        self.require(x.ndim > self.axis, f"shape {x.shape} has no dimension {self.axis}")
        return Spec((*x.shape[: self.axis], *index.shape, *x.shape[self.axis + 1 :]), x.dtype)

    def _axes_first(self, ndim: int, count: int) -> Shape:
        moved = range(self.axis, self.axis + count)
        return (*moved, *(axis for axis in range(ndim) if axis not in moved))

    def forward(self, ctx: Context, x: Array, index: Array) -> Array:
        ctx.save(index := arrays.contiguous(index))
        table = arrays.contiguous(x.transpose(self._axes_first(x.ndim, 1)))
        rest = table.shape[1:]
        taken = take_rows(table.reshape((table.shape[0], math.prod(rest))), index).reshape((*index.shape, *rest))
        return taken.transpose(inverse(self._axes_first(taken.ndim, index.ndim)))

    def backward(self, ctx: Context, g: Array) -> Array:
        (index,), shape = ctx.saved, ctx.inputs[0].shape
        g = arrays.contiguous(g.transpose(self._axes_first(g.ndim, index.ndim)))
        rest = g.shape[index.ndim :]
        total = _summed_rows(g.reshape((index.size, math.prod(rest))), index, shape[self.axis])
        return total.reshape((shape[self.axis], *rest)).transpose(inverse(self._axes_first(len(shape), 1)))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(0), (5, 8), Integers((7,), 5))
        yield Case(cls(2), image(2, 3, 4, 2), Integers((2, 3), 4))


@register
@dataclass(frozen=True)
class Gather(Op):
    name = "gather"
    axis: int

    def infer(self, x: Spec, index: Spec) -> Spec:
        require_index(self, x, index, self.axis)
        return Spec(index.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, index: Array) -> Array:
        ids, width = row_numbers(x.shape, index, self.axis)
        ctx.save(ids, width)
        return take_rows(as_table(x, width), ids).reshape(index.shape)

    def backward(self, ctx: Context, g: Array) -> Array:
        x, (ids, width) = ctx.inputs[0], ctx.saved
        return _summed_rows(as_table(g, width), ids, x.size // width).reshape(x.shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(1), (4, 5), Integers((4, 7), 5))
        yield Case(cls(0), (3, 4, 5), Integers((6, 2, 5), 3))


@register
@dataclass(frozen=True)
class Copy(Op):
    """A row-major copy, whatever the input's layout."""

    name = "copy"

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array) -> Array:
        return arrays.assign(arrays.empty(x, x.shape), x)

    def backward(self, ctx: Context, g: Array) -> Array:
        return g

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), image(2, 3, 2, 4))


@register
@dataclass(frozen=True)
class Overwrite(Op):
    """A copy of `x` with `x[index] = values`."""

    name = "overwrite"
    float32_inputs = (0, 1)
    index: tuple[Subscript, ...]

    def infer(self, x: Spec, values: Spec | Scalar) -> Spec:
        shape, part = getattr(values, "shape", ()), Slice(self.index).infer(x).shape
        self.require(broadcasts_to(shape, part), f"{shape} cannot be copied into {part}")
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, values: Array | Scalar) -> Array:
        result = arrays.assign(arrays.empty_like(x), x)
        arrays.assign(Slice(self.index).view(result), values)
        return result

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, Array]:
        return self.forward(ctx, g, 0) if ctx.needs[0] else None, Slice(self.index).view(g)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((slice(1, None), 2)), (3, 4, 5), (5,))


@register
@dataclass(frozen=True)
class Pad(Op):
    """`amounts` has a (before, after) for each axis."""

    name = "pad"
    amounts: tuple[tuple[int, int], ...]
    value: Scalar = 0

    def infer(self, x: Shaped) -> Spec:
        self.require(len(self.amounts) == x.ndim, f"{self.amounts} does not fit shape {x.shape}")
        return Spec(tuple(size + sum(pair) for size, pair in zip(x.shape, self.amounts, strict=True)), x.dtype)

    def _inside(self, whole: Array) -> Array:
        pairs = zip(whole.shape, self.amounts, strict=True)
        return whole[tuple(slice(before, size - after) for size, (before, after) in pairs)]

    def forward(self, ctx: Context, x: Array) -> Array:
        whole = arrays.assign(arrays.empty_in_order(x, self.infer(x).shape, memory_order(x)), self.value)
        arrays.assign(self._inside(whole), x)
        return whole

    def backward(self, ctx: Context, g: Array) -> Array:
        return self._inside(g)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(((0, 0), (0, 0), (1, 2), (3, 0)), 0.5), image(2, 3, 2, 4))
