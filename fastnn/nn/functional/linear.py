"""Linear layers and embeddings."""

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.ops.constructors import arange
from fastnn.ops.embedding import Embedding
from fastnn.ops.matmul import Linear


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply(Linear(), input, weight, bias)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = input1.unsqueeze(-1) * input2.unsqueeze(-2)
    return linear(pairs.flatten(-2), weight.flatten(1), bias)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    return apply(Embedding(-1 if padding_idx is None else range(len(weight))[padding_idx]), input, weight)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or max of each bag's rows. A bag is a row of `input`, or runs from one of `offsets` to the next."""
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ValueError(f"mode must be sum or, without per_sample_weights, mean or max; not {mode!r}")
    if input.ndim != (2 if offsets is None else 1):
        raise ShapeError(f"embedding_bag needs a matrix of ids, or a vector with offsets, and got shape {input.shape}")
    ids, count = input.flatten(), len(input if offsets is None else offsets)
    places = arange(len(ids), device=ids.device)
    bags = places // input.shape[1] if offsets is None else offsets.searchsorted(places, right=True) - 1
    if padding_idx is not None:  # these go to a spare bag
        bags = bags.masked_fill(ids == range(len(weight))[padding_idx], count)
    rows = embedding(ids, weight)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(len(ids), 1)
    empty = rows.new_zeros(count + 1, weight.shape[1])
    return empty.index_reduce(0, bags, rows, "amax" if mode == "max" else mode, include_self=False)[:count]


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes` it reads the largest value on the host, so a step that uses it cannot be replayed."""
    classes = arange(int(tensor.max()) + 1 if num_classes == -1 else num_classes, device=tensor.device)
    checked = classes.index_select(0, tensor.flatten()).reshape(*tensor.shape, 1)
    return (checked == classes).long()
