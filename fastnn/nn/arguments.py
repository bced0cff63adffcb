"""Argument handling that layers and functions share."""

import functools
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError

Size = int | Sequence[int]
Setting = TypeVar("Setting")
Function = TypeVar("Function", bound=Callable[..., object])


def refuse(owner: str, **used: object) -> None:
    """An argument of PyTorch's that is not supported raises; it is never ignored."""
    for name, is_used in used.items():
        if is_used:
            raise NotImplementedError(f"{owner} does not support this value of `{name}`")


def written_back(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    """With `inplace`, `input` takes on the result. That saves no memory: fusion does."""
    return input._change(lambda: result) if inplace else result


def optional_batch(ndim: int) -> Callable[[Function], Function]:
    """Lets a function of batches with `ndim` dimensions take one sample, with one dimension fewer."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def either(input: Tensor, *args: object, **kwargs: object) -> object:
            if input.ndim != ndim - 1:
                return function(input, *args, **kwargs)
            result = cast(Tensor | tuple[Tensor, ...], function(input.unsqueeze(0), *args, **kwargs))
            return result.squeeze(0) if isinstance(result, Tensor) else tuple(each.squeeze(0) for each in result)

        return cast(Function, either)

    return decorate


class PerAxis(int):
    """One size for every axis of a window. It is that number, and it also reads as PyTorch's tuple: `stride[0]`."""

    axes: tuple[int, ...]

    @classmethod
    def of(cls, size: Setting, count: int) -> Setting:
        """Anything but a number stays as it is."""
        if not isinstance(size, Integral):
            return size
        made = cls(size)
        made.axes = (int(size),) * count
        return cast(Setting, made)

    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        return self.axes[index]

    def __len__(self) -> int:
        return len(self.axes)

    def __iter__(self) -> Iterator[int]:
        return iter(self.axes)

    def __eq__(self, other: object) -> bool:
        return other == (self.axes if isinstance(other, tuple) else int(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def spread(value: object, count: int) -> tuple[Any, ...]:
    """One value for each of `count` dimensions."""
    value = int(value) if isinstance(value, PerAxis) else value
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, count):
        raise ShapeError(f"expected one number{f' or {count}' if count > 1 else ''}, and got {value!r}")
    return values * (count // len(values))


def as_row(value: Size, vertical: int) -> tuple[int, int]:
    """A setting of a 1-D window, for the same window over images one pixel high."""
    return vertical, spread(value, 1)[0]


def as_images(owner: str, x: Tensor) -> Tensor:
    """(N, C, L) as images one pixel high."""
    if x.ndim != 3:
        raise ShapeError(f"{owner} needs three dimensions, (N, C, L), and got shape {x.shape}")
    return x.unsqueeze(2)
