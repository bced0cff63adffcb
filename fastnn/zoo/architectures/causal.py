"""What generation needs of a transformer language model."""

from typing import NamedTuple, Protocol

from fastnn import nn
from fastnn.core.tensor import Tensor


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_width: int


class Cache(Protocol):
    """The keys and values of the tokens so far."""

    positions: Tensor  # of the tokens being fed, as integers

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Keep `k` and `v`, and attend to all that is kept. Each is (B, heads, T, D)."""


class CausalTransformer(nn.Module):
    kv_shape: KVShape
    lm_head: nn.Linear

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """(B, T) ids to the (B, T, width) states that `lm_head` reads."""
        raise NotImplementedError

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.hidden(ids))
