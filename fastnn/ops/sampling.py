"""Choosing each next token from a language model's logits."""

from dataclasses import dataclass

import numpy as np

from fastnn.core.arrays import Destination
from fastnn.core.backend import Kernel

NOT_FINITE = -1  # in place of a token


@dataclass(frozen=True)
class Sampling:
    """The rules apply in the order of the fields, as in transformers."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0

    def probabilities(self, logits: np.ndarray, seen: np.ndarray) -> np.ndarray:
        scores = penalized(logits, seen, self.repetition_penalty)
        if self.temperature == 0:
            return (np.arange(len(scores)) == scores.argmax()).astype(np.float64)
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / self.temperature)
        if self.top_k is not None and self.top_k < len(weights):
            weights[scores < np.partition(scores, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            # Tokens this unlikely cannot add up to what top_p leaves out, so they need no sorting.
            total = weights.sum()
            likely = np.flatnonzero(weights >= min(1.0, (1 - self.top_p) * total / len(weights)))
            ranked = likely[np.argsort(-weights[likely], kind="stable")]
            kept = ranked[: np.searchsorted(np.cumsum(weights[ranked]), self.top_p * total) + 1]
            weights[weights < weights[kept[-1]]] = 0
        return weights / weights.sum()


def penalized(scores: np.ndarray, seen: np.ndarray, penalty: float) -> np.ndarray:
    """A float64 copy of `scores`, in which the tokens that `seen` indexes are less likely."""
    scores = scores.astype(np.float64)
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    return scores


@Kernel
def choose_tokens(
    logits: np.ndarray, sampling: Sampling, draw: np.ndarray, seen: Destination[np.ndarray]
) -> np.ndarray:
    """For each row, the token at which the running sum of the probabilities passes `draw`, a number from 0 to 1.

    `seen` has a boolean for each row and each token that may be chosen. The choice is marked in it.
    """
    tokens = np.full(len(logits), NOT_FINITE, np.int64)
    for row, marks in enumerate(seen.array):
        scores = logits[row, : len(marks)]
        if np.isfinite(scores.max()):
            bounds = np.cumsum(sampling.probabilities(scores, marks))
            tokens[row] = np.searchsorted(bounds, draw.item() * bounds[-1], side="right")
            marks[tokens[row]] = True
    return tokens
