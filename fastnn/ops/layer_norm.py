"""Layer and RMS normalisation over the last axis."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastnn.compiler.pipeline import fused
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import MULTIPLY, Formula, pointwise
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, memory_order
from fastnn.core.cases import Case
from fastnn.core.expression import rsqrt
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats

_SQUARED_DEVIATION = Formula(lambda x, mean: (x - mean) * (x - mean))
_INVERSE_STD = Formula(lambda squares, share, eps: rsqrt(squares * share + eps))
_NORMAL = Formula(lambda x, mean, inverse: (x - mean) * inverse)
_AFFINE = Formula(lambda x, weight, bias: x * weight + bias)
_INPUT_GRADIENT = Formula(lambda g, normal, along, offset, inverse: (g - offset - normal * along) * inverse)


def _row_mean(x: Array) -> Array:
    return pointwise(MULTIPLY, arrays.reduce(x, "sum", (x.ndim - 1,)), 1 / max(x.shape[-1], 1))


@fused
def normalize_rows(
    x: Array, weight: Array | None, bias: Array | None, op: "LayerNorm"
) -> tuple[Array, Array | float, Array]:
    """The result, and each row's mean and 1 / standard deviation."""
    real = dtypes.accumulator(x.dtype)
    mean = _row_mean(x) if op.centered else 0.0
    squares = arrays.reduce(pointwise(_SQUARED_DEVIATION, x, mean, dtype=real), "sum", (x.ndim - 1,))
    inverse = pointwise(_INVERSE_STD, squares, 1 / max(x.shape[-1], 1), op.eps)
    normal = pointwise(_NORMAL, x, mean, inverse, dtype=real)
    affine = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return pointwise(_AFFINE, normal, *affine, dtype=x.dtype), mean, inverse


@fused
def normalize_rows_backward(
    g: Array,
    x: Array,
    weight: Array | None,
    mean: Array | float,
    inverse: Array,
    op: "LayerNorm",
    needs: tuple[bool, ...],
) -> tuple[Array, Array | None, Array | None]:
    real, rows = inverse.dtype, tuple(range(x.ndim - 1))
    normal = pointwise(_NORMAL, x, mean, inverse, dtype=real)
    scaled = g if weight is None else pointwise(MULTIPLY, g, weight, dtype=real)
    along, offset = _row_mean(pointwise(MULTIPLY, normal, scaled)), _row_mean(scaled) if op.centered else 0.0
    grad_x = pointwise(_INPUT_GRADIENT, scaled, normal, along, offset, inverse, out=arrays.empty_like(x))
    grad_weight = arrays.reduce(pointwise(MULTIPLY, normal, g), "sum", rows) if needs[1] else None
    return grad_x, grad_weight, arrays.reduce(g, "sum", rows) if needs[2] else None


@register
@dataclass(frozen=True)
class LayerNorm(Op):
    """Inputs: x, weight and bias. Without `centered` it is RMS normalisation."""

    name = "layer_norm"
    float32_inputs = (1, 2)
    eps: float = 1e-5
    centered: bool = True

    def infer(self, x: Spec, *per_feature: Spec | None) -> Spec:
        require_same_floats(self, x)
        self.require(x.ndim > 0, "it needs at least one dimension")
        for each in per_feature:
            if each is not None:
                self.require(each.shape == x.shape[-1:], f"it has {each.size} features, and got shape {x.shape}")
                self.require(dtypes.is_float(each.dtype), "its weights must be floats")
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, weight: Array | None, bias: Array | None) -> Array:
        result, mean, inverse = normalize_rows(x, weight, bias, self)
        ctx.save(x, weight, mean, inverse)
        return result

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, ...]:
        x, weight, mean, inverse = ctx.saved
        if memory_order(g)[-1] != memory_order(x)[-1]:  # so that all of backward walks the rows one way
            g = arrays.assign(arrays.empty_like(x), g)
        return normalize_rows_backward(g, x, weight, mean, inverse, self, tuple(ctx.needs))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (2, 3, 24), (24,), (24,))
        yield Case(cls(), (3, 33), None, None)
        yield Case(cls(centered=False), (5, 16), (16,), None)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), (65536, 768), (768,), (768,))
