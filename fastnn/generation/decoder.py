"""A language model's next-token logits, one token at a time, with each step replayed as a graph."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from fastnn import nn
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.backend import Array
from fastnn.core.modes import using
from fastnn.core.tensor import Tensor
from fastnn.generation.cache import KVCache, Prefill
from fastnn.step.compile import Compiled
from fastnn.step.options import Compute
from fastnn.zoo.architectures.causal import CausalTransformer
from fastnn.zoo.shapes import evaluating

_SHORT = 2048  # up to here, planning a fused attention kernel takes longer than it saves


class Decoder:
    """Continues `rows` texts side by side, each of at most `longest` tokens.

    The model sees a text's last `context` tokens. While the texts fit, a transformer uses a KV cache. After
    that every position shifts with each token, so the whole window is run again, as it always is for other models.
    """

    def __init__(
        self, model: nn.Module, context: int, longest: int, compute: Compute, rows: int = 1, cache: bool = True
    ) -> None:
        self.model, self.compute, self.rows = model, compute, rows
        weight = next(model.parameters())
        self.backend, self.length, self.cache = weight.backend, context, None
        # A GPU sums a lone row in another order than one of several, so a cached step gives it an idle neighbour.
        self._run_rows = rows if self.backend.device == "cpu" else max(rows, 2)
        if isinstance(model, CausalTransformer):
            self.length = min(context, arrays.round_up(longest, 8))  # 8 keeps the rows of scores aligned
            if cache:
                dtype = compute.half or weight.dtype
                self.cache = KVCache(self.backend, model.kv_shape, self._run_rows, self.length, dtype)
        self._fed = self.backend.upload(np.zeros((self._run_rows, 1), np.int64))
        self.ids = self._fed[:rows]  # the tokens of the next cached step
        self.texts: list[list[int]] = []

    def start(self, prompts: Sequence[Sequence[int]]) -> None:
        """Begin each row with its prompt. Each is read by itself, so that it gets the bits that it would alone."""
        self.texts = [list(prompt) for prompt in prompts]
        if not self.cache or not self.room:
            return
        end = 0
        for prompt, alike in itertools.groupby(self.texts):
            start, end = end, end + len(list(alike))
            if known := prompt[:-1]:
                ids, places = (self._tensor([each]) for each in (known, range(len(known))))
                with self._computing(len(known)):
                    self._transformer.hidden(ids, Prefill(self.cache, slice(start, end), places), places)
        positions = [len(text) - 1 for text in self.texts] + [0] * (self._run_rows - self.rows)
        self.backend.write(self.cache.positions.array, np.array(positions)[:, None])

    @property
    def room(self) -> int:
        """How many more steps the cache can serve."""
        return max(0, self.length + 1 - max(map(len, self.texts))) if self.cache else 0

    def extend(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> None:
        """Add a token to each row. With `parents`, each row first becomes a copy of the row named for it."""
        if parents is not None and list(parents) != list(range(self.rows)):
            self.texts = [self.texts[parent].copy() for parent in parents]
            if self.cache and self.room > 1:
                self.cache.reorder(self._tensor(parents).array, max(map(len, self.texts)))
        for text, token in zip(self.texts, tokens, strict=True):
            text.append(int(token))

    def logits(self) -> Array:
        """The (rows, vocabulary) logits of the next tokens, on the device."""
        if not self.room:
            return self._window_step()
        self.feed_last_tokens()
        return self._replayed_step()

    def feed_last_tokens(self) -> None:
        self.backend.write(self.ids, np.array([text[-1:] for text in self.texts]))

    def cached_step(self) -> Array:
        """On the device alone: the logits after `ids`, whose keys and values join the cache."""
        assert self.cache
        with self._computing(1), using(rounds_every_op=True):  # what is fused may differ with the number of rows
            (logits,) = self._one_token(Tensor(self._fed))
        arrays.store(Destination(self.cache.positions.array, add=True), 1)
        return logits.array[: self.rows, 0]

    def replayable(self, work: Callable[[], None]) -> Callable[[], None]:
        return self.backend.replayable(work) if self.compute.replay else work

    @cached_property
    def _one_token(self) -> Compiled:
        model, cache = self._transformer, self.cache
        assert cache
        return Compiled(lambda ids: model.lm_head(model.hidden(ids, cache, cache.positions)), self.compute.fusion)

    @property
    def _transformer(self) -> CausalTransformer:
        assert isinstance(self.model, CausalTransformer)
        return self.model

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return Tensor(self.backend.upload(np.array(values, np.int64)))

    @contextmanager
    def _computing(self, tokens: int) -> Iterator[None]:
        explicit = self.compute.explicit_attention or tokens <= _SHORT
        with evaluating(self.model), self.compute.active(), using(grad_enabled=False, explicit_attention=explicit):
            yield

    def _returning(self, logits: Callable[[], Array], vocabulary: int, replay: bool = True) -> Callable[[], Array]:
        result = self.backend.empty((self.rows, vocabulary), dtypes.accumulator(next(self.model.parameters()).dtype))

        def work() -> None:
            arrays.assign(result, logits())

        launch = self.replayable(work) if replay else work

        def run() -> Array:
            launch()
            return result

        return run

    @cached_property
    def _replayed_step(self) -> Callable[[], Array]:
        return self._returning(self.cached_step, self._transformer.lm_head.out_features)

    @cached_property
    def _window_step(self) -> Callable[[], Array]:
        ids, last = self._tensor([[0] * self.length] * self.rows), self._tensor([0] * self.rows)
        row_starts = self._tensor(range(0, self.rows * self.length, self.length))

        def at_last(ids: Tensor, last: Tensor) -> Tensor:
            if isinstance(self.model, CausalTransformer):
                return self.model.lm_head(self.model.hidden(ids).flatten(0, 1).index_select(0, row_starts + last))
            return self.model(ids).flatten(0, 1).index_select(0, row_starts + last)

        compiled = Compiled(at_last, self.compute.fusion)

        def logits() -> Array:
            with self._computing(self.length):
                return compiled(ids, last)[0].array

        with self._computing(self.length):
            program = compiled.record(ids, last)
        vocabulary = (program.outputs[0] if program else logits()).shape[-1]
        run = self._returning(logits, vocabulary, replay=program is not None)

        def step() -> Array:
            windows = [text[-self.length :] for text in self.texts]  # a causal model cannot see what pads them
            self.backend.write(ids.array, np.array([each + [0] * (self.length - len(each)) for each in windows]))
            self.backend.write(last.array, np.array([len(each) - 1 for each in windows]))
            return run()

        return step
