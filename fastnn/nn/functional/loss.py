"""Losses."""

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, apply
from fastnn.nn.arguments import refuse
from fastnn.ops.cross_entropy import CrossEntropy


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Classes run along dimension 1, as in PyTorch."""
    refuse("cross_entropy", weight=weight is not None, target=dtypes.is_float(target.dtype))
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be none, sum or mean, not {reduction!r}")
    logits = input.permute(0, *range(2, input.ndim), 1) if input.ndim > 2 else input
    loss, count, _ = apply(CrossEntropy(label_smoothing, ignore_index, reduction != "none"), logits, target)
    return loss / count if reduction == "mean" else loss
