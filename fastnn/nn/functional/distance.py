"""Distances between vectors, and the losses that train embeddings with them."""

import numpy as np

from fastnn.core.modes import using
from fastnn.core.tensor import Tensor, tensor
from fastnn.errors import ShapeError
from fastnn.nn.functional.loss import cross_entropy, reduced, widened
from fastnn.nn.functional.norm import normalize
from fastnn.ops.constructors import arange
from fastnn.ops.functions import broadcast_tensors


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dim -= max(x1.ndim, x2.ndim) if dim >= 0 else 0  # counted from the end, it survives broadcasting
    if (
        x1.shape[dim:][:1] != x2.shape[dim:][:1] or min(x1.ndim, x2.ndim) < -dim
    ):  # a norm must count the repeats along `dim`
        x1, x2 = broadcast_tensors(x1, x2)
    return (normalize(widened(x1), 2, dim, eps) * normalize(widened(x2), 2, dim, eps)).sum(dim)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return (widened(x1) - widened(x2) + eps).norm(p, -1, keepdim)


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """Between every two rows, in the order of the upper triangle."""
    first, second = (tensor(each, device=input.device) for each in np.triu_indices(len(input), 1))
    return (widened(input)[first] - widened(input)[second]).norm(p, -1)


def checked_temperature(temperature: float) -> float:
    if temperature <= 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    return temperature


def _one_for_each(target: Tensor, pairs: Tensor) -> Tensor:
    if target.shape != pairs.shape and target.numel() != 1:
        raise ShapeError(f"pairs of shape {pairs.shape} do not fit targets of shape {target.shape}")
    return widened(target)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`target` is 1 for pairs that belong together, and -1 for the others."""
    cosine = cosine_similarity(input1, input2, -1)
    target = _one_for_each(target, cosine)
    return reduced((1 - cosine).where(target == 1, (cosine - margin).clamp(min=0) * (target == -1)), reduction)


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`target` is 1 where `input1` should be the larger, and -1 where `input2` should."""
    lead = widened(input1) - widened(input2)
    return reduced((margin - _one_for_each(target, lead) * lead).clamp(min=0), reduction)


def hinge_embedding_loss(input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean") -> Tensor:
    """`input` holds distances; `target` is 1 for pairs that belong together, and -1 for the others."""
    input = widened(input)
    return reduced(input.where(target != -1, 0.0) + (margin - input).clamp(min=0).where(target != 1, 0.0), reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduced((margin + near - far).clamp(min=0), reduction)


def contrastive_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """Half the squared distance where `target` is 1; elsewhere, half the square of its shortfall from `margin`."""
    distance = pairwise_distance(input1, input2, eps=0.0)
    faults = distance.where(_one_for_each(target, distance) == 1, (margin - distance).clamp(min=0))
    return reduced(faults.square() / 2, reduction)


def info_nce_loss(query: Tensor, key: Tensor, temperature: float = 0.07, *, reduction: str = "mean") -> Tensor:
    """Each query must pick, by cosine, the key in its own row. Further rows of `key` are further negatives."""
    if query.ndim != 2 or key.ndim != 2 or len(key) < len(query):
        raise ShapeError(f"info_nce_loss needs a key for each query, and got shapes {query.shape} and {key.shape}")
    with using(half=None):  # a low temperature magnifies every rounding
        logits = normalize(widened(query)) @ normalize(widened(key)).T / checked_temperature(temperature)
    return cross_entropy(logits, arange(len(query), device=query.device), reduction=reduction)
