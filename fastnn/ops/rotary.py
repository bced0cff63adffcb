"""Rotary positions: element i of a vector's first half turns with element i of its second."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastnn.core import arrays
from fastnn.core.arrays import Formula
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.core.cases import Case, Floats
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats
from fastnn.ops.shape import broadcasts_to

_MIXED = Formula(lambda x, a, sign, y, b: x * a + sign * y * b)


def _halves(x: Array) -> tuple[Array, Array]:
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def _turned(x: Array, cos: Array, sin: Array, direction: float) -> Array:
    result = arrays.empty_like(x)
    (first, second), (new_first, new_second) = _halves(x), _halves(result)
    arrays.pointwise(_MIXED, first, cos, -direction, second, sin, out=new_first)
    arrays.pointwise(_MIXED, second, cos, direction, first, sin, out=new_second)
    return result


@register
@dataclass(frozen=True)
class Rotary(Op):
    """Inputs: x, and the cosines and sines of the angles, which broadcast to one half of x."""

    name = "rotary"
    float32_inputs = (1, 2)

    def infer(self, x: Spec, cos: Spec, sin: Spec) -> Spec:
        require_same_floats(self, x)
        require_same_floats(self, cos, sin)
        self.require(x.ndim and x.shape[-1] % 2 == 0, f"it needs an even width, and got shape {x.shape}")
        half = (*x.shape[:-1], x.shape[-1] // 2)
        fits = cos.shape == sin.shape and broadcasts_to(cos.shape, half)
        self.require(fits, f"cosines of {cos.shape} and sines of {sin.shape} do not broadcast to {half}")
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, cos: Array, sin: Array) -> Array:
        ctx.save(x if any(ctx.needs[1:]) else None, cos, sin)
        return _turned(x, cos, sin, 1.0)

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        x, cos, sin = ctx.saved
        grad_x = _turned(g, cos, sin, -1.0)
        if x is None:
            return (grad_x,)
        (first, second), (g_first, g_second) = _halves(x), _halves(g)
        grad_cos = arrays.pointwise(_MIXED, g_first, first, 1.0, g_second, second)
        return grad_x, grad_cos, arrays.pointwise(_MIXED, g_second, first, -1.0, g_first, second)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), Floats((2, 2, 3, 8), order=(0, 2, 1, 3)), (3, 4), (3, 4))
