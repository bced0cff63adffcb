from typing import Any

from fastnn.core import arrays, dtypes
from fastnn.cuda.launch import launch, real_vector, vector_width
from fastnn.cuda.ops.dropout import in_kernel
from fastnn.cuda.tiling import tile_rows
from fastnn.ops import dropout, layer_norm
from fastnn.ops.layer_norm import Branch, LayerNorm, RowGradients

_BACKWARD_BLOCKS = 3  # a multiprocessor: as many as its registers hold


@layer_norm.normalize_rows.cuda
def normalize_rows(x: Any, weight: Any, bias: Any, branch: Branch | None, op: LayerNorm) -> tuple[Any, Any, Any]:
    (rows, width), (added, branch_bias, mask) = x.shape, branch or (None, None, None)
    tiles = tile_rows(width, vector_width(width, x, added))
    out, total = arrays.empty_like(x), arrays.empty_like(x) if branch else None
    statistics = arrays.empty(x, (rows, 2), dtypes.accumulator(x.dtype))
    vectors = [real_vector(each, x) for each in (branch_bias, weight, bias)]
    template = [x.dtype, tiles, op.centered, branch is not None, mask is not None]
    arguments = (x, added, *vectors, total, out, statistics, in_kernel(mask), rows, width, op.eps)
    launch("layer_norm.normalize_rows", template, tiles.blocks(rows), tiles.block, *arguments)
    total = x if total is None else total
    return out, total, (total, statistics)


@layer_norm.normalize_rows_backward.cuda
def normalize_rows_backward(
    g: Any, g_total: Any, weight: Any, kept: Any, mask: dropout.Mask | None, op: LayerNorm, summed: list[bool]
) -> RowGradients:
    (x, statistics), (rows, width) = kept, g.shape
    tiles = tile_rows(width, vector_width(width, g, g_total, x), most_lanes=256)
    blocks = min(tiles.blocks(rows), _BACKWARD_BLOCKS * g.backend.runtime.multiprocessors)
    grad_x, grad_branch = arrays.empty_like(g), arrays.empty_like(g) if mask else None
    parts = [arrays.empty(statistics, (blocks, width)) if wanted else None for wanted in summed]
    template = [g.dtype, tiles, op.centered, g_total is not None, mask is not None, *summed]
    arguments = (g, g_total, x, real_vector(weight, g), statistics, grad_x, grad_branch, *parts, in_kernel(mask))
    launch("layer_norm.normalize_rows_backward", template, blocks, tiles.block, *arguments, rows, width)
    return RowGradients(grad_x, grad_x if grad_branch is None else grad_branch, *parts)
