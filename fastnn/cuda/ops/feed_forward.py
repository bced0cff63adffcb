from typing import Any

from fastnn.core import arrays, dtypes
from fastnn.cuda.gelu_product import SIDE
from fastnn.cuda.launch import blocks_for
from fastnn.cuda.ops.matmul import activation_gradient, gelu_product, gemm, has_gelu_product
from fastnn.ops import feed_forward
from fastnn.ops.pointwise import Pointwise


@feed_forward.product_through_activation.cuda
def product_through_activation(g: Any, weight: Any, kept: Any, activation: Pointwise, summed: bool) -> tuple[Any, Any]:
    if not has_gelu_product(g, weight, activation):
        return activation_gradient(gemm(g, weight), kept, activation, summed)
    out = arrays.empty_like(kept)
    sums = arrays.empty(g, (2 * blocks_for(len(g), SIDE), weight.shape[1]), dtypes.float32) if summed else None
    gelu_product(g, weight, kept, out, column_sums=sums, backward=True)
    return out, sums
