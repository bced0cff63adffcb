"""`data.type: tokens`: a corpus of any size, of which only the next few batches are in memory."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data import cache, paths, stored, unpickled
from fastnn.data.base import (
    IGNORED,
    Batches,
    DataInfo,
    Dataset,
    ModelNeeds,
    Preprocessor,
    Shard,
    Split,
    ValidationBatches,
)
from fastnn.data.order import WINDOW, Drawn, InTurn, Order
from fastnn.data.prefetch import Job, Prefetcher
from fastnn.data.resident import Validation
from fastnn.data.text import tokenizers
from fastnn.data.text.dataset import TokenDataset, require_one_window
from fastnn.data.text.preprocessor import TextPreprocessor, chosen_context
from fastnn.data.text.settings import TokensSettings
from fastnn.data.text.shard_files import Span, open_span
from fastnn.errors import UserError
from fastnn.ops.clock import read_step_row

logger = logging.getLogger("fastnn")
_VALIDATION = {"val", "valid", "validation"}  # in a shard's name
_PATH = ("data", "path")
CHECKED_WHOLE = 1 << 26  # tokens; a larger corpus is probed at the start, and checked as it is read
_PROBES, _PROBE_TOKENS = 4, 1 << 14
_TOKENS_AT_ONCE = 1 << 17


class ShardBatches(Batches):
    """Sample numbers run through the spans in turn; within one, sample `n` starts at token `n * stride`."""

    def __init__(self, backend: Backend, spans: Sequence[Span], info: DataInfo, stride: int, order: Order) -> None:
        self._context = context = info.input_shape[0]
        self.specs, self.first_sample = (
            dict.fromkeys(("input", "target"), Spec((order.size, context), dtypes.int64)),
            order.first_sample,
        )
        self._backend, self._spans, self._stride, self._order = backend, spans, stride, order
        self._vocabulary = info.outputs
        self._bounds = np.cumsum(
            [0, *(_samples_in(span, context, stride, isinstance(order, InTurn)) for span in spans)]
        )
        self._steps = min(max(_TOKENS_AT_ONCE // (order.size * context), 1), WINDOW)
        self._table = backend.upload(np.zeros((self._steps, 2, order.size, context), dtypes.int64))
        self._loaded: int | None = None
        end = -(-order.steps // self._steps) if isinstance(order, InTurn) else None
        self._loader = Prefetcher(self._plan, 2, end, "Put the shards on a faster disk.")

    def _plan(self, group: int) -> tuple[np.ndarray, list[Job]]:
        ids = self._order.ids(group * self._steps, self._steps)
        table = np.empty(self._table.shape, dtypes.int64)

        def fill() -> None:
            table[:, 0], table[:, 1] = 0, IGNORED
            owners = np.searchsorted(self._bounds, ids, side="right") - 1
            for owner in np.unique(owners[owners < len(self._spans)]).tolist():  # the rest is padding
                steps, rows = np.nonzero(owners == owner)
                starts = (ids[steps, rows] - self._bounds[owner]) * self._stride
                span = self._spans[owner]
                windows = span.windows(starts, self._context + 1, self._vocabulary).astype(dtypes.int64)
                past_end = np.arange(1, self._context + 1) >= span.length - starts[:, None]
                table[steps, 0, rows], table[steps, 1, rows] = (
                    windows[:, :-1],
                    np.where(past_end, IGNORED, windows[:, 1:]),
                )

        return table, [fill]

    def prepare(self, step: int) -> None:
        if (group := step // self._steps) != self._loaded:
            self._backend.write(self._table, self._loader.get(group))
            self._loaded = group

    def batch(self, key: Array) -> dict[str, Tensor]:
        both = read_step_row(self._table, key, self._backend.empty(self._table.shape[1:], dtypes.int64))
        return {"input": Tensor(both[0]), "target": Tensor(both[1])}

    def close(self) -> None:
        self._loader.close()


def _samples_in(span: Span, context: int, stride: int, validation: bool) -> int:
    return max(0, -((1 - span.length) // stride) if validation else span.length - context)


class ShardedTokens(TokenDataset):
    """No window spans two shards."""

    def __init__(
        self, info: DataInfo, train: list[Span], val: list[Span], text: TextPreprocessor, fingerprint: str, source: Path
    ) -> None:
        targets = sum(max(0, span.length - 1) for span in val)
        longest = max((span.length for span in train), default=0)
        super().__init__(info, longest, targets, text, fingerprint)
        self._train, self._val, self.source = train, val, source
        self.sizes["train"] = sum(max(0, span.length - 1) // self.context for span in train)
        self.sizes["val"] = sum(_samples_in(span, self.context, self.context, True) for span in val)

    def train_batches(self, backend: Backend, batch_size: int, seed: int, shard: Shard) -> Batches:
        _require_training(self._train, self.context)
        starts = sum(_samples_in(span, self.context, 1, False) for span in self._train)
        return ShardBatches(backend, self._train, self.info, 1, Drawn(starts, batch_size, seed, shard))

    def eval_batches(self, split: Split, backend: Backend, batch_size: int, shard: Shard) -> ValidationBatches:
        order = InTurn(self.val_samples, batch_size, shard)
        return Validation(ShardBatches(backend, self._val, self.info, self.context, order), order)


def open_tokens(settings: TokensSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    files = paths.matching(settings.path)
    if not settings.path.is_file() and not (files := [file for file in files if file.suffix == ".bin"]):
        raise UserError(f"{settings.path} holds no .bin shards: `fastnn prepare` makes them from text", _PATH)
    known = stored.expected(fitted, TextPreprocessor)
    tokenizer = known.tokenizer if known else _tokenizer(settings, needs, files[0].parent)
    vocabulary = settings.vocab_size or (tokenizer.size if tokenizer else None)
    spans = [open_span(file, settings.dtype, vocabulary) for file in files]
    if vocabulary is None:
        logger.info("Reading every shard for the largest id. Set data.tokenizer or data.vocab_size to skip this.")
        vocabulary = 1 + max((int(block.max()) for span in spans for block in span.blocks()), default=0)
    if vocabulary > 1 << 24:
        raise UserError(f"a vocabulary of {vocabulary:,} is past the limit of {1 << 24:,}: see data.dtype", _PATH)

    train, val = _split(spans, settings.val_fraction)
    if settings.val_tokens:
        val = _first_targets(val, settings.val_tokens)
    context = chosen_context(settings.context, needs)
    if not known:
        _require_training(train, context)
    info = DataInfo("language_model", "tokens", (context,), vocabulary, vocabulary)
    text = TextPreprocessor(tokenizer or tokenizers.NumberTokenizer(vocabulary), context)
    fingerprint = cache.fingerprint(str(len(train)), *_checked_digests([*train, *val], vocabulary))
    dataset = ShardedTokens(info, train, val, text, fingerprint, settings.path)
    dataset.brings_validation = any(_words(span) & _VALIDATION for span in spans)
    return dataset


def _tokenizer(settings: TokensSettings, needs: ModelNeeds, folder: Path) -> tokenizers.Tokenizer | None:
    beside = None
    if (folder / stored.NAME).is_file() or (folder / tokenizers.FILE).is_file():
        beside = tokenizers.named(str(folder))
    elif (meta := folder / "meta.pkl").is_file():  # nanoGPT's, which maps ids to characters
        values = unpickled.after(unpickled.literals(meta.read_bytes(), str(meta)), "itos")
        pairs = enumerate(zip(values[::2], values[1::2], strict=False))
        found = itertools.takewhile(lambda each: each[0] == each[1][0] and len(str(each[1][1])) == 1, pairs)
        if characters := "".join(str(character) for _, (_, character) in found):
            beside = tokenizers.CharTokenizer(characters)
    name = tokenizers.chosen_name(settings.tokenizer, needs.tokenizer, settings.allow_other_tokenizer)
    earlier = tokenizers.inherited(settings.tokenizer, needs.earlier, settings.allow_other_tokenizer)
    tokenizer = tokenizers.named(name) if name else beside or earlier
    if beside and earlier and not settings.allow_other_tokenizer and not tokenizers.extends(beside, earlier):
        raise tokenizers.not_the_models("its earlier run", f"the shards in {folder}")
    if beside and needs.tokenizer and not settings.allow_other_tokenizer:
        tokenizers.require_the_models(beside, f"the shards in {folder}", needs.tokenizer)
    if beside and tokenizer and beside.size != tokenizer.size:
        raise UserError(
            f"the shards in {folder} were made with a tokenizer of {beside.size:,} tokens, not with {name}",
            ("data", "tokenizer"),
        )
    return tokenizer


def _words(span: Span) -> set[str]:
    return set(re.split("[^a-z]+", span.path.stem.lower()))


def _split(spans: list[Span], val_fraction: float) -> tuple[list[Span], list[Span]]:
    train = [span for span in spans if not _words(span) & {*_VALIDATION, "test"}]
    val = [span for span in spans if _words(span) & _VALIDATION]
    if not train or val_fraction == 1:  # for `eval`
        return [], val or spans
    held = 0 if val else max(1, round(sum(span.length for span in train) * val_fraction))
    while held and train:
        last = train.pop()
        if last.length > held:  # the token before the cut is also the input from which the next is predicted
            train.append(last.part(0, last.length - held))
            last = last.part(last.length - held - 1, held + 1)
        val.insert(0, last)
        held -= min(held, last.length)
    return train, val


def _require_training(spans: list[Span], context: int) -> None:
    if not spans:
        raise UserError("every shard is held out or named as validation or test data: none is left to train on", _PATH)
    require_one_window(max(span.length for span in spans), context)


def _first_targets(spans: list[Span], count: int) -> list[Span]:
    kept = []
    for span in spans:
        if count > 0 and span.length > 1:
            kept.append(span.part(0, count + 1))
            count -= span.length - 1
    return kept


def _checked_digests(spans: list[Span], vocabulary: int) -> list[str]:
    whole, digests = sum(span.length for span in spans) <= CHECKED_WHOLE, []
    for span in spans:
        digests.append(str(span.length))
        if whole or span.length <= _PROBES * _PROBE_TOKENS:
            digests += map(cache.fingerprint, span.blocks(vocabulary))
        else:
            starts = (span.length - _PROBE_TOKENS) * np.arange(_PROBES) // (_PROBES - 1)
            digests.append(cache.fingerprint(span.windows(starts, _PROBE_TOKENS, vocabulary)))
    return digests
