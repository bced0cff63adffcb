"""Drawing tokens on the device, which goes on to the next without waiting for the host."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from fastnn import nn
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, Formula
from fastnn.core.backend import Array
from fastnn.data.base import Question
from fastnn.data.text.tokenizers import Tokenizer
from fastnn.errors import RunError
from fastnn.generation.decoder import Decoder
from fastnn.ops.clock import read_step_row
from fastnn.ops.sampling import NOT_FINITE, Sampling, choose_tokens
from fastnn.step.options import Compute

_DRAWS = 256  # random numbers sent to the device at once
_AHEAD = 2  # steps that a GPU is given before the host reads a token
_AN_ID = Formula(lambda token: np.maximum(token, 0))


def diverged() -> RunError:
    return RunError("the model's logits are not finite: its weights have diverged, or it needs precision fp32")


class Sampler:
    """Ids from `vocabulary` on only pad the model's table: none is drawn."""

    def __init__(self, decoder: Decoder, sampling: Sampling, vocabulary: int) -> None:
        self.decoder, self.sampling, self.backend = decoder, sampling, decoder.backend
        self._seen = self.backend.empty((decoder.rows, vocabulary), dtypes.boolean)
        self._tokens = self.backend.empty((decoder.rows,), dtypes.int64)
        self._draws = self.backend.empty((_DRAWS,), dtypes.float64)
        self._clock = self.backend.empty((2,), dtypes.int64)  # its second word is the step
        self._cached_step = decoder.replayable(lambda: self._choose(decoder.cached_step()))

    def steps(self, prompts: Sequence[Sequence[int]], count: int, seed: int = 0) -> Iterator[list[int]]:
        """`count` times, the next token of every row. All rows get the same random numbers: those of each alone."""
        decoder, generator = self.decoder, np.random.default_rng(seed)
        self._start(prompts)
        cached, ahead = decoder.room, _AHEAD * (self.backend.device != "cpu")
        unread: collections.deque[Callable[[], np.ndarray]] = collections.deque()
        for step in range(count):
            if step % _DRAWS == 0:
                self.backend.write(self._draws, generator.random(_DRAWS))
            if step < cached:
                self._cached_step()
            else:
                self._choose(decoder.logits())
            unread.append(self.backend.download_later(self._tokens))
            # The first token goes out before the second step, which is captured. A window is made on the host.
            while len(unread) > (ahead if 0 < step < min(cached, count) - 1 else 0):
                if NOT_FINITE in (tokens := unread.popleft()().tolist()):
                    raise diverged()
                decoder.extend(tokens)
                yield tokens

    def tokens(self, prompt: Sequence[int], count: int, seed: int = 0, stop: Collection[int] = ()) -> Iterator[int]:
        """Up to `count` tokens of one text, ending before any of `stop`."""
        return itertools.takewhile(
            lambda token: token not in stop, (row[0] for row in self.steps([prompt], count, seed))
        )

    def _start(self, prompts: Sequence[Sequence[int]]) -> None:
        seen = np.zeros(self._seen.shape, bool)
        for marks, prompt in zip(seen, prompts, strict=True):
            marks[list(prompt)] = True
        self.backend.write(self._seen, seen)
        self.backend.write(self._clock, np.zeros(2, np.int64))
        self.decoder.start(prompts)
        self.decoder.feed_last_tokens()

    def _choose(self, logits: Array) -> None:
        draw = self._draws[0, ...]
        if self.sampling.temperature:
            draw = read_step_row(self._draws, self._clock, arrays.empty_like(draw))
            arrays.store(Destination(self._clock[1:], add=True), 1)
        tokens = choose_tokens(logits, self.sampling, draw, Destination(self._seen[:, : logits.shape[1]]))
        arrays.assign(self._tokens, tokens)
        arrays.pointwise(_AN_ID, tokens[:, None], out=self.decoder.ids)


class TextSampler:
    """Samples from a model that is being trained. The decode step is recorded once, and reads the weights in place."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, context: int, compute: Compute) -> None:
        self.model, self.tokenizer, self.context, self.compute = model, tokenizer, context, compute
        self._samplers: dict[tuple[int, float], Sampler] = {}

    def sample(self, tokens: int = 200, seed: int = 0, prompt: str | None = None, temperature: float = 0.8) -> str:
        """The prompt and what follows."""
        ids = self.tokenizer.encode(prompt)[-max(1, self.context // 2) :] if prompt else []
        start = self.tokenizer.frame[0] or ([] if ids else [self.tokenizer.end_of_text or 0])
        return self.tokenizer.decode(ids + self._following(start + ids, tokens, seed, temperature))

    def answer(self, question: Question, tokens: int, seed: int, temperature: float) -> str:
        ids = question.ids[-max(1, self.context * 3 // 4) :]
        answer = self._following(ids, tokens, seed, temperature, question.stop)
        return f"{question.text}\n\n{self.tokenizer.decode(answer)}"

    def _following(
        self, prompt: list[int], tokens: int, seed: int, temperature: float, stop: Collection[int] = ()
    ) -> list[int]:
        """Cut to fit the context, past which each token costs a whole window."""
        prompt = prompt[-self.context :]
        key = longest, _ = min(self.context, len(prompt) + tokens), temperature
        if key not in self._samplers:
            decoder = Decoder(self.model, self.context, longest, self.compute)
            self._samplers[key] = Sampler(decoder, Sampling(temperature=temperature), self.tokenizer.size)
        return list(self._samplers[key].tokens(prompt, min(tokens, self.context + 1 - len(prompt)), seed, stop))
