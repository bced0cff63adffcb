"""What attention's kernels are given, and their explicit form: GEMMs around a softmax, a block of scores at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, Formula, gemm, pointwise, positions
from fastnn.core.backend import A_co, Array
from fastnn.ops.dropout import Mask
from fastnn.ops.softmax import softmax_rows, softmax_rows_backward

_HIDE = Formula(lambda score, seen: np.where(seen, score, -np.inf))
_SAME = Formula(lambda a, b: a == b)
_IN_BAND = Formula(lambda query, key, before, after: (query - key <= before) & (key - query <= after))


class Scoring(NamedTuple, Generic[A_co]):
    """How queries and keys become weights."""

    scale: float
    causal: bool
    window: int | None
    mask: A_co | None  # four axes that broadcast to the scores
    documents: A_co | None  # (B, T)
    dropout: Mask[A_co] | None
    explicit: bool  # rules out the fused kernels

    @property
    def has_bias(self) -> bool:
        return self.mask is not None and self.mask.dtype != dtypes.boolean

    @property
    def band(self) -> tuple[int, int]:
        """How far a query sees, before and after its own position."""
        reach = self.window - 1 if self.window else 1 << 30
        return reach, 0 if self.causal else reach

    @property
    def is_plain(self) -> bool:
        """Nothing but `causal` hides or changes a score."""
        return self.mask is None and self.documents is None and self.window is None


class Attended(NamedTuple, Generic[A_co]):
    result: A_co
    # (terms, B, H, T), left by the fused kernels for their backward pass. With a mask it is a sum of two terms,
    # since a large bias would swallow the rest.
    logsumexp: A_co


class Gradients(NamedTuple, Generic[A_co]):
    q: A_co
    k: A_co
    v: A_co
    mask: A_co | None  # None if it is not wanted


class _Block(NamedTuple):
    """A part of the scores."""

    samples: slice
    heads: slice
    queries: slice
    key_heads: slice
    keys: slice

    def of_queries(self, array: Array) -> Array:
        return array[self.samples, self.heads, self.queries]

    def of_keys(self, array: Array) -> Array:
        return array[self.samples, self.key_heads, self.keys]

    def of_mask(self, mask: Array) -> Array:
        parts = (self.samples, self.heads, self.queries, self.keys)
        return mask[tuple(part if size > 1 else slice(None) for part, size in zip(parts, mask.shape, strict=True))]

    def grouped(self, array: Array) -> Array:
        """Query heads that share a key head, as one long run of queries."""
        key_heads = self.key_heads.stop - self.key_heads.start
        return arrays.reshape(
            array, (len(array), key_heads, array.shape[1] // key_heads * array.shape[2], array.shape[3])
        )


def _blocks(q: Array, k: Array, scoring: Scoring, most_scores: int) -> Iterator[_Block]:
    """Whole samples, or else whole groups of heads, or else rows of one head: each is one run of dropout's draws."""
    (_, heads, queries, _), keys, group = q.shape, k.shape[2], q.shape[1] // k.shape[1]
    if not all(q.shape[:3]):
        return
    rows = max(most_scores // keys, 1)
    steps = max(rows // (heads * queries), 1), max(rows // (group * queries) * group, 1), rows
    cuts = [
        [slice(at, min(at + step, size)) for at in range(0, size, step)]
        for size, step in zip(q.shape, steps, strict=False)
    ]
    before, after = scoring.band
    for samples, own, run in itertools.product(*cuts):
        seen = slice(min(max(run.start - before, 0), keys - 1), min(run.stop + after, keys))
        key_heads = slice(own.start // group, (own.stop - 1) // group + 1)
        yield _Block(samples, own, run, key_heads, slice(0, keys) if scoring.dropout else seen)


def _weights(q: Array, k: Array, scoring: Scoring, block: _Block) -> Array:
    own, theirs = block.of_queries(q), block.of_keys(k)
    scores = gemm(block.grouped(own), theirs.swapaxes(2, 3), scale=scoring.scale).reshape(
        (*own.shape[:3], theirs.shape[2])
    )
    if scoring.mask is not None:
        pointwise(arrays.SUM if scoring.has_bias else _HIDE, scores, block.of_mask(scoring.mask), out=scores)
    if (ids := scoring.documents) is not None:
        ids = ids[block.samples if len(ids) > 1 else slice(None), None]
        same = pointwise(_SAME, ids[..., block.queries, None], ids[..., None, block.keys], dtype=dtypes.boolean)
        pointwise(_HIDE, scores, same, out=scores)
    triangular = scoring.causal and not block.queries.start  # which the softmax sees to, at less cost
    if scoring.window or (scoring.causal and not triangular):
        places = positions(q, q.shape[2])[block.queries, None], positions(q, k.shape[2])[block.keys]
        pointwise(_HIDE, scores, pointwise(_IN_BAND, *places, *scoring.band, dtype=dtypes.boolean), out=scores)
    return softmax_rows(scores, triangular, True)


def _dropped(values: Array, dropout: Mask | None, block: _Block) -> Array:
    if dropout is None:
        return values
    noise = dropout.noise
    first = np.ravel_multi_index((block.samples.start, block.heads.start, block.queries.start, 0), noise.shape)
    return dropout._replace(noise=replace(noise, first=noise.first + int(first), shape=values.shape)).apply(values)


def _gemm_by_head(grouped: Array, b: Array, scale: float, out: Array) -> None:
    if grouped.shape[1] == out.shape[1]:
        gemm(grouped, b, scale=scale, out=Destination(out))
    else:
        arrays.assign(out, gemm(grouped, b, scale=scale).reshape(out.shape))


def forward(q: Array, k: Array, v: Array, scoring: Scoring, out: Attended, most_scores: int) -> None:
    for block in _blocks(q, k, scoring, most_scores):
        dropped = _dropped(_weights(q, k, scoring, block), scoring.dropout, block)
        _gemm_by_head(block.grouped(dropped), block.of_keys(v), 1.0, block.of_queries(out.result))
    arrays.assign(out.logsumexp, 0)


def backward(g: Array, q: Array, k: Array, v: Array, scoring: Scoring, out: Gradients, most_scores: int) -> None:
    blocks = list(_blocks(q, k, scoring, most_scores))
    written_once = sum(block.of_keys(k).size for block in blocks) == k.size and all(
        block.keys == slice(0, k.shape[2]) for block in blocks
    )
    for total in [out.mask] if written_once else [out.mask, out.k, out.v]:
        if total is not None:
            arrays.assign(total, 0)
    for block in blocks:
        grad_k, grad_v = (Destination(block.of_keys(each), add=not written_once) for each in (out.k, out.v))
        weights, grad_result = _weights(q, k, scoring, block), block.grouped(block.of_queries(g))
        gemm(block.grouped(_dropped(weights, scoring.dropout, block)).swapaxes(2, 3), grad_result, out=grad_v)
        grad_weights = gemm(grad_result, block.of_keys(v).swapaxes(2, 3)).reshape(weights.shape)
        grad_weights = _dropped(grad_weights, scoring.dropout, block)
        grad_scores = softmax_rows_backward(grad_weights, weights)
        if out.mask is not None:
            grad_mask = block.of_mask(out.mask)
            arrays.sum_to_shape(grad_scores, grad_mask.shape, Destination(grad_mask, add=True))
        grad_scores = block.grouped(grad_scores)
        _gemm_by_head(grad_scores, block.of_keys(k), scoring.scale, block.of_queries(out.q))
        gemm(grad_scores.swapaxes(2, 3), block.grouped(block.of_queries(q)), scale=scoring.scale, out=grad_k)
