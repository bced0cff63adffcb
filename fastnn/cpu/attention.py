"""Attention in a compiled step: its explicit form is recorded, so masks, softmax and dropout fuse into one loop."""

from fastnn.core.backend import Array
from fastnn.ops import attention, explicit_attention
from fastnn.ops.explicit_attention import Attended, Gradients, Scoring

_IN_CACHE = 1 << 20  # scores
_MOST_BLOCKS = 8  # each adds its kernels to the recording


def _scores_at_once(q: Array, k: Array) -> int:
    return max(_IN_CACHE, q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2] // _MOST_BLOCKS)


@attention.attend.composite
def attend(q: Array, k: Array, v: Array, scoring: Scoring, out: Attended) -> None:
    explicit_attention.forward(q, k, v, scoring, out, _scores_at_once(q, k))


@attention.attend_backward.composite
def attend_backward(g: Array, q: Array, k: Array, v: Array, scoring: Scoring, kept: Attended, out: Gradients) -> None:
    explicit_attention.backward(g, q, k, v, scoring, out, _scores_at_once(q, k))
