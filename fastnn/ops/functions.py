"""The functions of the `fastnn` namespace. Most are a tensor's methods: `fastnn.exp(x)` is `x.exp()`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal, overload

import numpy as np

from fastnn.core.arithmetic import choose
from fastnn.core.generator import Generator
from fastnn.core.methods import Dims, numpy_keywords
from fastnn.core.ordering import OrderingMethods
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.ops.constructors import arange
from fastnn.ops.index import Pad
from fastnn.ops.shape import cat

_ONLY_METHODS = {"T", "dim", "expand", "expand_as", "index_put_", "mT", "ndim", "ndimension", "nelement", "repeat"}
_ONLY_METHODS |= {"reshape_as", "size", "unfold"}
METHODS = {name for name in dir(OrderingMethods) if name[0] != "_"} - _ONLY_METHODS
METHODS |= {"bernoulli", "clone", "detach", "is_complex", "is_floating_point"}


@functools.cache
def as_function(name: str) -> Callable[..., object]:
    """The method `name` with its tensor as the first argument, or as `input`. It also takes `out`."""
    method = getattr(Tensor, name)

    @functools.wraps(method)
    def function(*args: object, out: Tensor | None = None, **kwargs: object) -> object:
        result = method(*([kwargs.pop("input")] if "input" in kwargs else []), *args, **kwargs)
        return result if out is None else out.copy_(result)

    return function


def for_each(name: str) -> Callable[..., list[Tensor]]:
    """`_foreach_NAME`, which optimizers written for PyTorch use: a list among the arguments has one for each tensor."""
    method = getattr(Tensor, name)

    def function(tensors: Sequence[Tensor], *args: object, **kwargs: object) -> list[Tensor]:
        columns = [each if isinstance(each, Sequence) else [each] * len(tensors) for each in args]
        return [method(*row, **kwargs) for row in zip(tensors, *columns, strict=True)]

    return function


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def pow(input: Tensor | float, exponent: Tensor | float) -> Tensor:
    return input**exponent


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor: ...
def where(
    condition: Tensor, input: Tensor | float | None = None, other: Tensor | float | None = None
) -> Tensor | tuple[Tensor, ...]:
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if input is None or other is None:
        raise TypeError("where takes a condition alone, or with both `input` and `other`")
    return choose(condition, input, other)


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(shapes := {each.shape for each in tensors}) != 1:
        raise ShapeError(f"stack needs tensors of one shape, and got {sorted(shapes)}")
    return cat([each.unsqueeze(dim) for each in tensors], dim)


def atleast_1d(input: Tensor) -> Tensor:
    return input.reshape(input.shape or 1)


def atleast_2d(input: Tensor) -> Tensor:
    return input.reshape((1,) * (2 - input.ndim) + input.shape)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([atleast_1d(each) for each in tensors], int(tensors[0].ndim > 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([atleast_2d(each) for each in tensors])


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([each if each.ndim > 2 else atleast_2d(each).unsqueeze(2) for each in tensors], 2)


def block_diag(*tensors: Tensor) -> Tensor:
    blocks = [atleast_2d(each) for each in tensors]
    edges = list(itertools.accumulate((each.shape[1] for each in blocks), initial=0))
    spans = zip(blocks, itertools.pairwise(edges), strict=True)
    return cat([apply(Pad(((0, 0), (left, edges[-1] - right))), block) for block, (left, right) in spans])


def cartesian_prod(*tensors: Tensor) -> Tensor:
    return stack([grid.flatten() for grid in meshgrid(*tensors)], 1).squeeze(1)


def kron(input: Tensor, other: Tensor) -> Tensor:
    ndim = max(input.ndim, other.ndim)
    outside, inside = ((1,) * (ndim - each.ndim) + each.shape for each in (input, other))
    blocks = input.reshape([n for size in outside for n in (size, 1)]) * other.reshape(
        [n for size in inside for n in (1, size)]
    )
    return blocks.reshape([first * second for first, second in zip(outside, inside, strict=True)])


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([each if each.ndim > 1 else each.reshape(each.numel(), 1) for each in tensors], 1)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = np.broadcast_shapes(*(each.shape for each in tensors))
    return tuple(each.expand(shape) for each in tensors)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: Literal["ij", "xy"] = "ij") -> tuple[Tensor, ...]:
    if indexing not in ("ij", "xy"):
        raise ValueError(f"indexing must be ij or xy, not {indexing!r}")
    lines = [line for each in tensors for line in ([each] if isinstance(each, Tensor) else each)]
    grids = broadcast_tensors(*(x.reshape(x.numel(), *[1] * (len(lines) - n - 1)) for n, x in enumerate(lines)))
    return tuple(grid.transpose(0, 1) for grid in grids) if indexing == "xy" and len(grids) > 1 else grids


def triu_indices(row: int, col: int, offset: int = 0, *, device: str | None = None) -> Tensor:
    return (arange(col, device=device) - arange(row, device=device).unsqueeze(1) >= offset).nonzero().T


def tril_indices(row: int, col: int, offset: int = 0, *, device: str | None = None) -> Tensor:
    return (arange(col, device=device) - arange(row, device=device).unsqueeze(1) <= offset).nonzero().T


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return input.outer(vec2)


def equal(input: Tensor, other: Tensor) -> bool:
    return input.equal(other)


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return input.allclose(other, rtol, atol, equal_nan)


def var_mean(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, correction: float | None = 1
) -> tuple[Tensor, Tensor]:
    return input.var(dim, unbiased, keepdim, correction), input.mean(None if isinstance(dim, bool) else dim, keepdim)


def std_mean(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, correction: float | None = 1
) -> tuple[Tensor, Tensor]:
    return input.std(dim, unbiased, keepdim, correction), input.mean(None if isinstance(dim, bool) else dim, keepdim)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """Between every row of `x1` and every row of `x2`. As in PyTorch, over 25 rows take a matmul, which rounds more."""
    many = max(x1.shape[-2], x2.shape[-2]) > 25 or compute_mode == "use_mm_for_euclid_dist"
    if p != 2 or not many or compute_mode == "donot_use_mm_for_euclid_dist":
        return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
    squares = x1.square().sum(-1, True) + x2.square().sum(-1, True).mT - 2 * (x1 @ x2.mT)
    return squares.masked_fill(squares <= 0, 1).sqrt().masked_fill(squares <= 0, 0)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    return input.multinomial(num_samples, replacement, generator=generator)
