"""Indexing, and the methods that pick or place elements by number or by mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, Self, TypeVar, overload

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Shape
from fastnn.core.methods import TensorMethods, axis_of
from fastnn.core.statistics import StatisticsMethods
from fastnn.errors import ShapeError

T = TypeVar("T", bound="IndexingMethods")

_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}


class _Picked(NamedTuple, Generic[T]):
    """An index that holds tensors, brought down to one tensor of numbers along one axis."""

    view: T  # what the integers and slices leave, with the axes that tensors pick from side by side
    axes: range  # those axes
    numbers: T  # into them, flattened

    @property
    def table(self) -> T:
        return self.view.flatten(self.axes[0], self.axes[-1])

    @property
    def shape(self) -> Shape:
        return (*self.view.shape[: self.axes.start], *self.numbers.shape, *self.view.shape[self.axes.stop :])


def _is_mask(part: object) -> bool:
    return isinstance(part, TensorMethods) and part.dtype == dtypes.boolean


def _axes_taken(part: object) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if isinstance(part, TensorMethods) and _is_mask(part) else 1


class IndexingMethods(StatisticsMethods):
    def _parts(self, index: object) -> list[object]:
        """The index as a list, with lists and arrays as tensors."""
        parts = list(index) if isinstance(index, tuple) else [index]
        for place, part in enumerate(parts):
            if isinstance(part, list | tuple | range | np.ndarray):
                values = np.asarray(part)
                parts[place] = self._constant(values if values.size else values.astype(np.int64))
            elif isinstance(part, TensorMethods):
                parts[place] = part.to(self.device)
        return parts

    def __getitem__(self, index: object) -> Self:
        parts = self._parts(index)
        if not any(isinstance(part, TensorMethods) for part in parts):
            return self._apply("slice", index=tuple(parts))
        picked = self._picked(parts)
        return picked.table._apply("index_select", picked.numbers, axis=picked.axes.start)

    def __setitem__(self, index: object, value: object) -> None:
        self.index_put_(index if isinstance(index, tuple) else (index,), value)

    def index_put_(self, indices: Sequence[object], values: object, accumulate: bool = False) -> Self:
        """`self[indices] = values`. Of several values for one place the last stays, unless they `accumulate`."""
        parts = self._parts(tuple(indices))
        if not any(isinstance(part, TensorMethods) for part in parts):
            view = self._apply("slice", index=tuple(parts))
            source = self._values_for(values, view.ndim)
            view.copy_(view + source if accumulate else source)
            return self
        if self._filled_under_mask(parts, values, accumulate):
            return self
        picked = self._picked(parts)
        table, axis = picked.table, picked.axes.start
        source = self._values_for(values, len(picked.shape))
        spread = (
            source.expand(picked.shape) if isinstance(source, TensorMethods) else self.new_full(picked.shape, source)
        )
        rows = spread.reshape((*table.shape[:axis], picked.numbers.numel(), *table.shape[axis + 1 :]))
        written = table._by_index(axis, picked.numbers, rows, "sum" if accumulate else "replace")
        picked.view.copy_(written.reshape(picked.view.shape))
        return self

    def _filled_under_mask(self, parts: Sequence[object], values: object, accumulate: bool) -> bool:
        """With one mask and one value for all its places, nothing need be counted, so the step can be recorded."""
        (at, mask), *others = ((at, part) for at, part in enumerate(parts) if isinstance(part, IndexingMethods))
        if others or not _is_mask(mask) or (spare := self.ndim - sum(map(_axes_taken, parts))) < 0:
            return False
        basic = (*parts[:at], *[slice(None)] * mask.ndim, *parts[at + 1 :])
        view = self if len(parts) == 1 else self._apply("slice", index=basic)
        before = sum(spare if part is ... else not isinstance(part, int | np.integer) for part in parts[:at])
        self._check_mask(mask, view.shape[before:])
        after = view.ndim - before - mask.ndim
        source = self._values_for(values, before + 1 + after)
        if isinstance(source, IndexingMethods):
            shape = (1,) * (before + 1 + after - source.ndim) + source.shape
            if shape[before] != 1:
                return False
            if source.ndim > after:
                source = source.reshape((*shape[:before], *[1] * mask.ndim, *shape[before + 1 :]))
        view.copy_(view.masked_fill(mask.reshape(mask.shape + (1,) * after), view + source if accumulate else source))
        return True

    def index_put(self, indices: Sequence[object], values: object, accumulate: bool = False) -> Self:
        return self._apply("clone").index_put_(indices, values, accumulate)

    def _values_for(self, values: object, ndim: int) -> Self | float:
        """A number, or a tensor like this one without the leading dimensions of size 1 that exceed `ndim`."""
        if isinstance(values, bool | int | float):
            return values
        given = values if isinstance(values, IndexingMethods) else self._constant(np.asarray(values, self.dtype))
        spare = given.shape[: max(given.ndim - ndim, 0)]
        given = given.reshape(given.shape[len(spare) :]) if set(spare) == {1} else given
        return given if given.device == self.device else given.to(self.device, self.dtype)  # type: ignore[return-value]

    @staticmethod
    def _check_mask(mask: TensorMethods, shape: Shape) -> None:
        if mask.shape != shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not fit dimensions of sizes {shape}")

    def _picked(self, parts: Sequence[object]) -> _Picked[Self]:
        spare = self.ndim - sum(map(_axes_taken, parts))
        if spare < 0:
            raise IndexError(f"too many indices for a tensor of shape {self.shape}")
        basic: list[object] = []
        picks: dict[int, IndexingMethods] = {}  # by axis, after the basic index has been applied
        for part in parts:
            if not isinstance(part, IndexingMethods):
                basic += [slice(None)] * spare if part is ... else [part]
                continue
            if _is_mask(part):
                self._check_mask(part, self.shape[sum(each is not None for each in basic) :])
            for numbers in part.nonzero(as_tuple=True) if _is_mask(part) else [part]:
                picks[sum(not isinstance(each, int | np.integer) for each in basic)] = numbers
                basic.append(slice(None) if part.ndim or not _is_mask(part) else None)
        view = self if all(each == slice(None) for each in basic) else self[tuple(basic)]

        # A tensor with no dimensions acts as an integer does. If the others are apart, their dimensions go first.
        spanning = [axis for axis, numbers in picks.items() if numbers.ndim] or list(picks)
        others = [axis for axis in range(view.ndim) if axis not in picks]
        apart = any(spanning[0] < axis < spanning[-1] for axis in others)
        first = 0 if apart else sum(axis < spanning[0] for axis in others)
        order = [*others[:first], *picks, *others[first:]]
        return _Picked(view.permute(order), range(first, first + len(picks)), view._flat_numbers(picks))

    def _flat_numbers(self, picks: dict[int, IndexingMethods]) -> Self:
        flat = None
        for axis, numbers in picks.items():
            size = self.shape[axis]
            if numbers.dtype.kind != "i":
                raise IndexError(f"an index must hold signed integers or booleans, not {numbers.dtype}")
            numbers = (numbers + size).where((numbers < 0) & (numbers >= -size), numbers)
            if len(picks) > 1:  # the look-up checks each index against its own axis
                numbers = self._arange(size)._apply("index_select", numbers, axis=0)
            flat = numbers if flat is None else flat * size + numbers
        return flat  # type: ignore[return-value]

    @overload
    def nonzero(self, *, as_tuple: Literal[False] = False) -> Self: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[Self, ...]: ...
    def nonzero(self, *, as_tuple: bool = False) -> Self | tuple[Self, ...]:
        """The result's shape depends on the values, so their count is read on the host."""
        found = self.flatten() != 0
        count = int(found.sum())
        flat, shape = found._apply("argsort", descending=True)[:count], self.shape or (1,)
        places = [flat // max(math.prod(shape[axis + 1 :]), 1) % max(size, 1) for axis, size in enumerate(shape)]
        if as_tuple:
            return tuple(places)
        first, *others = (each.unsqueeze(1) for each in places)
        return first._apply("cat", *others, axis=1)[:, : self.ndim]

    def argwhere(self) -> Self:
        return self.nonzero()

    def masked_select(self, mask: Self) -> Self:
        shape = np.broadcast_shapes(self.shape, mask.shape)
        return self.expand(shape)[mask.expand(shape)]

    def masked_scatter(self, mask: Self, source: Self) -> Self:
        """The first elements of `source`, in turn, where `mask` holds. It reads nothing on the host."""
        mask = mask.expand(np.broadcast_shapes(self.shape, mask.shape))
        turns = (mask.flatten()._apply("cumsum", axis=0) - 1).clamp(min=0).reshape(mask.shape)
        return source.take(turns).where(mask, self) if source.numel() else self._apply("clone")

    def take(self, index: Self) -> Self:
        return self.flatten()[index]

    def _with_dimensions(self) -> Self:
        return self if self.shape else self.reshape(1)

    def gather(self, dim: int, index: Self) -> Self:
        x = self._with_dimensions()
        return x._apply("gather", index._with_dimensions(), axis=axis_of(dim, x.ndim)).reshape(index.shape)

    def take_along_dim(self, indices: Self, dim: int | None = None) -> Self:
        if dim is None:
            return self.take(indices.flatten())
        axis = axis_of(dim, self.ndim)
        shape = list(np.broadcast_shapes(*(x.shape[:axis] + x.shape[axis + 1 :] for x in (self, indices))))
        shape.insert(axis, -1)
        return self.expand(shape).gather(axis, (indices + self.shape[axis]).where(indices < 0, indices).expand(shape))

    def index_select(self, dim: int, index: Self) -> Self:
        if index.ndim > 1:
            raise ShapeError(f"index_select needs an index of one dimension, not of shape {index.shape}")
        picked = self._with_dimensions()._apply("index_select", index.reshape(-1), axis=axis_of(dim, self.ndim))
        return picked if self.shape else picked.reshape(())

    def _scattered(self, dim: int, index: Self, values: Self | float, how: str) -> Self:
        x, index = self._with_dimensions(), index._with_dimensions()
        if not index.numel():
            return self._apply("clone")
        if not isinstance(values, TensorMethods):
            values = self.new_full((), values).expand(index.shape)
        elif (values := values._with_dimensions()).shape != index.shape and values.ndim == index.ndim:
            values = values[tuple(map(slice, index.shape))]  # there may be more of them than the index names
        return x._apply("scatter", index, values, axis=axis_of(dim, x.ndim), how=how).reshape(self.shape)

    def scatter(
        self,
        dim: int,
        index: Self,
        src: Self | float | None = None,
        *,
        value: float | None = None,
        reduce: Literal["add"] | None = None,
    ) -> Self:
        """Of several values for one place, the last stays."""
        if reduce not in (None, "add"):
            raise NotImplementedError(f"scatter takes reduce='add', not {reduce!r}: see scatter_reduce")
        if (values := value if src is None else src) is None:
            raise TypeError("scatter needs `src`, a tensor, or `value`, a number")
        return self._scattered(dim, index, values, "sum" if reduce else "replace")

    def scatter_add(self, dim: int, index: Self, src: Self) -> Self:
        return self._scattered(dim, index, src, "sum")

    def scatter_reduce(self, dim: int, index: Self, src: Self, reduce: str, *, include_self: bool = True) -> Self:
        if reduce not in _REDUCTIONS:
            raise NotImplementedError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
        lowest, highest = (-math.inf, math.inf) if dtypes.is_float(self.dtype) else dtypes.limits(self.dtype)
        neutral = {"amax": lowest, "amin": highest}.get(reduce, 0)
        start = self if include_self else self._scattered(dim, index, neutral, "replace")
        result = start._scattered(dim, index, src, _REDUCTIONS[reduce])
        if reduce != "mean":
            return result
        counts = self.new_full(self.shape, include_self, dtype=dtypes.int64)._scattered(dim, index, 1, "sum")
        return result.div(counts.clamp(min=1), rounding_mode=None if dtypes.is_float(self.dtype) else "floor")

    def _spread(self, dim: int, index: Self, source: Self | float) -> Self:
        """A list of places along `dim`, as the index that `scatter` takes."""
        axis, ndim = axis_of(dim, self.ndim), max(self.ndim, 1)
        shape = (*self.shape[:axis], index.numel(), *self.shape[axis + 1 :])
        if isinstance(source, TensorMethods) and (source.shape or (1,)) != shape:
            raise ShapeError(f"{index.numel()} places along dimension {dim} need values of {shape}, not {source.shape}")
        return index.reshape(index.numel(), *[1] * (ndim - axis - 1)).expand(shape)

    def _by_index(self, dim: int, index: Self, source: Self | float, how: str) -> Self:
        return self._scattered(dim, self._spread(dim, index, source), source, how)

    def index_add(self, dim: int, index: Self, source: Self, *, alpha: float = 1) -> Self:
        return self._by_index(dim, index, source if alpha == 1 else source * alpha, "sum")

    def index_copy(self, dim: int, index: Self, source: Self) -> Self:
        return self._by_index(dim, index, source, "replace")

    def index_fill(self, dim: int, index: Self, value: Self | float) -> Self:
        size = self._length(dim)
        chosen = self.new_full((size,), False, dtype=dtypes.boolean).index_put_((index,), True)
        along = (size, *[1] * (self.ndim - axis_of(dim, self.ndim) - 1))
        return self.masked_fill(chosen.reshape(along if self.shape else ()), value)

    def index_reduce(self, dim: int, index: Self, source: Self, reduce: str, *, include_self: bool = True) -> Self:
        return self.scatter_reduce(dim, self._spread(dim, index, source), source, reduce, include_self=include_self)

    def unfold(self, dimension: int, size: int, step: int) -> Self:
        """Sliding windows, along a further last dimension. They are a copy, not a view."""
        axis, length = axis_of(dimension, self.ndim), self._length(dimension)
        if not 0 <= size <= length or step < 1:
            raise ShapeError(f"unfold: windows of {size}, {step} apart, do not fit in {length}")
        places = (self._arange((length - size) // step + 1) * step).unsqueeze(1) + self._arange(size)
        return self._apply("index_select", places, axis=axis).movedim(axis + 1, -1)

    def _above_diagonal(self) -> Self:
        """How far each element of the last two dimensions lies to the right of the diagonal."""
        if self.ndim < 2:
            raise ShapeError(f"a tensor of shape {self.shape} has no diagonal")
        return self._arange(self.shape[-1]) - self._arange(self.shape[-2]).unsqueeze(1)

    def tril(self, diagonal: int = 0) -> Self:
        return self.masked_fill(self._above_diagonal() > diagonal, 0)

    def triu(self, diagonal: int = 0) -> Self:
        return self.masked_fill(self._above_diagonal() < diagonal, 0)

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        x = self.movedim((dim1, dim2), (-2, -1))
        (rows, columns), top, left = x.shape[-2:], max(-offset, 0), max(offset, 0)
        start, count = top * columns + left, max(min(rows - top, columns - left), 0)
        return x.view(*x.shape[:-2], rows * columns)[..., start :: columns + 1][..., :count]

    def diag_embed(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Self:
        size = self.shape[-1] + abs(offset)
        amounts = (*[(0, 0)] * (self.ndim - 1), (max(offset, 0), max(-offset, 0)))
        square = self._apply("pad", amounts=amounts).unsqueeze(-2).expand(*self.shape[:-1], size, size)
        return square.masked_fill(square._above_diagonal() != offset, 0).movedim((-2, -1), (dim1, dim2))

    def diag(self, diagonal: int = 0) -> Self:
        return self.diag_embed(diagonal) if self.ndim == 1 else self.diagonal(diagonal)._apply("clone")

    def trace(self) -> Self:
        return self.diagonal().sum()
