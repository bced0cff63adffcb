"""The norms of `torch.linalg`. There are no decompositions."""

import math
from collections.abc import Sequence

from fastnn.core.dtypes import DTypeLike
from fastnn.core.methods import Dims, numpy_keywords
from fastnn.core.tensor import Tensor

__all__ = ["cross", "matrix_norm", "norm", "vector_norm"]


@numpy_keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    return x.norm(ord, dim, keepdim, dtype)


def matrix_norm(
    input: Tensor, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False
) -> Tensor:
    if ord == "fro":
        return input.norm(2, dim, keepdim)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise NotImplementedError(f"the matrix norm {ord!r} needs singular values: use 'fro', ±1 or ±inf")
    sums = input.abs().sum(dim[abs(ord) != 1], keepdim=True)
    return sums.amax(dim, keepdim) if ord > 0 else sums.amin(dim, keepdim)


@numpy_keywords
def norm(input: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """With an `ord`, over two dimensions, it is a matrix norm."""
    dims = range(input.ndim) if dim is None else dim
    if ord is not None and isinstance(dims, Sequence) and len(dims) == 2:
        return matrix_norm(input, ord, dims, keepdim)
    return input.norm(ord, dim, keepdim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return input.cross(other, dim)
