from typing import Any

from fastnn.core import arrays, dtypes
from fastnn.cuda.launch import launch, vector_width
from fastnn.cuda.tiling import tile_rows
from fastnn.ops import cross_entropy
from fastnn.ops.cross_entropy import CrossEntropy

MOST_LANES = 1024


@cross_entropy.score_rows.cuda
def score_rows(logits: Any, targets: Any, classes: int, op: CrossEntropy, slopes: Any) -> Any:
    rows, width = logits.shape
    tiles = tile_rows(width, vector_width(width, logits, slopes), MOST_LANES)
    scores = arrays.empty(logits, (3, rows), dtypes.accumulator(logits.dtype))
    template = [logits.dtype, targets.dtype, tiles, op.smoothing > 0]
    settings = (logits.backend.fault_address, rows, width, classes, op.ignore_index, op.smoothing)
    launch(
        "cross_entropy.score_rows",
        template,
        tiles.blocks(rows),
        tiles.block,
        logits,
        targets,
        slopes,
        scores,
        *settings,
    )
    return scores
