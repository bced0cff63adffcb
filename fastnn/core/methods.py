"""A tensor's operators and methods, with PyTorch's names and defaults. Each hands over to a registered op."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastnn.core import dtypes
from fastnn.errors import ShapeError

Dims = int | Sequence[int] | None


class Extremes(NamedTuple):
    values: Any
    indices: Any


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front."""
    if not -max(ndim, 1) <= dim < max(ndim, 1):
        raise ShapeError(f"dimension {dim} is out of range for a tensor with {ndim} dimensions")
    return dim % max(ndim, 1)


def sizes_of(arguments: Sequence[Any]) -> tuple[int, ...]:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    nested = len(arguments) == 1 and isinstance(arguments[0], Sequence)
    return tuple(map(int, arguments[0] if nested else arguments))


def listed(value: int | Sequence[int]) -> Sequence[int]:
    return value if isinstance(value, Sequence) else [value]


def _operator(name: str) -> Any:
    return lambda self, other: self._apply(name, other)


def _reversed_operator(name: str) -> Any:
    return lambda self, other: self._apply_reversed(name, other)


def _function(name: str) -> Any:
    return lambda self: self._apply(name)


def _on_booleans(name: str) -> Any:
    def operator(*operands: Any) -> Any:
        if not all(isinstance(each, bool) or getattr(each, "dtype", None) == dtypes.boolean for each in operands):
            raise NotImplementedError("~, &, | and ^ take booleans, not the bits of numbers: convert with .bool()")
        return operands[0]._apply(name, *operands[1:])

    return operator


class TensorMethods:
    shape: Any
    dtype: Any
    device: Any
    to: Any
    detach: Any
    __getitem__: Any
    _apply: Any
    _arange: Any
    _constant: Any

    __add__ = _operator("add")
    __radd__ = _reversed_operator("add")
    __sub__ = _operator("sub")
    __rsub__ = _reversed_operator("sub")
    mul = __mul__ = _operator("mul")
    __rmul__ = _reversed_operator("mul")
    div = __truediv__ = _operator("div")
    __rtruediv__ = _reversed_operator("div")
    pow = __pow__ = _operator("pow")
    __rpow__ = _reversed_operator("pow")
    eq = __eq__ = _operator("eq")
    ne = __ne__ = _operator("ne")
    lt = __lt__ = _operator("lt")
    le = __le__ = _operator("le")
    gt = __gt__ = _operator("gt")
    ge = __ge__ = _operator("ge")
    __hash__ = object.__hash__
    neg = __neg__ = _function("neg")
    abs = __abs__ = _function("abs")
    exp = _function("exp")
    log = _function("log")
    sqrt = _function("sqrt")
    relu = _function("relu")
    sigmoid = _function("sigmoid")
    tanh = _function("tanh")
    clone = _function("clone")
    sin = _function("sin")
    cos = _function("cos")
    square = _function("square")
    rsqrt = _function("rsqrt")
    log1p = _function("log1p")
    expm1 = _function("expm1")
    erf = _function("erf")
    sign = _function("sign")
    maximum = _operator("maximum")
    minimum = _operator("minimum")
    remainder = __mod__ = _operator("remainder")
    __rmod__ = _reversed_operator("remainder")
    floor_divide = __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _reversed_operator("floor_divide")
    logical_not = _function("logical_not")
    logical_and = _operator("logical_and")
    logical_or = _operator("logical_or")
    __invert__ = _on_booleans("logical_not")
    __and__ = __rand__ = _on_booleans("logical_and")
    __or__ = __ror__ = _on_booleans("logical_or")
    __xor__ = __rxor__ = _on_booleans("ne")

    def floor(self) -> Self:
        return self._apply("floor" if dtypes.is_float(self.dtype) else "clone")

    def ceil(self) -> Self:
        return -(-self).floor()

    def round(self) -> Self:
        return self._apply("round" if dtypes.is_float(self.dtype) else "clone")

    def reciprocal(self) -> Self:
        return 1 / self

    def isnan(self) -> Self:
        return self != self

    def isinf(self) -> Self:
        return self.abs() == math.inf

    def isfinite(self) -> Self:
        return self.abs() < math.inf

    def lerp(self, end: Any, weight: Any) -> Self:
        return self + (end - self) * weight

    def addcmul(self, tensor1: Any, tensor2: Any, *, value: float = 1) -> Self:
        return self.add(tensor1 * tensor2, alpha=value)

    def addcdiv(self, tensor1: Any, tensor2: Any, *, value: float = 1) -> Self:
        return self.add(tensor1 / tensor2, alpha=value)

    def add(self, other: Any, *, alpha: float = 1) -> Self:
        return self + (other if alpha == 1 else other * alpha)

    def sub(self, other: Any, *, alpha: float = 1) -> Self:
        return self - (other if alpha == 1 else other * alpha)

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        if min is None and max is None:
            raise ValueError("clamp needs min, max or both")
        lowest, highest = (-math.inf, math.inf) if dtypes.is_float(self.dtype) else _integer_limits(self.dtype)
        return self._apply("clamp", lowest if min is None else min, highest if max is None else max)

    clip = clamp

    def clamp_min(self, min: Any) -> Self:
        return self.clamp(min=min)

    def clamp_max(self, max: Any) -> Self:
        return self.clamp(max=max)

    def softmax(self, dim: int) -> Self:
        return self.transpose(dim, -1)._apply("softmax").transpose(dim, -1)

    def log_softmax(self, dim: int) -> Self:
        return self.transpose(dim, -1)._apply("log_softmax").transpose(dim, -1)

    def matmul(self, other: Any) -> Self:
        if other.ndim == 1:
            return self.matmul(other.unsqueeze(1)).squeeze(-1)
        if self.ndim == 1:
            return self.unsqueeze(0).matmul(other).squeeze(-2)
        return self._apply("matmul", other)

    mm = bmm = dot = __matmul__ = matmul

    def addmm(self, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Self:
        """`beta * self + alpha * (mat1 @ mat2)`, batched or not."""
        return self._apply("addmm", mat1, mat2, beta=beta, alpha=alpha)

    baddbmm = addmm

    def _reduce(self, name: str, dim: Dims, keepdim: bool) -> Self:
        dims = range(self.ndim) if dim is None else listed(dim)
        axes = tuple(sorted(axis_of(each, self.ndim) for each in dims))
        return self._apply(name, axes=axes if self.ndim else (), keepdim=keepdim)

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("sum", dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("mean", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("amax", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("amin", dim, keepdim)

    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """The largest element, or `(values, indices)` along `dim`, or `maximum` with another tensor."""
        if isinstance(dim, TensorMethods):
            return self.maximum(dim)
        return self.amax() if dim is None else Extremes(*self._reduce("max", dim, keepdim))

    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, TensorMethods):
            return self.minimum(dim)
        return self.amin() if dim is None else Extremes(*self._reduce("min", dim, keepdim))

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Self:
        return self.flatten().argmax(0) if dim is None else self.max(dim, keepdim).indices

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Self:
        return self.flatten().argmin(0) if dim is None else self.min(dim, keepdim).indices

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Any) -> Self:
        sizes = sizes_of(shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and self.numel() % known == 0:
            sizes = tuple(self.numel() // known if size == -1 else size for size in sizes)
        return self if sizes == self.shape else self._apply("reshape", shape=sizes)

    def reshape_as(self, other: Any) -> Self:
        return self.reshape(other.shape)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        axis = axis_of(dim, self.ndim)
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        start, end = axis_of(start_dim, self.ndim), axis_of(end_dim, self.ndim) + 1
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:end]), *self.shape[end:])

    def unsqueeze(self, dim: int) -> Self:
        axis = axis_of(dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Dims = None) -> Self:
        dims = range(self.ndim) if dim is None else listed(dim)
        axes = {axis_of(each, self.ndim) for each in dims}
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def permute(self, *dims: Any) -> Self:
        order = tuple(axis_of(dim, self.ndim) for dim in sizes_of(dims))
        return self if order == tuple(range(self.ndim)) else self._apply("permute", order=order)

    def transpose(self, dim0: int, dim1: int) -> Self:
        first, second = axis_of(dim0, self.ndim), axis_of(dim1, self.ndim)
        return self.permute([{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Self:
        return self.permute(range(self.ndim)[::-1])

    def t(self) -> Self:
        return self.T

    @property
    def mT(self) -> Self:
        return self.transpose(-2, -1)

    def expand(self, *sizes: Any) -> Self:
        wanted = sizes_of(sizes)
        aligned = ((-1,) * len(wanted) + self.shape)[self.ndim :]
        shape = tuple(own if size == -1 else size for size, own in zip(wanted, aligned, strict=True))
        return self if shape == self.shape else self._apply("expand", shape=shape)

    def expand_as(self, other: Any) -> Self:
        return self.expand(other.shape)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        axis = axis_of(dim, self.ndim)
        start += self.shape[axis] if start < 0 else 0
        if not 0 <= start <= start + length <= self.shape[axis]:
            raise ShapeError(f"narrow: {length} from {start} does not fit in {self.shape[axis]}")
        return self[(slice(None),) * axis + (slice(start, start + length),)]

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        total = self.shape[axis_of(dim, self.ndim)]
        if isinstance(split_size, int):
            split_size = [min(split_size, total - start) for start in range(0, total, split_size)]
        if sum(split_size) != total:
            raise ShapeError(f"split: the sizes {list(split_size)} do not add up to {total}")
        starts = np.cumsum([0, *split_size]).tolist()
        return tuple(self.narrow(dim, start, size) for start, size in zip(starts, split_size, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        axis = axis_of(dim, self.ndim)
        return tuple(self[(slice(None),) * axis + (index,)] for index in range(self.shape[axis]))


def _integer_limits(dtype: dtypes.DType) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)
