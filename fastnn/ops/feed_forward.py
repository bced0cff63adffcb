"""Two linear layers with an activation between them, as in a transformer block."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastnn.core.arrays import as_matrix, gemm
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, Floats
from fastnn.core.op import FusedOp, Spec, register
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.matmul import Linear, activated_product, activation_gradient, linear_spec
from fastnn.ops.pointwise import GeluTanh, Pointwise, Relu


@Kernel
def product_through_activation(
    g: Array, weight: Array, kept: Array, activation: Pointwise, summed: bool
) -> tuple[Array, Array]:
    """`activation_gradient` of `g @ weight`. A GPU can do both without that product reaching memory."""
    return activation_gradient(gemm(g, weight), kept, activation, summed)


@register
@dataclass(frozen=True)
class FeedForward(FusedOp):
    """Inputs: x, then each layer's weight and bias."""

    name = "feed_forward"
    autocast = True
    activation: Pointwise

    def infer(self, x: Spec, weight_in: Spec, bias_in: Spec | None, weight_out: Spec, bias_out: Spec | None) -> Spec:
        return linear_spec(self, linear_spec(self, x, weight_in, bias_in), weight_out, bias_out)

    def plain(self, *inputs: Tensor) -> Tensor:
        return apply(Linear(), apply(self.activation, apply(Linear(), *inputs[:3])), *inputs[3:])

    def forward(
        self, ctx: Context, x: Array, weight_in: Array, bias_in: Array, weight_out: Array, bias_out: Array
    ) -> Array:
        rows = as_matrix(x)
        hidden, kept = activated_product(rows, weight_in, bias_in, self.activation)
        ctx.save(rows if ctx.needs[1] else None, weight_in, hidden if ctx.needs[3] else None, weight_out, kept)
        return gemm(hidden, weight_out.T, bias_out).reshape((*x.shape[:-1], weight_out.shape[0]))

    def backward(self, ctx: Context, g: Array) -> Array:
        rows, weight_in, hidden, weight_out, kept = ctx.saved
        g = as_matrix(g)
        ctx.sum_into(4, g)
        if ctx.needs[3]:
            with ctx.gradient_of(3, g, hidden) as out:
                gemm(g.T, hidden, out=out)
        if not any(ctx.needs[:3]):
            return None
        g, bias_terms = product_through_activation(g, weight_out, kept, self.activation, ctx.needs[2])
        ctx.sum_into(2, bias_terms)
        if ctx.needs[1]:
            with ctx.gradient_of(1, g, rows) as out:
                gemm(g.T, rows, out=out)
        return gemm(g, weight_in).reshape(ctx.inputs[0].shape) if ctx.needs[0] else None

    @classmethod
    def cases(cls) -> Iterator[Case]:
        weights = Floats((16, 8), scale=0.3), Floats((8, 16), scale=0.3)
        yield Case(cls(GeluTanh()), (2, 4, 8), weights[0], (16,), weights[1], None)
        yield Case(cls(Relu()), (5, 3), (7, 3), None, (2, 7), (2,))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        weights = Floats((3072, 768), scale=0.03), Floats((768, 3072), scale=0.02)
        yield Case(cls(GeluTanh()), (16384, 768), weights[0], (3072,), weights[1], None)
