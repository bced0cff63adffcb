"""Indexing, and the methods that pick or rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastnn.core import dtypes
from fastnn.core.methods import Dims, Extremes, TensorMethods, axis_of, listed, sizes_of
from fastnn.errors import ShapeError


def _is_tensor(part: Any) -> bool:
    return isinstance(part, TensorMethods)


def _axes_taken(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if _is_tensor(part) and part.dtype == dtypes.boolean else 1


class IndexingMethods(TensorMethods):
    copy_: Any
    masked_fill_: Any

    def _parts(self, index: Any) -> list[Any]:
        """The index as a list, with lists and arrays as tensors."""
        parts = list(index) if isinstance(index, tuple) else [index]
        for place, part in enumerate(parts):
            if isinstance(part, list | tuple | range | np.ndarray):
                values = np.asarray(part)
                parts[place] = self._constant(values if values.size else values.astype(np.int64))
            elif _is_tensor(part):
                parts[place] = part.to(self.device)
        return parts

    def __getitem__(self, index: Any) -> Self:
        parts = self._parts(index)
        if not any(map(_is_tensor, parts)):
            return self._apply("slice", index=tuple(parts))
        spare = self.ndim - sum(map(_axes_taken, parts))
        if spare < 0:
            raise IndexError(f"too many indices for a tensor of shape {self.shape}")
        basic: list[Any] = []
        picks: dict[int, Any] = {}  # by axis, after the basic index has been applied
        for part in parts:
            if not _is_tensor(part):
                basic += [slice(None)] * spare if part is ... else [part]
                continue
            start = sum(each is not None for each in basic)
            for numbers in self._as_numbers(part, self.shape[start:]):
                picks[sum(not isinstance(each, int | np.integer) for each in basic)] = numbers
                basic.append(slice(None))
        whole = all(each == slice(None) for each in basic)
        return (self if whole else self[tuple(basic)])._pick(picks)

    def _as_numbers(self, part: Any, shape: Sequence[int]) -> list[Any]:
        if part.dtype != dtypes.boolean:
            return [part]
        if part.shape != shape[: part.ndim] or not part.ndim:
            raise IndexError(f"a mask of shape {part.shape} does not fit dimensions of sizes {shape}")
        # The result's shape depends on the mask's values, so these must come to the host.
        return [self._constant(each) for each in np.nonzero(part.numpy())]

    def _pick(self, picks: dict[int, Any]) -> Self:
        single = next((axis for axis, numbers in picks.items() if not numbers.ndim), None)
        if single is not None and len(picks) > 1:  # it acts as a Python integer does, before the others
            rest = {axis - (axis > single): numbers for axis, numbers in picks.items() if axis != single}
            return self._pick({single: picks[single]})._pick(rest)
        axes, x, flat = list(picks), self, None
        for axis, numbers in picks.items():
            size = self.shape[axis]
            if numbers.dtype.kind != "i":
                raise IndexError(f"an index must hold signed integers or booleans, not {numbers.dtype}")
            numbers = (numbers + size).where((numbers < 0) & (numbers >= -size), numbers)
            if len(picks) > 1:  # the look-up checks each index against its own axis
                numbers = self._arange(size)._apply("index_select", numbers, axis=0)
            flat = numbers if flat is None else flat * size + numbers
        first = axes[0]
        if axes[-1] - first >= len(axes):  # not side by side, so their dimensions go first
            x, first = self.permute(*axes, *(axis for axis in range(self.ndim) if axis not in axes)), 0
        return x.flatten(first, first + len(axes) - 1)._apply("index_select", flat, axis=first)

    def __setitem__(self, index: Any, value: Any) -> None:
        parts = self._parts(index)
        mask = parts[0] if len(parts) == 1 and _is_tensor(parts[0]) and parts[0].dtype == dtypes.boolean else None
        if not any(map(_is_tensor, parts)):
            self[index].copy_(value)
        elif mask is not None and not getattr(value, "ndim", isinstance(value, Sequence)):
            if mask.shape != self.shape[: mask.ndim]:
                raise IndexError(f"a mask of shape {mask.shape} does not fit a tensor of shape {self.shape}")
            self.masked_fill_(mask.reshape(*mask.shape, *[1] * (self.ndim - mask.ndim)), value)
        else:
            raise NotImplementedError(
                "only x[slices] = values and x[mask] = number can be assigned: use fastnn.where or F.one_hot"
            )

    def where(self, condition: Any, other: Any) -> Self:
        return choose(condition, self, other)

    def masked_fill(self, mask: Any, value: Any) -> Self:
        if not _is_tensor(value) and not dtypes.is_float(self.dtype):
            value = self.dtype.type(value)
        return choose(mask, value, self).to(self.dtype)

    def gather(self, dim: int, index: Any) -> Self:
        return self._apply("gather", index, axis=axis_of(dim, self.ndim))

    def index_select(self, dim: int, index: Any) -> Self:
        if index.ndim > 1:
            raise ShapeError(f"index_select needs an index of one dimension, not of shape {index.shape}")
        return self._apply("index_select", index.reshape(-1), axis=axis_of(dim, self.ndim))

    def select(self, dim: int, index: int) -> Self:
        return self[(slice(None),) * axis_of(dim, self.ndim) + (index,)]

    def flip(self, *dims: Any) -> Self:
        axes = {axis_of(dim, self.ndim) for dim in sizes_of(dims)}
        return self[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(self.ndim))].clone()

    def roll(self, shifts: int | Sequence[int], dims: Dims = None) -> Self:
        if dims is None:
            return self.flatten().roll(shifts, 0).reshape(self.shape)
        if len(listed(shifts)) != len(listed(dims)):
            raise ShapeError(f"roll needs one shift for each dimension, and got {shifts} for {dims}")
        x = self
        for shift, dim in zip(listed(shifts), listed(dims), strict=True):
            moved = shift % max(x.shape[dim], 1)
            front, back = x.split([x.shape[dim] - moved, moved], dim)
            x = back._apply("cat", front, axis=axis_of(dim, x.ndim))
        return x

    def repeat(self, *repeats: Any) -> Self:
        counts = sizes_of(repeats)
        if len(counts) < self.ndim:
            raise ShapeError(f"repeat needs a count for each of {self.ndim} dimensions, and got {counts}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        spread = self.reshape([each for _, size in pairs for each in (1, size)]).expand(sum(pairs, ()))
        return spread._apply("copy").reshape([math.prod(pair) for pair in pairs])

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Self:
        if _is_tensor(repeats):
            raise NotImplementedError("repeat_interleave takes one count for all elements, not a tensor of them")
        x, axis = (self.flatten(), 0) if dim is None else (self, axis_of(dim, self.ndim))
        spread = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        return spread._apply("copy").flatten(axis, axis + 1)

    def _above_diagonal(self) -> Any:
        """How far each element of the last two dimensions lies to the right of the diagonal."""
        if self.ndim < 2:
            raise ShapeError(f"a tensor of shape {self.shape} has no diagonal")
        return self._arange(self.shape[-1]) - self._arange(self.shape[-2]).unsqueeze(1)

    def tril(self, diagonal: int = 0) -> Self:
        return self.masked_fill(self._above_diagonal() > diagonal, 0)

    def triu(self, diagonal: int = 0) -> Self:
        return self.masked_fill(self._above_diagonal() < diagonal, 0)

    def topk(self, k: int, dim: int = -1, largest: bool = True) -> Extremes:
        """In order, the first of equals first. It makes `k` passes, so it suits a small `k`."""
        axis = axis_of(dim, self.ndim)
        if not 1 <= k <= self.shape[axis]:
            raise ShapeError(f"topk: k must be from 1 to {self.shape[axis]}, not {k}")
        keys = self.detach().to(dtypes.accumulator(self.dtype))
        keys, lowest = keys if largest else -keys, -math.inf if dtypes.is_float(self.dtype) else -(2**63)
        places = self._arange(self.shape[axis]).reshape(-1, *[1] * (self.ndim - axis - 1))
        free, found = places >= 0, []
        for _ in range(k):
            best = keys.where(free, lowest).amax(axis, keepdim=True)
            winners = free & ((keys == best) | (keys != keys))
            found.append(places.where(winners, self.shape[axis]).amin(axis, keepdim=True))
            free = free & (places != found[-1])
        indices = found[0]._apply("cat", *found[1:], axis=axis)
        return Extremes(self.gather(axis, indices), indices)


def choose(condition: Any, chosen: Any, other: Any) -> Any:
    """Elements of `chosen` where `condition` holds, and of `other` elsewhere."""
    if getattr(condition, "dtype", None) != dtypes.boolean:
        raise ShapeError(f"a mask must be a tensor of booleans, not {getattr(condition, 'dtype', type(condition))}")
    return condition._apply("where", chosen, other)
