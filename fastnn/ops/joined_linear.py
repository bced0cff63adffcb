"""Linear layers that share their input, such as q, k and v, as one GEMM each way. Their parameters stay apart."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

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
        bias = _stacked(layers[1::2], spans, present[0]) if present else None
        result, *kept = self.project(ctx, rows, weight, bias)
        ctx.save(*kept, spans)
        return tuple(result.reshape((*x.shape[:-1], len(weight)))[..., span] for span in spans)

    def backward(self, ctx: Context, *gradients: Array | None) -> Array | None:
        rows, weight, spans = ctx.saved
        like = next(gradient for gradient in gradients if gradient is not None)
        whole = arrays.empty(like, (*ctx.inputs[0].shape[:-1], spans[-1].stop))
        for gradient, span in zip(gradients, spans, strict=True):
            arrays.assign(whole[..., span], 0 if gradient is None else gradient)
        g = as_matrix(whole)
        used = [layer for layer, gradient in enumerate(gradients) if gradient is not None]
        if biased := [layer for layer in used if ctx.needs[2 + 2 * layer]]:
            sums = arrays.reduce(g, "sum", (0,))
            for layer in biased:
                ctx.sum_into(2 + 2 * layer, sums[:, spans[layer]])
        learning = {layer: spans[layer] for layer in used if ctx.needs[1 + 2 * layer]}
        result = self.project_back(ctx, g, rows, weight, learning)
        return None if result is None else result.reshape(ctx.inputs[0].shape)

    def project(self, ctx: Context, rows: Array, weight: Array, bias: Array | None) -> tuple[Array, object, object]:
        """The result, and what `project_back` needs of the rows and of the weight."""
        return gemm(rows, weight.T, bias), rows if any(ctx.needs[1::2]) else None, weight

    def project_back(self, ctx: Context, g: Array, x: Any, weight: Any, learning: dict[int, slice]) -> Array | None:
        """Write the gradients of the weights that are `learning`, and return that of the rows."""
        with self.weight_gradients(ctx, learning, g, x) as outs:
            for span, out in outs:
                gemm(g[:, span].T, x, out=out)
        return gemm(g, weight) if ctx.needs[0] else None

    @staticmethod
    @contextmanager
    def weight_gradients(
        ctx: Context, spans: dict[int, slice], *reads: Array
    ) -> Iterator[list[tuple[slice, Destination]]]:
        """Where the gradient for each span of outputs goes. Those that lie side by side are given as one."""
        with ExitStack() as stack:
            outs = [stack.enter_context(ctx.gradient_of(1 + 2 * layer, *reads)) for layer in spans]
            are_all = len(spans) == len(ctx.inputs) // 2 and len({out.add for out in outs}) == 1
            whole = side_by_side([out.array for out in outs]) if are_all else None
            if whole is None:
                yield list(zip(spans.values(), outs, strict=True))
            else:
                yield [(slice(None), Destination(whole, outs[0].add))]

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (2, 4, 16), (8, 16), (8,), (16, 16), None, (8, 16), (8,))
        yield Case(cls(), (5, 3), (7, 3), None, (2, 3), None)
