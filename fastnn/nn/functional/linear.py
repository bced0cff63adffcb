"""Linear layers and embeddings."""

from fastnn.core.tensor import Tensor, apply
from fastnn.ops.embedding import Embedding
from fastnn.ops.matmul import Linear


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply(Linear(), input, weight, bias)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    return apply(Embedding(-1 if padding_idx is None else range(len(weight))[padding_idx]), input, weight)
