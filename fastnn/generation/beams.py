"""Beam search, scored and ended as in transformers."""

from collections.abc import Collection

import numpy as np

from fastnn.generation.decoder import Decoder
from fastnn.generation.sampling import diverged
from fastnn.ops.sampling import penalized


def beam_search(
    decoder: Decoder, prompt: list[int], count: int, vocabulary: int, stop: Collection[int], repetition_penalty: float
) -> list[int]:
    """The continuation with the best log-probability per token, of those that `decoder.rows` beams find."""
    beams = decoder.rows
    scores = np.where(np.arange(beams) == 0, 0.0, -np.inf)  # the beams start alike, so only one may branch
    finished: list[tuple[float, list[int]]] = []
    decoder.start([prompt] * beams)
    for length in range(1, count + 1):
        logits = decoder.backend.download(decoder.logits())[:, :vocabulary].astype(np.float64)
        rows = zip(_log_softmax(logits), np.array(decoder.texts), strict=True)
        totals = (scores[:, None] + [penalized(row, text, repetition_penalty) for row, text in rows]).ravel()
        wanted = min(beams * (1 + len(stop)), totals.size)  # enough that `beams` of them go on
        candidates = np.sort(np.argpartition(-totals, wanted - 1)[:wanted])
        alive = []
        for rank, candidate in enumerate(candidates[np.argsort(-totals[candidates], kind="stable")].tolist()):
            parent, token = divmod(candidate, vocabulary)
            if token not in stop and length < count:
                alive.append(candidate)
            elif rank < beams:
                tokens = decoder.texts[parent][len(prompt) :] + ([] if token in stop else [token])
                finished.append((totals[candidate] / length, tokens))
        finished = sorted(finished, key=lambda each: -each[0])[:beams]
        if not alive or (len(finished) == beams and totals[alive[0]] / length <= finished[-1][0]):
            break
        chosen = np.resize(alive, beams)
        scores = np.where(np.arange(beams) < len(alive), totals[chosen], -np.inf)
        decoder.extend((chosen % vocabulary).tolist(), parents=(chosen // vocabulary).tolist())
    return finished[0][1] if finished else []


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(largest := logits.max(1, keepdims=True)).all():
        raise diverged()
    shifted = logits - largest
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
