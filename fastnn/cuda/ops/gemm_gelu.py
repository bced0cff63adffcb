"""GEMMs with GELU, or its derivative, built in: `kernels/feed_forward.cu`. For Hopper cards."""

from typing import Any

from fastnn.core import arrays, dtypes
from fastnn.cuda.launch import aligned, blocks_for, fits_fused_product, launch
from fastnn.cuda.tensor_map import SPARE_BYTES, is_hopper, tensor_map
from fastnn.ops.pointwise import GeluTanh, Pointwise

_SIDE = 128  # of a tile
_BOX = (_SIDE, 64)
_SHARED_BYTES = 7 * 2 * _SIDE * 128 + SPARE_BYTES  # five stages and two tiles


def takes(rows: Any, weight: Any, activation: Pointwise) -> bool:
    return is_hopper(rows) and fits_fused_product(rows, weight) and type(activation) is GeluTanh


def _launch(a: Any, b: Any, before: Any, out: Any, backward: bool, bias: Any = None, sums: Any = None) -> None:
    a, b, before = map(aligned, (a, b, before))
    tiles = blocks_for(out.shape[0], _SIDE) * blocks_for(out.shape[1], _SIDE)
    launch(
        "feed_forward.gemm_gelu",
        [a.dtype, backward],
        min(tiles, a.backend.runtime.multiprocessors),
        3 * 128,
        *(tensor_map(a, _BOX), tensor_map(b, (64, 64) if backward else _BOX)),
        *(tensor_map(before, _BOX), tensor_map(out, _BOX), bias, sums, *out.shape, a.shape[1]),
        touched=[a, b, before, out],
        shared_bytes=_SHARED_BYTES,
        flops=2 * out.size * a.shape[1],
    )


def forward(rows: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
    """The linear layer's result after GELU, and before it."""
    after, before = (arrays.empty(rows, (len(rows), len(weight))) for _ in range(2))
    _launch(rows, weight, before, after, backward=False, bias=None if bias is None else aligned(bias))
    return after, before


def backward(g: Any, weight: Any, before: Any, summed: bool) -> tuple[Any, Any]:
    """`g @ weight` times GELU's slope at `before` and, if `summed`, rows that add up to its column sums."""
    out = arrays.empty(g, before.shape)
    sums = arrays.empty(g, (2 * blocks_for(len(g), _SIDE), weight.shape[1]), dtypes.float32) if summed else None
    _launch(g, weight, before, out, backward=True, sums=sums)
    return out, sums
