"""Cross-entropy against class numbers, alone or fused with the linear layer that makes the logits."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import MULTIPLY, Destination, Formula, as_matrix, gemm
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, writing
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.expression import argument, from_expr
from fastnn.core.op import FusedOp, Op, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.embedding import check_range
from fastnn.ops.matmul import Linear, linear_spec, require_same_floats

_CHUNK_ROWS = 1024  # chunks are multiples of it, and so fill the GEMMs' tiles
_CAPPED = Formula(lambda x: 2 * np.tanh(x / 2))


@functools.cache
def _slope_of(transform: Formula) -> Formula:
    slope = transform.derivative("x").expr
    return from_expr(slope.replaced({argument("out"): transform.expr}), ("g", "x"))


@writing("slopes")
def score_rows(
    logits: np.ndarray, targets: np.ndarray, classes: int, op: "CrossEntropy", slopes: np.ndarray | None, first: int = 0
) -> np.ndarray:
    """(3, rows): each row's loss, whether it counts, and whether its first largest logit is the target's.

    Columns past `classes` are padding. `slopes`, if given, gets d loss / d logits, and may be `logits` itself.
    `first` is the first row's place in its batch.
    """
    raw, logits = logits, logits if op.transform is None else arrays.pointwise(op.transform, logits)
    chain = None if op.transform is None or slopes is None else arrays.pointwise(op.slope, 1.0, raw)
    counted = targets != op.ignore_index
    check_range(targets, classes, ~counted, first)
    rows, targets = np.arange(len(logits)), np.where(counted, targets, 0)
    guesses = logits[:, :classes].argmax(1)
    shifted = logits[:, :classes] - logits[rows, guesses][:, None]
    powers = np.exp(shifted)
    total = powers.sum(1)
    losses = np.log(total) - (1 - op.smoothing) * shifted[rows, targets]
    if op.smoothing:
        losses -= op.smoothing * shifted.mean(1)
    if slopes is not None:
        np.divide(powers, total[:, None], out=slopes[:, :classes])
        if op.smoothing:
            slopes -= op.smoothing / classes
        slopes[rows, targets] -= 1 - op.smoothing
        if chain is not None:
            slopes *= chain
        slopes[~counted] = slopes[:, classes:] = 0
    return np.stack([np.where(counted, losses, 0), counted, counted & (guesses == targets)], dtype=logits.dtype)


@register
@dataclass(frozen=True)
class CrossEntropy(Op):
    """Inputs: logits (..., classes) and targets (...). Returns the loss, the targets that count and the
    right guesses: for each target or, if `summed`, over all. `transform` is applied to each logit first."""

    name = "cross_entropy"
    smoothing: float = 0.0
    ignore_index: int = -100
    summed: bool = True
    transform: Formula | None = None

    @property
    def slope(self) -> Formula:
        """The gradient of a logit, from `g` and `x`."""
        return _slope_of(self.transform or arrays.IDENTITY)

    def infer(self, logits: Spec, targets: Spec) -> tuple[Spec, ...]:
        require_same_floats(self, logits)
        self.require(targets.dtype.kind in "iu", f"targets must be class numbers, not {targets.dtype}")
        self.require(
            logits.ndim and logits.shape[:-1] == targets.shape and logits.shape[-1],
            f"logits of shape {logits.shape} do not fit targets of shape {targets.shape}",
        )
        self.require(0 <= self.smoothing <= 1, f"label smoothing must be from 0 to 1, not {self.smoothing}")
        return (Spec(() if self.summed else targets.shape, dtypes.accumulator(logits.dtype)),) * 3

    def score(self, logits: Array, targets: Array, classes: int, slopes: Array | None) -> tuple[Array, ...]:
        return self.results(score_rows(logits, arrays.contiguous(targets).reshape(-1), classes, self, slopes), targets)

    def results(self, scores: Array, targets: Array) -> tuple[Array, ...]:
        scores = arrays.reduce(scores, "sum", (1,)) if self.summed else scores
        return tuple(scores[kind].reshape(() if self.summed else targets.shape) for kind in range(3))

    def forward(self, ctx: Context, logits: Array, targets: Array) -> tuple[Array, ...]:
        rows = arrays.as_rows(logits)
        ctx.save(slopes := arrays.empty_like(rows) if ctx.needs[0] else None)
        return self.score(rows, targets, rows.shape[1], slopes)

    def backward(self, ctx: Context, g: Array) -> Array:
        slopes = ctx.saved[0].reshape(ctx.inputs[0].shape)
        return arrays.pointwise(MULTIPLY, slopes, g[..., None], dtype=slopes.dtype)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (6, 10), Integers((6,), 10))
        yield Case(cls(0.1, ignore_index=2), (2, 5, 16), Integers((2, 5), 4))
        yield Case(cls(0.1, transform=_CAPPED), (6, 10), Integers((6,), 10))
        yield Case(cls(ignore_index=1, summed=False), (2, 3, 33), Integers((2, 3), 3, np.int32))


class _Unscaled(NamedTuple):
    """The gradients of a summed loss itself, for padded classes."""

    x: Array | None
    weight: Array | None
    bias: Array | None

    def scaled(self, ctx: Context, g: Array) -> Array | None:
        for position, sums in ((1, self.weight), (2, None if self.bias is None else self.bias[0])):
            if sums is not None:
                with ctx.gradient_of(position, sums, g) as out:
                    arrays.store(out, arrays.pointwise(MULTIPLY, sums[: len(out.array)], g))
        if self.x is None:
            return None
        return arrays.pointwise(MULTIPLY, self.x, g, dtype=self.x.dtype).reshape(ctx.inputs[0].shape)


@register
@dataclass(frozen=True)
class LinearCrossEntropy(FusedOp):
    """The logits never leave this op. So the gradient is written over them, and the classes are padded to
    a count that tensor cores like, which makes GPT-2's head seven times faster.

    Logits of over `chunk_bytes` are never whole: each chunk of rows gives its share of the gradients at once, and
    backward only scales them. That needs one scale for all rows, so training on unsummed losses keeps them whole.
    """

    name = "linear_cross_entropy"
    autocast = True
    loss: CrossEntropy
    chunk_bytes: int = 1 << 30  # smaller chunks make the GEMMs slower

    def infer(self, x: Spec, weight: Spec, bias: Spec | None, targets: Spec) -> tuple[Spec, ...]:
        logits = linear_spec(self, x, weight, bias)
        if logits.size == targets.size * weight.shape[0]:
            logits = Spec((*targets.shape, weight.shape[0]), logits.dtype)
        return self.loss.infer(logits, targets)

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> tuple[Tensor, ...]:
        return apply(self.loss, apply(Linear(), x, weight, bias).reshape(*targets.shape, -1), targets)

    def forward(self, ctx: Context, x: Array, weight: Array, bias: Array | None, targets: Array) -> tuple[Array, ...]:
        rows, (classes, width) = as_matrix(x), weight.shape
        if x.dtype in dtypes.HALVES and classes % 8:
            weight = arrays.padded(weight, (arrays.round_up(classes, 64 if classes > 1024 else 8), width))
            bias = None if bias is None else arrays.padded(bias, weight.shape[:1])
        count = math.ceil(len(rows) * len(weight) * x.dtype.itemsize / self.chunk_bytes)
        if count > 1 and (self.loss.summed or not any(ctx.needs)):
            ids = arrays.contiguous(targets).reshape(-1)
            return self.loss.results(self._score_chunks(ctx, rows, weight, bias, ids, count), targets)
        logits = gemm(rows, weight.T, bias)
        ctx.save(rows, weight, logits)
        return self.loss.score(logits, targets, classes, logits if any(ctx.needs) else None)

    def _score_chunks(
        self, ctx: Context, rows: Array, weight: Array, bias: Array | None, targets: Array, count: int
    ) -> Array:
        real, classes, size = dtypes.accumulator(rows.dtype), ctx.inputs[1].shape[0], math.ceil(len(rows) / count)
        size = arrays.round_up(size, min(size, _CHUNK_ROWS))
        scores = arrays.empty(rows, (3, len(rows)), real)
        layouts = (rows.shape, rows.dtype), (weight.shape, real), ((1, len(weight)), real)
        sums = [arrays.empty(rows, *each) if needed else None for each, needed in zip(layouts, ctx.needs, strict=False)]
        ctx.save(_Unscaled(*sums))
        grad_x, grad_weight, grad_bias = sums
        for first in range(0, len(rows), size):
            part = slice(first, first + size)
            logits = gemm(rows[part], weight.T, bias)
            slopes = logits if any(ctx.needs) else None
            arrays.assign(scores[:, part], score_rows(logits, targets[part], classes, self.loss, slopes, first))
            if grad_bias is not None:
                arrays.reduce(logits, "sum", (0,), Destination(grad_bias, add=first > 0))
            if grad_weight is not None:
                gemm(logits.T, rows[part], out=Destination(grad_weight, add=first > 0))
            if grad_x is not None:
                gemm(logits, weight, out=Destination(grad_x[part]))
        return scores

    def backward(self, ctx: Context, g: Array) -> Array | None:
        if isinstance(ctx.saved[0], _Unscaled):
            return ctx.saved[0].scaled(ctx, g)
        # Scaling by g is left to the narrow side of each GEMM, which spares a pass over the logits.
        rows, weight, slopes = ctx.saved
        classes, g = ctx.inputs[1].shape[0], arrays.reshape(g, (g.size, 1))
        if ctx.needs[2]:
            with ctx.gradient_of(2, slopes, g) as out:
                terms = arrays.reduce(slopes, "sum", (0,)) if g.size == 1 else slopes
                arrays.sum_to_shape(arrays.pointwise(MULTIPLY, terms[:, :classes], g), (classes,), out)
        if ctx.needs[1]:
            with ctx.gradient_of(1, slopes, rows, g) as out:
                scaled = arrays.pointwise(MULTIPLY, rows, g, dtype=rows.dtype)
                if weight.shape[0] == classes:
                    gemm(slopes.T, scaled, out=out)
                else:
                    whole = Destination(arrays.empty(out.array, weight.shape))
                    arrays.store(out, gemm(slopes.T, scaled, out=whole)[:classes])
        if not ctx.needs[0]:
            return None
        grad_x = gemm(slopes, weight)
        return arrays.pointwise(MULTIPLY, grad_x, g, out=grad_x).reshape(ctx.inputs[0].shape)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        weight = Floats((10, 8), scale=0.3)
        yield Case(cls(CrossEntropy(0.1, ignore_index=1)), (2, 4, 8), weight, (10,), Integers((8,), 10))
        yield Case(cls(CrossEntropy(summed=False)), (5, 8), weight, (10,), Integers((5,), 10))
        yield Case(cls(CrossEntropy()), (5, 3), (16, 3), None, Integers((5,), 16))
        yield Case(cls(CrossEntropy(ignore_index=1), chunk_bytes=100), (7, 8), weight, (10,), Integers((7,), 10))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        head = Floats((50257, 768), scale=0.02)
        yield Case(cls(CrossEntropy()), (8192, 768), head, None, Integers((8192,), 50257))
