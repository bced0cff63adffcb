"""Text from a language model."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

from fastnn.errors import UserError
from fastnn.generation.beams import beam_search
from fastnn.generation.decoder import Decoder
from fastnn.generation.sampling import Sampling, sample_tokens
from fastnn.infer.source import Trained

logger = logging.getLogger("fastnn")

TEMPERATURE = 0.8
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def generate(
    trained: Trained,
    prompt: str,
    max_tokens: int = 200,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float = 1.0,
    beams: int = 1,
    seed: int = 0,
    stop_at_end_of_text: bool = True,
    cache: bool = True,
) -> Iterator[str]:
    """What follows `prompt`, in pieces as it is made. A temperature of 0 takes the likeliest token each time."""
    if trained.info.task != "language_model":
        raise UserError(f"this model does {trained.info.task}, and writes no text: use `fastnn predict`")
    sampling = Sampling(
        repetition_penalty, TEMPERATURE if temperature is None else temperature, top_k, 1.0 if top_p is None else top_p
    )
    _check(sampling, max_tokens, beams, seed)
    if beams > 1 and (temperature or top_k is not None or top_p is not None):
        raise UserError("beam search draws nothing at random: leave out temperature, top-k and top-p, or beams")
    tokenizer, context = trained.preprocessor.tokenizer, trained.info.input_shape[0]
    ids, vocabulary = _encoded(tokenizer, prompt, trained.end_of_text), min(tokenizer.size, trained.info.outputs)
    if max(ids) >= vocabulary:
        raise UserError(f"the prompt has the token {tokenizer.decode([max(ids)])!r}, which the model has no row for")
    if len(ids) > context:
        logger.warning("The prompt has %d tokens, and the model sees only the last %d.", len(ids), context)
    decoder = Decoder(trained.model, context, len(ids) + max_tokens, trained.compute, beams, cache)
    stop = trained.end_of_text if stop_at_end_of_text else ()
    if beams > 1:
        return pieces(tokenizer, ids, beam_search(decoder, ids, max_tokens, vocabulary, stop, repetition_penalty))
    return pieces(tokenizer, ids, sample_tokens(decoder, ids, max_tokens, sampling, vocabulary, seed, stop))


def _check(sampling: Sampling, max_tokens: int, beams: int, seed: int) -> None:
    rules = {
        "max-tokens must be 0 or more": max_tokens >= 0,
        "temperature must be 0 or more": 0 <= sampling.temperature < math.inf,
        "top-k must be 1 or more": sampling.top_k is None or sampling.top_k >= 1,
        "top-p must be above 0, and at most 1": 0 < sampling.top_p <= 1,
        "repetition-penalty must be above 0; 1 is none": 0 < sampling.repetition_penalty < math.inf,
        "beams must be from 1 to 1024": 1 <= beams <= 1024,
        "seed must be 0 or more": seed >= 0,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise UserError("; ".join(broken))


def _encoded(tokenizer: Any, prompt: str, end_of_text: tuple[int, ...]) -> list[int]:
    """With any start token that a published tokenizer adds. An empty prompt is the start of a document."""
    if hasattr(tokenizer, "inner"):
        try:
            ids = tokenizer.inner.encode(prompt).ids
        except TypeError:
            raise UserError("the prompt is not valid UTF-8") from None
    else:
        ids = tokenizer.encode(prompt)
    if not ids and not end_of_text:
        raise UserError("the prompt is empty, and this model has no token to start a text with: give it some text")
    return ids or list(end_of_text[:1])


def pieces(tokenizer: Any, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Each token's text. Tokens are decoded after those before them, since a space or a character may span several."""
    before = prompt[-2 * _LONGEST_CHARACTER :]
    waiting: list[int] = []

    def new_text() -> str:
        return tokenizer.decode(before + waiting)[len(tokenizer.decode(before)) :]

    for token in tokens:
        waiting.append(token)
        if (text := new_text()) and not text.endswith("\ufffd"):
            yield text
            before, waiting = waiting, []
    if text := new_text():
        yield text
