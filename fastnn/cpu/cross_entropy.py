"""Cross-entropy in a compiled step: reductions along a row, which fuse into one loop."""

import numpy as np

from fastnn.core import arrays
from fastnn.core.arrays import MULTIPLY, Formula, pointwise, reduce
from fastnn.core.backend import Array, Kernel
from fastnn.ops import cross_entropy
from fastnn.ops.embedding import check_range

_MOST_CLASSES = 1 << 24  # that float32 can number
_SHIFTED = Formula(lambda x, top: x - top)
_EXP = Formula(lambda x: np.exp(x))
_AT_TARGET = Formula(lambda x, column, target: np.where(column == target, x, 0))
_WHERE_TOP = Formula(lambda x, top, column: np.where(x == top, column, np.inf))
_LOSS = Formula(lambda total, own, target: np.where(target >= 0, np.log(total) - own, 0))
_MIXED = Formula(lambda own, others, kept, spread: kept * own + spread * others)
_COUNTS = Formula(lambda target: target >= 0)
_SAME = Formula(lambda guess, target: guess == target)
_SLOPE = Formula(
    lambda power, total, column, target, kept, spread: (
        power * (1 / total) - spread - np.where(column == target, kept, 0)
    )
)
_IF_COUNTED = Formula(lambda slope, target: np.where(target >= 0, slope, 0))


@Kernel
def checked_targets(targets: np.ndarray, classes: int, ignored: int, first: int) -> np.ndarray:
    """As a column of floats, with -1 for those that are ignored."""
    check_range(targets, classes, targets == ignored, first)
    return np.where(targets == ignored, -1, targets.astype(np.float32))[:, None]


@cross_entropy.score_rows.composite
def score_rows(
    logits: Array, targets: Array, classes: int, op: cross_entropy.CrossEntropy, slopes: Array | None, first: int = 0
) -> Array:
    if classes != logits.shape[1] or classes > _MOST_CLASSES:
        return NotImplemented
    target, column = checked_targets(targets, classes, op.ignore_index, first), arrays.positions(logits, classes)
    kept, spread = 1 - op.smoothing, op.smoothing / classes
    x = logits if op.transform is None else pointwise(op.transform, logits)
    top = reduce(x, "max", (1,))
    shifted = pointwise(_SHIFTED, x, top)
    powers = pointwise(_EXP, shifted)
    total, own = reduce(powers, "sum", (1,)), reduce(pointwise(_AT_TARGET, shifted, column, target), "sum", (1,))
    if op.smoothing:
        own = pointwise(_MIXED, own, reduce(shifted, "sum", (1,)), kept, spread)
    guess = reduce(pointwise(_WHERE_TOP, x, top, column), "min", (1,))
    if slopes is not None:
        slope = pointwise(_SLOPE, powers, total, column, target, kept, spread)
        slope = slope if op.transform is None else pointwise(MULTIPLY, slope, pointwise(op.slope, 1.0, logits))
        pointwise(_IF_COUNTED, slope, target, out=slopes)
    scores = arrays.empty(logits, (3, logits.shape[0], 1))
    pointwise(_LOSS, total, own, target, out=scores[0])
    pointwise(_COUNTS, target, out=scores[1])
    pointwise(_SAME, guess, target, out=scores[2])
    return scores[..., 0]
