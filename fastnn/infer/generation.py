"""Text from a language model."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from fastnn.data.chat.conversations import Conversation, asked, conversation_of, with_system
from fastnn.data.text.tokenizers import Tokenizer
from fastnn.errors import UserError
from fastnn.generation.beams import beam_search
from fastnn.generation.decoder import Decoder
from fastnn.generation.sampling import Sampler
from fastnn.ops.sampling import Sampling
from fastnn.tasks import TASKS
from fastnn.trainer.source import Trained
from fastnn.zoo.architectures.causal import CausalTransformer

if TYPE_CHECKING:
    from fastnn.data.chat.template import ChatTemplate

logger = logging.getLogger("fastnn")

TEMPERATURE = 0.8
_MOST_ROWS = 32  # up to here, a GPU's matmuls give each row the bits that it gets alone
_MOST_CACHED = 1 << 15  # tokens in a batch's KV cache

Prompt: TypeAlias = str | Sequence[Mapping[str, object]] | Conversation  # text, or the messages so far


def generate(
    trained: Trained,
    prompt: Prompt,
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
    chat: bool = False,
    system: str | None = None,
) -> Iterator[str]:
    """What follows `prompt`, in pieces as it is made. A temperature of 0 takes the likeliest token each time.

    With `chat`, or for a list of messages, it is the assistant's answer.
    """
    choices = temperature, top_k, top_p, repetition_penalty, beams, seed
    return Generator(trained, max_tokens, *choices, stop_at_end_of_text, cache, chat, system).stream(prompt)


@dataclass(frozen=True)
class Generator:
    """`generate`'s settings, checked once, for any number of prompts."""

    trained: Trained
    max_tokens: int = 200
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    beams: int = 1
    seed: int = 0
    stop_at_end_of_text: bool = True
    cache: bool = True
    chat: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if not TASKS[self.trained.info.task].writes_text:
            raise UserError(f"this model does {self.trained.info.task}, and writes no text: use `fastnn predict`")
        _check(self._sampling, self.max_tokens, self.beams, self.seed)
        if self.beams > 1 and (self.temperature or self.top_k is not None or self.top_p is not None):
            raise UserError("beam search draws nothing at random: leave out temperature, top-k and top-p, or beams")
        if self.chat:
            self.template  # noqa: B018 - a model without one is refused at once

    def stream(self, prompt: Prompt) -> Iterator[str]:
        return self._stream(self._request(prompt))

    def texts(self, prompts: Iterable[Prompt]) -> Iterator[str]:
        """What follows each prompt, in order: the text that it gives alone, made side by side with others."""
        for batch in self._batches([self._request(prompt) for prompt in prompts]):
            yield from self._together(batch) if len(batch) > 1 else ["".join(self._stream(batch[0]))]

    @cached_property
    def template(self) -> "ChatTemplate":
        from fastnn.data.chat.template import ChatTemplate

        return ChatTemplate(self._tokenizer)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.trained.preprocessor.tokenizer

    @property
    def _sampling(self) -> Sampling:
        temperature = TEMPERATURE if self.temperature is None else self.temperature
        return Sampling(self.repetition_penalty, temperature, self.top_k, 1.0 if self.top_p is None else self.top_p)

    @property
    def _vocabulary(self) -> int:
        return min(self._tokenizer.size, self.trained.info.outputs)

    def _request(self, prompt: Prompt) -> "_Request":
        ends = self.trained.end_of_text
        if isinstance(prompt, str) and not self.chat:
            if self.system is not None:
                raise UserError("a system message is part of a chat: add --chat")
            ids = before = self._tokenizer.encode_prompt(prompt) or list(ends[:1])  # the start of a document
            if not ids:
                raise UserError("the prompt is empty, and this model has no token to start a text with: give some text")
        else:
            ids, before, ends = self._chat_ids(prompt), [], (*ends, *self.template.stop_ids)
        if max(ids) >= self._vocabulary:
            raise UserError(
                f"the prompt has the token {self._tokenizer.decode([max(ids)])!r}, which the model has no row for"
            )
        if len(ids) > self.trained.context:
            logger.warning(
                "The prompt has %d tokens, and the model sees only the last %d.", len(ids), self.trained.context
            )
        return _Request(ids, before, ends if self.stop_at_end_of_text else ())

    def _chat_ids(self, prompt: Prompt) -> list[int]:
        """A conversation that leaves the answer no room loses its oldest turns."""
        if not isinstance(prompt, Conversation):
            prompt = (
                asked(prompt) if isinstance(prompt, str) else conversation_of({"messages": list(map(dict, prompt))})
            )
        conversation, room = (
            with_system(prompt, self.system),
            self.trained.context - min(self.max_tokens, self.trained.context // 4),
        )
        messages = conversation.messages
        first, *later = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
        for start in (first, *later):
            ids = self.template.prompt_ids(conversation._replace(messages=messages[:first] + messages[start:]))
            if len(ids) <= room:
                break
        if start != first:
            logger.warning(
                "The conversation is over the model's context, so its %d oldest messages are left out.", start - first
            )
        return ids

    def _decoder(self, longest_prompt: int, rows: int) -> Decoder:
        trained, longest = self.trained, longest_prompt + self.max_tokens
        return Decoder(trained.model, self.trained.context, longest, trained.compute, rows, self.cache)

    def _stream(self, request: "_Request") -> Iterator[str]:
        ids, count, decoder = request.ids, self.max_tokens, self._decoder(len(request.ids), self.beams)
        tokens: Iterable[int]
        if self.beams > 1:
            tokens = beam_search(decoder, ids, count, self._vocabulary, request.stop, self.repetition_penalty)
        else:
            tokens = Sampler(decoder, self._sampling, self._vocabulary).tokens(ids, count, self.seed, request.stop)
        return pieces(self._tokenizer, request.before, tokens)

    def _batches(self, requests: Sequence["_Request"]) -> Iterator[list["_Request"]]:
        """One that may outgrow the KV cache goes alone."""
        shared = self.beams == 1 and self.cache and isinstance(self.trained.model, CausalTransformer)
        batch: list[_Request] = []
        for request in requests:
            longest, rows = max(len(each.ids) for each in (*batch, request)) + self.max_tokens, len(batch) + 1
            if batch and not (
                shared and longest <= self.trained.context and rows <= min(_MOST_ROWS, _MOST_CACHED // longest)
            ):
                yield batch
                batch = []
            batch.append(request)
        if batch:
            yield batch

    def _together(self, batch: Sequence["_Request"]) -> list[str]:
        prompts = [request.ids for request in batch]
        sampler = Sampler(self._decoder(max(map(len, prompts)), len(batch)), self._sampling, self._vocabulary)
        written: list[list[int]] = [[] for _ in batch]
        going = list(range(len(batch)))
        for tokens in sampler.steps(prompts, self.max_tokens, self.seed):
            if not (going := [row for row in going if tokens[row] not in batch[row].stop]):
                break
            for row in going:
                written[row].append(tokens[row])
        return ["".join(pieces(self._tokenizer, each.before, new)) for each, new in zip(batch, written, strict=True)]


@dataclass(frozen=True)
class _Request:
    ids: list[int]
    before: list[int]  # the tokens whose text the new text goes on from
    stop: tuple[int, ...]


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


def pieces(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Each token's text. Tokens are decoded after those before them, since a space or a character may span several."""
    before: list[int] = prompt
    waiting: list[int] = []

    def new_text() -> str:
        known, whole = tokenizer.decode(before), tokenizer.decode(before + waiting)
        return whole[len(known) :] if whole.startswith(known) else tokenizer.decode(waiting)

    for token in tokens:
        waiting.append(token)
        if not tokenizer.is_byte(token) and (text := new_text()) and not text.endswith("\ufffd"):
            yield text
            before, waiting = waiting, []
    if text := new_text():
        yield text
