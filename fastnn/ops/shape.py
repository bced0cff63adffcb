"""Ops that rearrange elements. Views share their input's memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Shape, Shaped, Subscript, inverse, memory_order
from fastnn.core.cases import Case, image
from fastnn.core.methods import axis_of, numpy_keywords
from fastnn.core.op import Op, Spec, register
from fastnn.core.tensor import Tensor, apply


class View(Op):
    def view(self, x: Array) -> Array:
        raise NotImplementedError

    def forward(self, ctx: Context, x: Array) -> Array:
        return self.view(x)


@register
@dataclass(frozen=True)
class Reshape(View):
    name = "reshape"
    shape: Shape

    def infer(self, x: Spec) -> Spec:
        fits = min(self.shape, default=0) >= 0 and math.prod(self.shape) == x.size
        self.require(fits, f"{x.shape} has {x.size} elements, which do not make {self.shape}")
        return Spec(self.shape, x.dtype)

    def view(self, x: Array) -> Array:
        return x.reshape(self.shape, copy=False)

    def forward(self, ctx: Context, x: Array) -> Array:
        return arrays.reshape(x, self.shape)

    def backward(self, ctx: Context, g: Array) -> Array:
        return arrays.reshape(g, ctx.inputs[0].shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((4, 6)), (2, 3, 4))
        yield Case(cls((2, 48)), image(2, 8, 3, 2))


@register
@dataclass(frozen=True)
class Permute(View):
    name = "permute"
    order: Shape

    def infer(self, x: Spec) -> Spec:
        self.require(sorted(self.order) == list(range(x.ndim)), f"{self.order} is no order of {x.ndim} axes")
        return Spec(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def view(self, x: Array) -> Array:
        return x.transpose(self.order)

    def backward(self, ctx: Context, g: Array) -> Array:
        return g.transpose(inverse(self.order))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((2, 0, 1)), (2, 3, 4))


@register
@dataclass(frozen=True)
class Expand(View):
    name = "expand"
    shape: Shape

    def infer(self, x: Spec) -> Spec:
        self.require(broadcasts_to(x.shape, self.shape), f"{x.shape} cannot be expanded to {self.shape}")
        return Spec(self.shape, x.dtype)

    def view(self, x: Array) -> Array:
        return arrays.broadcast(x, self.shape)

    def backward(self, ctx: Context, g: Array) -> Array:
        return g

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((2, 3, 4, 5)), (3, 1, 5))


@register
@dataclass(frozen=True)
class Slice(View):
    """Indexing by integers, slices, None and `...`."""

    name = "slice"
    index: tuple[Subscript, ...]

    def infer(self, x: Spec) -> Spec:
        for part in self.index:
            basic = part is None or part is ... or isinstance(part, int | slice | np.integer)
            if not basic or isinstance(part, bool):
                raise NotImplementedError(f"indexing with a {type(part).__name__}: use gather or index_select")
        return Spec(self.view(np.broadcast_to(False, x.shape)).shape, x.dtype)

    def view(self, x: Array) -> Array:
        return x[self.index if ... in self.index else (*self.index, ...)]  # `...` keeps one element an array

    def forward(self, ctx: Context, x: Array) -> Array:
        ctx.save(memory_order(x))
        return self.view(x)

    def backward(self, ctx: Context, g: Array) -> Array:
        whole = arrays.assign(arrays.empty_in_order(g, ctx.inputs[0].shape, *ctx.saved), 0)
        arrays.assign(self.view(whole), g)
        return whole

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls((slice(1, None), -1, None, slice(0, 5, 2))), (3, 4, 5))
        yield Case(cls((..., slice(None, None, -1))), image(2, 3, 2, 4))
        yield Case(cls((1, 2)), (2, 3))


@register
@dataclass(frozen=True)
class Cat(Op):
    name = "cat"
    axis: int

    def infer(self, *parts: Shaped) -> Spec:
        others = {part.shape[: self.axis] + part.shape[self.axis + 1 :] for part in parts}
        fits = len(others) == 1 and all(part.ndim == parts[0].ndim > self.axis for part in parts)
        self.require(fits, f"{[part.shape for part in parts]} differ off dimension {self.axis}")
        shape = list(parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in parts)
        return Spec(tuple(shape), dtypes.promote(*(part.dtype for part in parts)))

    def _slices(self, whole: Array, parts: Sequence[Shaped]) -> Iterator[Array]:
        start = 0
        for part in parts:
            yield whole[(slice(None),) * self.axis + (slice(start, start + part.shape[self.axis]),)]
            start += part.shape[self.axis]

    def forward(self, ctx: Context, *parts: Array) -> Array:
        spec = self.infer(*parts)
        order = memory_order(max(parts, key=lambda part: part.size))
        whole = arrays.empty_in_order(parts[0], spec.shape, order, spec.dtype)
        for place, part in zip(self._slices(whole, parts), parts, strict=True):
            arrays.assign(place, part)
        return whole

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        return tuple(self._slices(g, ctx.inputs))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(1), (2, 1, 8), (2, 3, 8), (2, 2, 8))
        yield Case(cls(1), image(2, 3, 2, 2), (2, 5, 2, 2))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and min(target, default=0) >= 0 and all(a in (1, b) for a, b in pairs)


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not len(tensors):
        raise ValueError("cat needs at least one tensor")
    if any(each.ndim > 1 for each in tensors):  # as in PyTorch, tensor([]) joins any shape, so a loop can start from it
        tensors = [each for each in tensors if each.shape != (0,)]
    return apply(Cat(axis_of(dim, tensors[0].ndim)), *tensors)
