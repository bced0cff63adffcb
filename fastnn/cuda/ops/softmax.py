from typing import Any

from fastnn.core import arrays
from fastnn.cuda.launch import launch, vector_width
from fastnn.cuda.tiling import tile_rows
from fastnn.ops import softmax


def _along_rows(kernel: str, log: bool, inputs: list[Any], *settings: Any) -> Any:
    out = arrays.empty_like(inputs[0])
    rows, width = out.shape
    tiles = tile_rows(width, vector_width(width, *inputs))
    launch(kernel, [out.dtype, tiles, log], tiles.blocks(rows), tiles.block, *inputs, out, rows, width, *settings)
    return out


@softmax.softmax_rows.cuda
def softmax_rows(x: Any, log: bool = False, causal_rows: int = 0, masked_to_zero: bool = False) -> Any:
    return _along_rows("softmax.softmax_rows", log, [x], causal_rows, masked_to_zero)


@softmax.softmax_rows_backward.cuda
def softmax_rows_backward(g: Any, result: Any, log: bool = False) -> Any:
    return _along_rows("softmax.softmax_rows_backward", log, [g, result])
