"""Linear layers and embeddings."""

from fastnn.core.tensor import Tensor, apply
from fastnn.ops.constructors import arange
from fastnn.ops.embedding import Embedding
from fastnn.ops.matmul import Linear


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply(Linear(), input, weight, bias)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    return apply(Embedding(-1 if padding_idx is None else range(len(weight))[padding_idx]), input, weight)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes` it reads the largest value on the host, so a step that uses it cannot be replayed."""
    classes = arange(int(tensor.max()) + 1 if num_classes == -1 else num_classes, device=tensor.device)
    checked = classes.index_select(0, tensor.flatten()).reshape(*tensor.shape, 1)
    return (checked == classes).long()
