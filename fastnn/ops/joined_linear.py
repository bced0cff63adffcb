"""Linear layers that share their input, such as q, k and v, as one GEMM each way. Their parameters stay apart."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from fastnn.compiler import memory
from fastnn.core import arrays
from fastnn.core.arrays import Destination, as_matrix, gemm
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.core.cases import Case
from fastnn.core.op import FusedOp, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.matmul import Linear, linear_spec

MOST_JOINED = 16


def side_by_side(parts: Sequence[Array]) -> Array | None:
    """The parts, joined along their first axis, as a view: if each starts where the one before ends."""
    first = parts[0]
    starts = itertools.accumulate((part.size * part.dtype.itemsize for part in parts), initial=memory.address_of(first))
    for part, start in zip(parts, starts, strict=False):
        is_next = memory.owner_of(part) is memory.owner_of(first) and memory.address_of(part) == start
        if not (is_next and part.dtype == first.dtype and arrays.is_contiguous(part)):
            return None
    return memory.flattened(first, 0, sum(part.size for part in parts)).reshape((-1, *first.shape[1:]))


def _spans(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


def _stacked(parts: Sequence[Array], spans: Sequence[slice], like: Array) -> Array:
    """Zeros stand for a part that is None."""
    if all(part is not None for part in parts) and (whole := side_by_side(parts)) is not None:
        return whole
    whole = arrays.empty(like, (spans[-1].stop, *like.shape[1:]))
    for part, span in zip(parts, spans, strict=True):
        arrays.assign(whole[span], 0 if part is None else part)
    return whole


@register
@dataclass(frozen=True)
class JoinedLinear(FusedOp):
    """Inputs: x, then each layer's weight and bias."""

    name = "joined_linear"
    autocast = True
    differentiable_outputs = MOST_JOINED

    def infer(self, x: Spec, *layers: Spec) -> tuple[Spec, ...]:
        return tuple(linear_spec(self, x, *layer) for layer in zip(layers[::2], layers[1::2], strict=True))

    def plain(self, x: Tensor, *layers: Tensor) -> tuple[Tensor, ...]:
        return tuple(apply(Linear(), x, *layer) for layer in zip(layers[::2], layers[1::2], strict=True))

    def forward(self, ctx: Context, x: Array, *layers: Array) -> tuple[Array, ...]:
        rows, spans = as_matrix(x), _spans([len(weight) for weight in layers[::2]])
        weight, present = _stacked(layers[::2], spans, layers[0]), [each for each in layers[1::2] if each is not None]
        ctx.save(rows if any(ctx.needs[1::2]) else None, weight, spans)
        result = gemm(rows, weight.T, _stacked(layers[1::2], spans, present[0]) if present else None)
        return tuple(result.reshape((*x.shape[:-1], len(weight)))[..., span] for span in spans)

    def backward(self, ctx: Context, *gradients: Array) -> Array:
        rows, weight, spans = ctx.saved
        whole = arrays.empty(weight, (*ctx.inputs[0].shape[:-1], len(weight)))
        for gradient, span in zip(gradients, spans, strict=True):
            arrays.assign(whole[..., span], 0 if gradient is None else gradient)
        g = as_matrix(whole)
        used = [layer for layer, gradient in enumerate(gradients) if gradient is not None]
        if biased := [layer for layer in used if ctx.needs[2 + 2 * layer]]:
            sums = arrays.reduce(g, "sum", (0,))
            for layer in biased:
                ctx.sum_into(2 + 2 * layer, sums[:, spans[layer]])
        self._weight_gradients(ctx, g, rows, {layer: spans[layer] for layer in used if ctx.needs[1 + 2 * layer]})
        return gemm(g, weight).reshape(ctx.inputs[0].shape) if ctx.needs[0] else None

    def _weight_gradients(self, ctx: Context, g: Array, rows: Array, spans: dict[int, slice]) -> None:
        with ExitStack() as stack:
            outs = [stack.enter_context(ctx.gradient_of(1 + 2 * layer, g, rows)) for layer in spans]
            whole = side_by_side([out.array for out in outs]) if len({out.add for out in outs}) == 1 else None
            if whole is not None and len(whole) == g.shape[1]:
                gemm(g.T, rows, out=Destination(whole, outs[0].add))
                return
            for span, out in zip(spans.values(), outs, strict=True):
                gemm(g[:, span].T, rows, out=out)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (2, 4, 16), (8, 16), (8,), (16, 16), None, (8, 16), (8,))
        yield Case(cls(), (5, 3), (7, 3), None, (2, 3), None)
