"""Matmuls and linear layers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, as_matrix, gemm
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Shaped
from fastnn.core.cases import Case, Floats
from fastnn.core.op import Op, Spec, register
from fastnn.ops.shape import broadcasts_to

# Widths that are no multiple of 8 keep a 16-bit GEMM off the fast kernels. From these sizes on, padding them pays.
_PADDED_ROWS, _PADDED_WORK = 512, 1 << 27


def require_same_floats(op: Op, *operands: Shaped | None) -> None:
    kinds = {operand.dtype for operand in operands if operand is not None}
    if len(kinds) != 1 or not all(map(dtypes.is_float, kinds)):
        op.require(False, f"it needs floats of one dtype, and got {' and '.join(sorted(map(str, kinds)))}")


def _matmul_spec(op: Op, a: Shaped, b: Shaped) -> Spec:
    require_same_floats(op, a, b)
    problem = f"{a.shape} and {b.shape} cannot be multiplied"
    op.require(min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-2], problem)
    pairs = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    op.require(all(left == right or 1 in (left, right) for left, right in pairs), problem)
    return Spec((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


def _batched_gemm(a: Array, b: Array, scale: float = 1.0, out: Destination | None = None) -> Array:
    if b.ndim == 2 and out is None:  # one tall GEMM is faster than many short ones
        return gemm(as_matrix(a), b, scale=scale).reshape((*a.shape[:-1], b.shape[1]))
    batch = out.array.shape[:-2] if out else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (arrays.broadcast(each, batch + each.shape[-2:]) for each in (a, b))
    return gemm(a, b, scale=scale, out=out)


def _matmul_gradients(
    a: Array, b: Array, g: Array, needs: list[bool], scale: float
) -> tuple[Array | None, Array | None]:
    grad_a = _batched_gemm(g, b.swapaxes(-1, -2), scale) if needs[0] else None
    if b.ndim == 2:
        a, g = as_matrix(a), as_matrix(g)
    return grad_a, _batched_gemm(a.swapaxes(-1, -2), g, scale) if needs[1] else None


@register
@dataclass(frozen=True)
class Matmul(Op):
    name = "matmul"
    autocast = True

    def infer(self, a: Shaped, b: Shaped) -> Spec:
        return _matmul_spec(self, a, b)

    def forward(self, ctx: Context, a: Array, b: Array) -> Array:
        ctx.save(a, b)
        return _batched_gemm(a, b)

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, Array | None]:
        a, b = ctx.saved
        return _matmul_gradients(a, b, g, ctx.needs, 1.0)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (3, 5), (5, 4))
        yield Case(cls(), Floats((8, 16), order=(1, 0)), Floats((16, 8), order=(1, 0)))
        yield Case(cls(), (2, 3, 5), (5, 1))
        yield Case(cls(), (2, 1, 3, 4), Floats((3, 4, 2), order=(0, 2, 1)))
        yield Case(cls(), (1, 4), (2, 4, 3))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), (4096, 4096), (4096, 4096))


@register
@dataclass(frozen=True)
class AddMatmul(Op):
    """`beta * base + alpha * (a @ b)`."""

    name = "addmm"
    autocast = True
    beta: float = 1.0
    alpha: float = 1.0

    def infer(self, base: Shaped, a: Shaped, b: Shaped) -> Spec:
        require_same_floats(self, base, a)
        spec = _matmul_spec(self, a, b)
        self.require(broadcasts_to(base.shape, spec.shape), f"{base.shape} cannot be added to {spec.shape}")
        return spec

    def forward(self, ctx: Context, base: Array, a: Array, b: Array) -> Array:
        ctx.save(a, b)
        result = arrays.empty(a, self.infer(base, a, b).shape)
        if self.beta:
            arrays.pointwise(arrays.MULTIPLY, base, self.beta, out=result)
        return _batched_gemm(a, b, self.alpha, Destination(result, add=bool(self.beta)))

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, ...]:
        a, b = ctx.saved
        grad_base = arrays.pointwise(arrays.MULTIPLY, g, self.beta) if ctx.needs[0] else None
        return grad_base, *_matmul_gradients(a, b, g, ctx.needs[1:], self.alpha)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(0.5, -2.0), (4,), (3, 5), (5, 4))
        yield Case(cls(0.0, 0.3), (2, 3, 4), (2, 3, 5), (2, 5, 4))


def linear_spec(op: Op, x: Spec, weight: Spec, bias: Spec | None) -> Spec:
    require_same_floats(op, x, weight, bias)
    op.require(
        weight.ndim == 2 and x.shape[-1:] == weight.shape[1:],
        f"an input of shape {x.shape} does not fit a weight of shape {weight.shape}",
    )
    op.require(bias is None or bias.shape == weight.shape[:1], f"the bias must have shape {weight.shape[:1]}")
    return Spec((*x.shape[:-1], weight.shape[0]), x.dtype)


@register
@dataclass(frozen=True)
class Linear(Op):
    name = "linear"
    autocast = True

    def infer(self, x: Spec, weight: Spec, bias: Spec | None) -> Spec:
        return linear_spec(self, x, weight, bias)

    def forward(self, ctx: Context, x: Array, weight: Array, bias: Array | None) -> Array:
        rows, outputs = as_matrix(x), weight.shape[0]
        if x.dtype in dtypes.HALVES and len(rows) >= _PADDED_ROWS and len(rows) * weight.size >= _PADDED_WORK:
            weight = arrays.padded(weight, [arrays.round_up(size, 8) for size in weight.shape])
            rows = arrays.padded(rows, (len(rows), weight.shape[1]))
            bias = None if bias is None else arrays.padded(bias, weight.shape[:1])
        ctx.save(rows if ctx.needs[1] else None, weight)
        return gemm(rows, weight.T, bias)[:, :outputs].reshape((*x.shape[:-1], outputs))

    def backward(self, ctx: Context, g: Array) -> Array | None:
        (rows, weight), (outputs, inputs), g = ctx.saved, ctx.inputs[1].shape, as_matrix(g)
        ctx.sum_into(2, g)
        g = arrays.padded(g, (len(g), len(weight)))
        if ctx.needs[1]:
            with ctx.gradient_of(1, g, rows) as out:
                if weight.shape == (outputs, inputs):
                    gemm(g.T, rows, out=out)
                else:
                    whole = gemm(g.T, rows, out=Destination(arrays.empty(out.array, weight.shape)))
                    arrays.store(out, whole[:outputs, :inputs])
        return gemm(g, weight)[:, :inputs].reshape(ctx.inputs[0].shape) if ctx.needs[0] else None

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (2, 4, 16), (8, 16), (8,))
        yield Case(cls(), (5, 3), (7, 3), None)
        yield Case(cls(), (3,), (1, 3), (1,))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), (16384, 768), (2304, 768), (2304,))
