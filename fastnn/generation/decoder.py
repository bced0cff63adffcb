"""A language model's next-token logits, one token at a time, with each step replayed as a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.backend import Backend
from fastnn.core.modes import using
from fastnn.core.tensor import Tensor
from fastnn.ops.clock import write_step_row
from fastnn.step.compile import Compiled
from fastnn.step.options import Compute
from fastnn.zoo.architectures.causal import CausalTransformer, KVShape
from fastnn.zoo.shapes import evaluating

_SHORT = 2048  # up to here, planning a fused attention kernel takes longer than it saves


class KVCache:
    """Keys and values in buffers of fixed size, with the position on the device, so that every step is alike."""

    def __init__(self, backend: Backend, shape: KVShape, rows: int, length: int, dtype: dtypes.DType) -> None:
        self.backend, self.length = backend, length
        # Time is outermost in each layer, so that one token's keys are one row. Unused rows are masked, and
        # must still be finite.
        self.table = arrays.assign(backend.empty((shape.layers, 2, length, rows, *shape[1:]), dtype), 0)
        self.clock = backend.upload(np.zeros(2, np.int64))  # its second word is the position
        self.places = Tensor(backend.upload(np.arange(length, dtype=np.int64)))
        self.positions = self.places
        self.visible: Tensor | None = None

    def begin_prompt(self, tokens: int) -> None:
        self.positions, self.visible = self.places[:tokens], None

    def begin_step(self) -> None:
        self.positions = Tensor(self.clock[1:])
        self.visible = self.places <= self.positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        for part, new in enumerate((k, v)):
            rows, table = new.array.transpose(2, 0, 1, 3), self.table[layer, part]
            if self.visible is None:
                arrays.assign(table[: rows.shape[0]], rows)
            else:
                write_step_row(table, self.clock, arrays.contiguous(rows[0]))
        if self.visible is None:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, window=window)
        keys, values = (Tensor(self.table[layer, part].transpose(1, 2, 0, 3)) for part in (0, 1))
        visible = self.visible if window is None else self.visible & (self.positions - self.places < window)
        with using(explicit_attention=True):  # one query is two thin matrix products
            return F.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)

    def reorder(self, parents: np.ndarray, filled: int) -> None:
        used = self.table[:, :, :filled]
        arrays.assign(used, Tensor(used).index_select(3, Tensor(self.backend.upload(parents))).array)


class Decoder:
    """Continues `rows` texts side by side, each of at most `longest` tokens.

    The model sees a text's last `context` tokens. While the text fits, a transformer uses a KV cache. After
    that every position shifts with each token, so the whole window is run again, as it always is for other models.
    """

    def __init__(
        self, model: nn.Module, context: int, longest: int, compute: Compute, rows: int = 1, cache: bool = True
    ) -> None:
        self.model, self.compute, self.rows = model, compute, rows
        weight = next(model.parameters())
        self.backend, self.dtype = weight.backend, weight.dtype
        self.length, self.cache = context, None
        if isinstance(model, CausalTransformer):
            self.length = min(context, arrays.round_up(longest, 8))  # 8 keeps the rows of scores aligned
            if cache:
                self.cache = KVCache(self.backend, model.kv_shape, rows, self.length, compute.half or self.dtype)
        self.texts = np.zeros((rows, 0), np.int64)

    def start(self, prompt: list[int]) -> np.ndarray:
        """Begin every row with `prompt`. Returns the (rows, vocabulary) logits of the next token."""
        self.texts = np.tile(np.array(prompt, np.int64), (self.rows, 1))
        known = len(prompt) - 1
        if self.cache and known < self.length:
            if known:
                self.cache.begin_prompt(known)
                with evaluating(self.model), self._computing():
                    self._transformer.hidden(Tensor(self.backend.upload(self.texts[:, :-1].copy())), self.cache)
            self.backend.write(self.cache.clock, np.array([0, known], np.int64))
        return self._logits()

    def advance(self, tokens: np.ndarray, parents: np.ndarray | None = None) -> np.ndarray:
        """Add a token to each row. With `parents`, each row first becomes a copy of the row named for it."""
        filled = self.texts.shape[1]
        if parents is not None and (parents != np.arange(self.rows)).any():
            self.texts = self.texts[parents]
            if self.cache and filled < self.length:
                self.cache.reorder(parents, filled)
        self.texts = np.column_stack([self.texts, tokens])
        return self._logits()

    def _logits(self) -> np.ndarray:
        return self._cached_step() if self.cache and self.texts.shape[1] <= self.length else self._window_step()

    @property
    def _transformer(self) -> CausalTransformer:
        assert isinstance(self.model, CausalTransformer)
        return self.model

    @contextmanager
    def _computing(self) -> Iterator[None]:
        explicit = self.compute.explicit_attention or self.length <= _SHORT
        with self.compute.active(), using(grad_enabled=False, explicit_attention=explicit):
            yield

    def _replayed(self, logits: Callable[[], Tensor], vocabulary: int, replay: bool) -> Callable[[], np.ndarray]:
        result = self.backend.empty((self.rows, vocabulary), self.dtype)

        def work() -> None:
            with evaluating(self.model), self._computing():
                arrays.assign(result, logits().array[:, 0])

        launch = self.backend.replayable(work) if replay and self.compute.replay else work

        def run() -> np.ndarray:
            launch()
            return self.backend.download(result)

        return run

    @cached_property
    def _cached_step(self) -> Callable[[], np.ndarray]:
        model, cache = self._transformer, self.cache
        assert cache is not None
        ids = Tensor(self.backend.upload(np.zeros((self.rows, 1), np.int64)))

        def logits() -> Tensor:
            cache.begin_step()
            hidden = model.hidden(ids, cache)
            arrays.store(Destination(cache.clock[1:], add=True), 1)
            return model.lm_head(hidden)

        run = self._replayed(logits, model.lm_head.out_features, replay=True)

        def step() -> np.ndarray:
            self.backend.write(ids.array, self.texts[:, -1:].copy())
            return run()

        return step

    @cached_property
    def _window_step(self) -> Callable[[], np.ndarray]:
        ids = Tensor(self.backend.upload(np.zeros((self.rows, self.length), np.int64)))
        last = Tensor(self.backend.upload(np.zeros(1, np.int64)))

        def at_last(ids: Tensor, last: Tensor) -> Tensor:
            if isinstance(self.model, CausalTransformer):
                return self.model.lm_head(self.model.hidden(ids).index_select(1, last))
            return self.model(ids).index_select(1, last)

        compiled = Compiled(at_last, self.compute.fusion)
        with evaluating(self.model), self._computing():
            program = compiled.record(ids, last)
            vocabulary = (program.outputs if program else compiled(ids, last))[0].shape[-1]
        run = self._replayed(lambda: compiled(ids, last)[0], vocabulary, replay=program is not None)

        def step() -> np.ndarray:
            window = self.texts[:, -self.length :]  # what pads it comes later, so a causal model cannot see it
            self.backend.write(ids.array, np.pad(window, ((0, 0), (0, self.length - window.shape[1]))))
            self.backend.write(last.array, np.array([window.shape[1] - 1], np.int64))
            return run()

        return step
