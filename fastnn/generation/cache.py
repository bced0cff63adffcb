"""The keys and values of the tokens so far."""

import fastnn.nn.functional as F
from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.cached_attention import CachedAttention
from fastnn.zoo.architectures.causal import KVShape


class KVCache:
    """Buffers of fixed size, with each row's position on the device, so that every step is alike."""

    def __init__(self, backend: Backend, shape: KVShape, rows: int, length: int, dtype: dtypes.DType) -> None:
        size = (2, rows, shape.heads, length, shape.head_width)
        self.tables = [Tensor(backend.empty(size, dtype)) for _ in range(shape.layers)]
        self.positions = Tensor(backend.empty((rows, 1), dtypes.int64))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        return apply(CachedAttention(window), q, k, v, self.positions, self.tables[layer])

    def reorder(self, parents: Array, filled: int) -> None:
        """Each row becomes a copy of the row that `parents` names for it."""
        for table in self.tables:
            used = table[:, :, :, :filled]
            used.copy_(used.index_select(1, Tensor(parents)))


class Prefill:
    """Takes a whole prompt at once, and leaves its keys and values in some rows of a cache."""

    def __init__(self, cache: KVCache, rows: slice, positions: Tensor) -> None:
        self.cache, self.rows, self.positions = cache, rows, positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        for part, new in enumerate((k, v)):
            self.cache.tables[layer][part, self.rows, :, : new.shape[2]].copy_(new)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, window=window)
