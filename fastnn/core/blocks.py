"""What makes NumPy quick: work in blocks that stay in the cache, and sums through BLAS."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from fastnn.core.backend import inverse, memory_order

BLOCK = 1 << 16  # elements: a few float32 temporaries of this size fit in a core's own cache
_ROWS_AT_ONCE = 1024  # a running float32 sum of many more terms loses digits


def blocks(count: int, size: int = 1, block: int = BLOCK) -> Iterator[slice]:
    """Cut `count` items of `size` elements each into runs of about `block` elements."""
    step = max(1, round(block / max(1, size)))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def blockwise(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Decorator for a pointwise function that makes many temporaries."""

    @functools.wraps(function)
    def in_blocks(x: np.ndarray) -> np.ndarray:
        if np.size(x) <= BLOCK:
            return function(x)
        order = memory_order(x)
        stored = x.transpose(order)
        flat, result = stored.reshape(-1), np.empty(x.size, x.dtype)
        for part in blocks(x.size):
            result[part] = function(flat[part])
        return result.reshape(stored.shape).transpose(inverse(order))

    return in_blocks


def column_sums(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _ROWS_AT_ONCE:
        return np.ones(len(rows), rows.dtype) @ rows
    runs, left_over = divmod(len(rows), _ROWS_AT_ONCE)
    sums = np.ones(_ROWS_AT_ONCE, rows.dtype) @ rows[left_over:].reshape(runs, _ROWS_AT_ONCE, rows.shape[1])
    return (sums.sum(0, np.float64) + column_sums(rows[:left_over])).astype(rows.dtype)
