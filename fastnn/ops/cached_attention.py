"""Attention of one new token to the keys and values of all before it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core.arrays import Destination
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Kernel
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats


@Kernel
def attend_to_cache(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, positions: np.ndarray, window: int, cache: Destination[np.ndarray]
) -> np.ndarray:
    """Each row is computed by itself, over the keys that it sees and no others: the rest of a batch changes no bit."""
    result = np.empty(q.shape, q.dtype)
    for row, position in enumerate(positions[:, 0].tolist()):
        keys, values = cache.array[:, row, :, max(0, position + 1 - window) : position + 1]
        keys[:, -1], values[:, -1] = k[row, :, 0], v[row, :, 0]
        grouped = q[row].reshape(len(keys), -1, q.shape[-1])
        scores = grouped @ keys.swapaxes(1, 2) / math.sqrt(q.shape[-1])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        result[row] = (weights @ values / weights.sum(-1, keepdims=True)).reshape(q.shape[1:])
    return result


@register
@dataclass(frozen=True)
class CachedAttention(Op):
    """Inputs: q, k and v of one token, as (rows, heads, 1, width); its (rows, 1) positions; and the cache, as
    (2, rows, key heads, length, width), into which k and v are written. A query sees the last `window` keys."""

    name = "cached_attention"
    differentiable_outputs = 0
    window: int | None = None

    def infer(self, q: Spec, k: Spec, v: Spec, positions: Spec, cache: Spec) -> Spec:
        require_same_floats(self, q, k, v, cache)
        _, rows, heads, _, width = cache.shape
        fits = k.shape == v.shape == (rows, heads, 1, width) and q.shape == (rows, q.shape[1], 1, width)
        self.require(fits and q.shape[1] % heads == 0, f"{q.shape} and {k.shape} do not fit a cache of {cache.shape}")
        self.require(positions.shape == (rows, 1), f"the positions must have shape {(rows, 1)}")
        return Spec(q.shape, q.dtype)

    def forward(self, ctx: Context, q: Array, k: Array, v: Array, positions: Array, cache: Array) -> Array:
        return attend_to_cache(q, k, v, positions, self.window or cache.shape[3], Destination(cache))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        for op, width, length in ((cls(), 64, 300), (cls(5), 6, 9), (cls(), 40, 3)):
            q, k, v = (Floats((3, heads, 1, width), grad=False) for heads in (4, 2, 2))
            yield Case(op, q, k, v, Integers((3, 1), length), Floats((2, 3, 2, length, width), grad=False))
