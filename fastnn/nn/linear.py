"""Linear layers, embeddings, and layers that only reshape."""

import math
from collections.abc import Sequence
from typing import Self

from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.nn import init
from fastnn.nn.arguments import refuse
from fastnn.nn.module import Module, Parameter, blank


def fan_in_parameter(shape: tuple[int, ...], fan_in: int, order: tuple[int, ...] | None = None) -> Parameter:
    """PyTorch's default for the weights and biases of linear and convolution layers."""
    values = blank(shape, order)
    return Parameter(init.uniform_(values, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in)))


def reset_by_fan_in(weight: Tensor, bias: Tensor | None) -> None:
    bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
    for parameter in [weight] if bias is None else [weight, bias]:
        init.uniform_(parameter, -bound, bound)


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = fan_in_parameter((out_features, in_features), in_features)
        self.bias = fan_in_parameter((out_features,), in_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def reset_parameters(self) -> None:
        reset_by_fan_in(self.weight, self.bias)


class Bilinear(Module):
    def __init__(self, in1_features: int, in2_features: int, out_features: int, bias: bool = True) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = fan_in_parameter((out_features, in1_features, in2_features), in1_features)
        self.bias = fan_in_parameter((out_features,), in1_features) if bias else None

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class SwiGLU(Module):
    """Llama's feed-forward block."""

    def __init__(self, in_features: int, hidden_features: int, bias: bool = False) -> None:
        self.gate_proj = Linear(in_features, hidden_features, bias)
        self.up_proj = Linear(in_features, hidden_features, bias)
        self.down_proj = Linear(hidden_features, in_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.swiglu(self.gate_proj(x), self.up_proj(x)))


class PReLU(Module):
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(blank((num_parameters,)).fill_(init))

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.weight)


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        *,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> None:
        refuse("Embedding", max_norm=max_norm is not None, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = Parameter(blank((num_embeddings, embedding_dim)))
        self.weight.role = "table"
        Embedding.reset_parameters(self)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            with no_grad():
                init.zeros_(self.weight[self.padding_idx])

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None) -> Self:
        layer = cls(len(embeddings), embeddings.shape[1])
        layer.weight.data, layer.weight.requires_grad, layer.padding_idx = embeddings.detach(), not freeze, padding_idx
        return layer

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight, self.padding_idx)


class EmbeddingBag(Embedding):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse)
        self.mode = mode

    def forward(self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return F.embedding_bag(
            ids,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            padding_idx=self.padding_idx,
        )


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(self.dim, self.unflattened_size)


class Identity(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x
