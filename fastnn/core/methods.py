"""What a tensor's methods stand on, and those that only change its shape.

The methods have PyTorch's names and defaults, and each hands over to registered ops. They are spread over a chain of
classes, one a file: this one, `arithmetic`, `statistics`, `indexing`, `ordering`, `inplace`, `sampling`, `gradients`,
`conversion`, and then `Tensor`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, ParamSpec, Protocol, Self, SupportsInt, TypeVar, cast, overload

import numpy as np

from fastnn.core.backend import Shape
from fastnn.core.dtypes import DType, DTypeLike
from fastnn.errors import ShapeError

Dims = int | Sequence[int] | None
Sizes = int | Sequence[int]  # as `*sizes`: both `f(2, 3)` and `f((2, 3))`

P = ParamSpec("P")
T = TypeVar("T")


class Extremes(NamedTuple, Generic[T]):
    values: T
    indices: T


class ReturnsTensor(Protocol):
    """A method that is made by a function, and whose result is of its tensor's class."""

    def __get__(self, tensor: T, owner: type, /) -> Callable[..., T]: ...


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front."""
    if not -max(ndim, 1) <= dim < max(ndim, 1):
        raise ShapeError(f"dimension {dim} is out of range for a tensor with {ndim} dimensions")
    return dim % max(ndim, 1)


def sizes_of(arguments: Sequence[Sizes]) -> Shape:
    nested = len(arguments) == 1 and isinstance(arguments[0], Sequence)
    return tuple(map(int, cast(Sequence[SupportsInt], arguments[0] if nested else arguments)))


def listed(value: int | Sequence[int]) -> Sequence[int]:
    return value if isinstance(value, Sequence) else [value]


def numpy_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Also accept `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch does."""

    @functools.wraps(function)
    def renaming(*args: P.args, **kwargs: P.kwargs) -> T:
        for theirs, ours in (("axis", "dim"), ("keepdims", "keepdim")):
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        return function(*args, **kwargs)

    return renaming


class TensorMethods:
    if TYPE_CHECKING:  # what the classes further down the chain provide

        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> DType: ...
        @property
        def device(self) -> str: ...
        def to(self, device: str | DTypeLike = None, dtype: DTypeLike = None) -> Self: ...
        def detach(self) -> Self: ...
        def view(self, *shape: Sizes) -> Self: ...
        def new_full(self, size: Sizes, fill_value: float, *, dtype: DTypeLike = None) -> Self: ...
        def copy_(self, source: object) -> Self: ...
        def __getitem__(self, index: object) -> Self: ...
        def __int__(self) -> int: ...
        def _apply(self, name: str, *others: object, **settings: object) -> Self: ...
        def _apply_reversed(self, name: str, other: object) -> Self: ...
        def _arange(self, count: int) -> Self: ...
        def _constant(self, values: np.ndarray) -> Self: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    @overload
    def size(self) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    ndimension, nelement = dim, numel

    def _length(self, dim: int) -> int:
        """As in PyTorch, a tensor with no dimensions counts as one of length 1."""
        return (self.shape or (1,))[axis_of(dim, self.ndim)]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Sizes) -> Self:
        sizes = sizes_of(shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and self.numel() % known == 0:
            sizes = tuple(self.numel() // known if size == -1 else size for size in sizes)
        return self if sizes == self.shape else self._apply("reshape", shape=sizes)

    def reshape_as(self, other: TensorMethods) -> Self:
        return self.reshape(other.shape)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        axis = axis_of(dim, self.ndim)
        return self.reshape((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        start, end = axis_of(start_dim, self.ndim), axis_of(end_dim, self.ndim) + 1
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:end]), *self.shape[end:])

    def ravel(self) -> Self:
        return self.flatten()

    @numpy_keywords
    def unsqueeze(self, dim: int) -> Self:
        axis = axis_of(dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    @numpy_keywords
    def squeeze(self, dim: Dims = None) -> Self:
        dims = range(self.ndim) if dim is None else listed(dim)
        axes = {axis_of(each, self.ndim) for each in dims}
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def permute(self, *order: Sizes, dims: Sequence[int] = ()) -> Self:
        axes = tuple(axis_of(dim, self.ndim) for dim in sizes_of(order or [dims]))
        return self if axes == tuple(range(self.ndim)) else self._apply("permute", order=axes)

    def transpose(self, dim0: int, dim1: int) -> Self:
        first, second = axis_of(dim0, self.ndim), axis_of(dim1, self.ndim)
        return self.permute([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    swapaxes = swapdims = transpose

    def movedim(self, source: Sizes, destination: Sizes) -> Self:
        sources, places = ([axis_of(dim, self.ndim) for dim in listed(each)] for each in (source, destination))
        moved, others = dict(zip(places, sources, strict=True)), (n for n in range(self.ndim) if n not in sources)
        return self.permute([moved[place] if place in moved else next(others) for place in range(self.ndim)])

    moveaxis = movedim

    @property
    def T(self) -> Self:
        return self.permute(range(self.ndim)[::-1])

    def t(self) -> Self:
        return self.T

    @property
    def mT(self) -> Self:
        return self.transpose(-2, -1)

    def expand(self, *sizes: Sizes) -> Self:
        wanted = sizes_of(sizes)
        aligned = ((-1,) * len(wanted) + self.shape)[self.ndim :]
        shape = tuple(own if size == -1 else size for size, own in zip(wanted, aligned, strict=True))
        return self if shape == self.shape else self._apply("expand", shape=shape)

    broadcast_to = expand

    def expand_as(self, other: TensorMethods) -> Self:
        return self.expand(other.shape)

    def _along(self, dim: int, part: int | slice) -> Self:
        return self[(slice(None),) * axis_of(dim, self.ndim) + (part,)]

    def select(self, dim: int, index: int) -> Self:
        return self._along(dim, index)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        total, start = self._length(dim), int(start)
        start += total if start < 0 else 0
        if not 0 <= start <= start + length <= total:
            raise ShapeError(f"narrow: {length} from {start} does not fit in {total}")
        return self._along(dim, slice(start, start + length))

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        total = self._length(dim)
        if not isinstance(split_size, Sequence):
            split_size = [min(split_size, total - start) for start in range(0, total, split_size)] if total else [0]
        if sum(split_size) != total:
            raise ShapeError(f"split: the sizes {list(split_size)} do not add up to {total}")
        starts = itertools.accumulate(split_size, initial=0)
        return tuple(self.narrow(dim, start, size) for start, size in zip(starts, split_size, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def tensor_split(self, indices_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        if isinstance(indices_or_sections, int):
            size, longer = divmod(self._length(dim), indices_or_sections)
            return self.split([size + (part < longer) for part in range(indices_or_sections)], dim)
        bounds = itertools.pairwise([None, *map(int, indices_or_sections), None])
        return tuple(self._along(dim, slice(*pair)) for pair in bounds)

    @numpy_keywords
    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(self._along(dim, index) for index in range(self._length(dim)))

    def flip(self, *axes: Sizes, dims: Sizes = ()) -> Self:
        flipped = {axis_of(dim, self.ndim) for dim in sizes_of(axes or [dims])}
        index = tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(self.ndim))
        return self[index]._apply("clone")

    def fliplr(self) -> Self:
        return self.flip(1)

    def flipud(self) -> Self:
        return self.flip(0)

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        turned = self.flip([[], [dims[1]], list(dims), [dims[0]]][k % 4])
        return turned.transpose(*dims) if k % 2 else turned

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

    def repeat(self, *repeats: Sizes) -> Self:
        counts = sizes_of(repeats)
        if len(counts) < self.ndim:
            raise ShapeError(f"repeat needs a count for each of {self.ndim} dimensions, and got {counts}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        spread = self.reshape([each for _, size in pairs for each in (1, size)]).expand(sum(pairs, ()))
        return spread._apply("copy").reshape([math.prod(pair) for pair in pairs])

    def tile(self, *dims: Sizes) -> Self:
        counts = sizes_of(dims)
        return self.repeat((1,) * (self.ndim - len(counts)) + counts)
