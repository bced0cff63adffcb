from fastnn.core import arrays, dtypes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch, vector_width
from fastnn.cuda.render import c_function
from fastnn.cuda.tiling import tile_rows
from fastnn.ops import cross_entropy
from fastnn.ops.cross_entropy import CrossEntropy


@cross_entropy.score_rows.cuda
def score_rows(
    logits: DeviceArray,
    targets: DeviceArray,
    classes: int,
    op: CrossEntropy,
    slopes: DeviceArray | None,
    first: int = 0,
) -> DeviceArray:
    rows, width = logits.shape
    tiles = tile_rows(width, vector_width(width, logits, slopes))
    scores = arrays.empty(logits, (3, rows), dtypes.accumulator(logits.dtype))
    template = [logits.dtype, targets.dtype, tiles, op.smoothing > 0]
    backend = logits.backend
    extent = (rows, width, classes)
    settings = (backend.fault_address, first, *extent, op.ignore_index, op.smoothing, backend.runtime.multiprocessors)
    quick = logits.dtype in dtypes.HALVES
    functions = c_function("transform", op.transform or arrays.IDENTITY, quick) + c_function("slope", op.slope, quick)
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
        functions=functions,
    )
    return scores
