from typing import Any

from fastnn.cuda.ops import gemm_gelu
from fastnn.cuda.ops.matmul import activation_gradient, gemm
from fastnn.ops import feed_forward
from fastnn.ops.pointwise import Pointwise


@feed_forward.product_through_activation.cuda
def product_through_activation(g: Any, weight: Any, kept: Any, activation: Pointwise, summed: bool) -> tuple[Any, Any]:
    if gemm_gelu.takes(g, weight, activation):
        return gemm_gelu.backward(g, weight, kept, summed)
    return activation_gradient(gemm(g, weight), kept, activation, summed)
