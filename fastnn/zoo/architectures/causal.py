"""What transformer decoders share, and what generation needs of them."""

from typing import NamedTuple, Protocol

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.ops.constructors import arange
from fastnn.zoo.architectures import base


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_width: int


class Cache(Protocol):
    """The keys and values of the tokens so far."""

    positions: Tensor  # of the tokens being fed, as integers

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Keep `k` and `v`, and attend to all that is kept, or to its last `window`. Each is (B, heads, T, D)."""


class Past(NamedTuple):
    """What a token may look back on."""

    cache: Cache | None
    documents: Tensor | None  # (B, T): a token sees only those that have its number

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None) -> Tensor:
        if self.cache is not None:
            return self.cache.attend(layer, q, k, v, window)
        return F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True, window=window, documents=self.documents
        )


class DecoderSettings(base.Architecture):
    input_kinds = ("tokens",)
    tasks = ("language_model", *base.Architecture.tasks)


class CausalTransformer(nn.Module):
    """A language model ends in `lm_head`. For any other task, `score` reads the state of each text's last token."""

    kv_shape: KVShape
    lm_head: nn.Linear
    score: nn.Linear | None = None

    def add_head(self, embedding: nn.Embedding, tied: bool, info: DataInfo) -> None:
        if info.target.per == "token":
            self.lm_head = base.output_head(embedding, tied)
        else:
            self.pad_id = -1 if info.pad_id is None else info.pad_id
            self.score = base.normal_linear(embedding.embedding_dim, info.outputs, bias=False)

    def hidden(
        self, ids: Tensor, cache: Cache | None = None, positions: Tensor | None = None, documents: Tensor | None = None
    ) -> Tensor:
        """(B, T) ids to the (B, T, width) states that the head reads."""
        raise NotImplementedError

    def forward(self, ids: Tensor, positions: Tensor | None = None, documents: Tensor | None = None) -> Tensor:
        """For rows that pack several texts, `documents` numbers the texts and `positions` restarts at each."""
        states = self.hidden(ids, None, positions, documents)
        if self.score is None:
            return self.lm_head(states)
        places = arange(ids.shape[1], device=ids.device)
        is_last = places == (places * (ids != self.pad_id)).amax(1, keepdim=True)  # (B, T)
        return self.score((is_last[:, None].to(states.dtype) @ states).flatten(1))
