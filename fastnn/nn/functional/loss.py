"""Losses on classes and on values. All compute in float32 at least, whatever autocast made of the predictions."""

import math

from fastnn.core import dtypes
from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.functional.activation import softplus
from fastnn.ops.cross_entropy import CrossEntropy
from fastnn.ops.shape import broadcasts_to


def widened(x: Tensor) -> Tensor:
    return x.to(dtypes.float32) if x.dtype in dtypes.HALVES else x


def reduced(losses: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
    """A mean divides by the sum of `weight`, if that is given."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be none, sum or mean, not {reduction!r}")
    if reduction == "mean":
        return losses.mean() if weight is None else losses.sum() / weight.sum()
    return losses.sum() if reduction == "sum" else losses


def _matched(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch would spread (N, 1) against (N,) to (N, N) with only a warning."""
    if not broadcasts_to(target.shape, input.shape):
        raise ShapeError(f"predictions of shape {input.shape} do not fit targets of shape {target.shape}")
    return widened(input), widened(target)


def _classes_last(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.ndim), 1) if x.ndim > 2 else x


def _target_weights(scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Each target's class weight, or 0 if it is ignored. `scores` has its classes last."""
    counted, dtype = target != ignore_index, dtypes.accumulator(scores.dtype)
    if weight is None:
        return counted.to(dtype)
    _check_class_weights(scores, weight)
    return weight.to(dtype).index_select(0, target.where(counted, 0).flatten()).reshape(target.shape) * counted


def _check_class_weights(scores: Tensor, weight: Tensor) -> None:
    if weight.shape != scores.shape[-1:]:
        raise ShapeError(f"{scores.shape[-1]} classes need as many weights, not a tensor of shape {weight.shape}")


def weighted_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For each target: its loss, its weight in a mean, and whether it was guessed. Classes come last."""
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label smoothing must be from 0 to 1, not {smoothing}")
    if dtypes.is_float(target.dtype):
        if target.shape != logits.shape:
            raise ShapeError(f"logits of shape {logits.shape} do not fit probabilities of shape {target.shape}")
        shares = widened(target) * (1 - smoothing) + smoothing / logits.shape[-1] if smoothing else widened(target)
        if weight is not None:
            _check_class_weights(logits, weight)
            shares = shares * weight
        losses = -(widened(logits).log_softmax(-1) * shares).sum(-1)
        return losses, losses.new_ones(losses.shape), (logits.argmax(-1) == target.argmax(-1)).to(losses.dtype)
    op = CrossEntropy(smoothing if weight is None else 0.0, ignore_index, summed=False)
    losses, counted, correct = apply(op, logits, target)
    if weight is None:
        return losses, counted, correct
    weights = _target_weights(logits, target, weight, ignore_index)
    losses = losses * weights
    if smoothing:
        spread = (widened(logits).log_softmax(-1) * weight).mean(-1)
        losses = losses * (1 - smoothing) - spread.where(counted > 0, 0.0) * smoothing
    return losses, weights, correct


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Classes run along dimension 1, as in PyTorch. `target` holds class numbers or probabilities."""
    logits, soft = _classes_last(input), dtypes.is_float(target.dtype)
    if weight is None and not soft and reduction in ("sum", "mean"):
        loss, count, _ = apply(CrossEntropy(label_smoothing, ignore_index), logits, target)
        return loss / count if reduction == "mean" else loss
    target = _classes_last(target) if soft else target
    losses, weights, _ = weighted_cross_entropy(logits, target, weight, ignore_index, label_smoothing)
    return reduced(losses, reduction, weights)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`input` holds log-probabilities."""
    scores, counted = _classes_last(input), target != ignore_index
    if scores.shape[:-1] != target.shape:
        raise ShapeError(f"log-probabilities of shape {input.shape} do not fit targets of shape {target.shape}")
    picked = scores.gather(-1, target.where(counted, 0).unsqueeze(-1)).squeeze(-1)
    weights = _target_weights(scores, target, weight, ignore_index)
    return reduced(-widened(picked).where(counted, 0.0) * weights, reduction, weights)


def focused(losses: Tensor, gamma: float) -> Tensor:
    """Cross-entropies times (1 - p) ** gamma. That base is kept off zero, where a small gamma has no slope."""
    if gamma < 0:
        raise ValueError(f"gamma must be 0 or more, not {gamma}")
    return losses * (-(-losses).expm1()).clamp(min=1e-12) ** gamma


def focal_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    gamma: float = 2.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Cross-entropy times (1 - the target's probability) ** gamma, which spares the samples already learned."""
    logits = _classes_last(input)
    losses = apply(CrossEntropy(0.0, ignore_index, summed=False), logits, target)[0]
    weights = _target_weights(logits, target, weight, ignore_index)
    return reduced(focused(losses, gamma) * weights, reduction, weights)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`input` holds probabilities; outside 0 to 1 the loss is NaN."""
    losses = apply(OPS["binary_cross_entropy"](), *_matched(input, target))
    return reduced(losses if weight is None else losses * weight, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    boost = 1.0 if pos_weight is None else pos_weight
    losses = apply(OPS["binary_cross_entropy_with_logits"](), *_matched(input, target), boost)
    return reduced(losses if weight is None else losses * weight, reduction)


def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The logistic loss, for targets of 1 and -1."""
    input, target = _matched(input, target)
    return reduced(softplus(-input * target), reduction)


def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    return reduced(binary_cross_entropy_with_logits(input, target, weight, reduction="none").mean(-1), reduction)


def dice_loss(input: Tensor, target: Tensor, *, smooth: float = 1.0, reduction: str = "mean") -> Tensor:
    """For each sample, 1 - the soft overlap of its probabilities with its target."""
    input, target = (each.expand(input.shape).flatten(1) for each in _matched(input, target))
    return reduced(1 - (2 * (input * target).sum(1) + smooth) / ((input + target).sum(1) + smooth), reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`input` holds log-probabilities. The divergence proper is `reduction="batchmean"`."""
    input, target = _matched(input, target)
    if log_target:
        losses = target.exp() * (target - input)
    else:
        absent = target == 0
        losses = target * (target.masked_fill(absent, 1).log() - input).masked_fill(absent, 0)
    return losses.sum() / len(losses) if reduction == "batchmean" else reduced(losses, reduction)


def _errors(input: Tensor, target: Tensor) -> Tensor:
    input, target = _matched(input, target)
    return input - target


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced(_errors(input, target).square(), reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced(_errors(input, target).abs(), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    if delta <= 0:
        raise ValueError(f"delta must be above 0, not {delta}")
    return reduced(apply(OPS["huber"](), _errors(input, target), float(delta)), reduction)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    if beta < 0:
        raise ValueError(f"beta must be 0 or more, not {beta}")
    return huber_loss(input, target, reduction, beta) / beta if beta else l1_loss(input, target, reduction=reduction)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """`var` is a number, or has the shape of `input`, with or without its last dimension."""
    errors = _errors(input, target)
    if not isinstance(var, Tensor) and var < 0:
        raise ValueError(f"var must be 0 or more, not {var}")
    var = widened(var) if isinstance(var, Tensor) else errors.new_full((), var)
    var = var.unsqueeze(-1) if var.shape == errors.shape[:-1] else var
    if not broadcasts_to(var.shape, errors.shape):
        raise ShapeError(f"variances of shape {var.shape} do not fit predictions of shape {errors.shape}")
    negative, held = var < 0, var.detach()
    var = (held.clamp(min=eps) + (var - held)).masked_fill(negative, math.nan)  # the floor passes gradients on
    losses = (var.log() + errors.square() / var) / 2
    return reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    input, target = _matched(input, target)
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        counts = target.clamp(min=1)
        stirling = counts * counts.log() - counts + (2 * math.pi * counts).log() / 2
        losses = losses + stirling.where(target > 1, 0.0)
    return reduced(losses, reduction)
