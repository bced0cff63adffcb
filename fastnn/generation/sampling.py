"""Choosing each next token from a language model's logits."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnn import nn
from fastnn.errors import RunError
from fastnn.generation.decoder import Decoder
from fastnn.step.options import Compute


@dataclass(frozen=True)
class Sampling:
    """The rules apply in the order of the fields, as in transformers."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0

    def probabilities(self, logits: np.ndarray, text: np.ndarray) -> np.ndarray:
        scores = penalized(logits, text, self.repetition_penalty)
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
            weights = np.bincount(kept, weights[kept], len(weights))
        return weights / weights.sum()


def penalized(scores: np.ndarray, text: np.ndarray, penalty: float) -> np.ndarray:
    """A float64 copy of `scores`, in which the tokens of `text` are less likely."""
    scores = scores.astype(np.float64)
    if not np.isfinite(scores.max()):
        raise RunError("the model's logits are not finite: its weights have diverged, or it needs precision fp32")
    seen = scores[text]
    scores[text] = np.where(seen > 0, seen / penalty, seen * penalty)
    return scores


def sample_tokens(
    decoder: Decoder,
    prompt: list[int],
    count: int,
    sampling: Sampling,
    vocabulary: int,
    seed: int = 0,
    stop: Collection[int] = (),
) -> Iterator[int]:
    """Up to `count` tokens, ending before any of `stop`. Ids from `vocabulary` on only pad a table: none is drawn."""
    generator, token = np.random.default_rng(seed), None
    for _ in range(count):
        logits = decoder.start(prompt) if token is None else decoder.advance(np.array([token]))
        bounds = np.cumsum(sampling.probabilities(logits[0, :vocabulary], decoder.texts[0]))
        token = int(np.searchsorted(bounds, generator.random() * bounds[-1], side="right"))
        if token in stop:
            return
        yield token


class TextSampler:
    """Samples from a model that is being trained. The decode step is recorded once, and reads the weights in place."""

    def __init__(self, model: nn.Module, tokenizer: Any, context: int, compute: Compute) -> None:
        self.model, self.tokenizer, self.context, self.compute = model, tokenizer, context, compute
        self._decoders: dict[int, Decoder] = {}

    def sample(self, tokens: int = 200, seed: int = 0, prompt: str | None = None, temperature: float = 0.8) -> str:
        """The prompt and what follows. Both are cut to fit the context, past which each token costs a whole window."""
        ids = [int(token) for token in self.tokenizer.encode(prompt)] if prompt else []
        ids = ids[-max(1, self.context // 2) :] or [self.tokenizer.end_of_text or 0]
        longest = min(self.context, len(ids) + tokens)
        if longest not in self._decoders:
            self._decoders[longest] = Decoder(self.model, self.context, longest, self.compute)
        count, sampling = min(tokens, self.context + 1 - len(ids)), Sampling(temperature=temperature)
        new = list(sample_tokens(self._decoders[longest], ids, count, sampling, self.tokenizer.size, seed))
        return self.tokenizer.decode(ids + new if prompt else new)
