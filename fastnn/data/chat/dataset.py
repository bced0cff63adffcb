"""`data.type: chat`."""

import datetime
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fastnn.core.arrays import round_up
from fastnn.core.backend import Backend
from fastnn.data import cache, paths, splits, stored
from fastnn.data.base import Batches, DataInfo, ModelNeeds, Preprocessor, Question, Shard, Split
from fastnn.data.chat import packing
from fastnn.data.chat.conversations import Conversation, asked, conversation_of
from fastnn.data.chat.packing import Tokenized
from fastnn.data.chat.settings import ChatSettings
from fastnn.data.chat.template import ChatTemplate, with_template
from fastnn.data.order import Order, Shuffled, whole_batches_in
from fastnn.data.resident import RowBatches, SampleDataset, Samples
from fastnn.data.tables.records import read_records
from fastnn.data.text import pieces, tokenizers
from fastnn.data.text.preprocessor import TextPreprocessor, chosen_context
from fastnn.errors import Key, UserError

logger = logging.getLogger("fastnn")

_LONGEST_DEFAULT = 4096
_PLACES_NAMED = 3

Placed = list[tuple[str, Conversation]]


class ChatDataset(SampleDataset):
    """A sample is a row, of one conversation or several."""

    preprocessor: TextPreprocessor

    def __init__(
        self,
        parts: Mapping[Split, list[Tokenized]],
        preprocessor: TextPreprocessor,
        pack: bool,
        source: Path,
        example: Conversation,
    ) -> None:
        self.parts, self.preprocessor, self.pack, self.source = parts, preprocessor, pack, source
        self.example = example
        self.context, size = preprocessor.context or 0, preprocessor.tokenizer.size
        self.info = DataInfo("language_model", "tokens", (self.context,), size, size)
        self.rows = {split: self._rows_of(part) for split, part in parts.items()}
        self.sizes = {split: len(rows) for split, rows in self.rows.items()}
        self.names = {split: [parts[split][row[0]].place for row in rows] for split, rows in self.rows.items()}
        arrays = (array for each in (*parts["train"], *parts["val"]) for array in (each.ids, each.trained))
        self.fingerprint = cache.fingerprint(str(len(parts["train"])), *arrays)

    def _rows_of(self, part: Sequence[Tokenized]) -> packing.Rows:
        if self.pack:
            return packing.packed([len(each.ids) for each in part], self.context)
        return [[number] for number in range(len(part))]

    def _samples(self, split: Split, rows: packing.Rows) -> Samples:
        return packing.as_samples(self.parts[split], rows, self.context, self.pack)

    def steps_per_epoch(self, batch_size: int) -> int:
        return whole_batches_in(min(round_up(self.sizes["train"], batch_size), len(self.parts["train"])), batch_size)

    def train_batches(self, backend: Backend, batch_size: int, seed: int, shard: Shard) -> Batches:
        rows = packing.spread(self.rows["train"], batch_size)
        return RowBatches(backend, self._samples("train", rows), Shuffled(len(rows), batch_size, seed, shard))

    def batches(self, backend: Backend, order: Order, split: Split) -> Batches:
        return RowBatches(backend, self._samples(split, self.rows[split]).with_padding(), order)

    def count(self, split: Split, sample_ids: np.ndarray) -> int:
        return sum(len(self.rows[split][row]) for row in sample_ids.tolist())

    def summary(self) -> str:
        train = self.parts["train"]
        tokens, trained = sum(len(each.ids) for each in train), sum(int(each.trained.sum()) for each in train)
        filled = tokens / (self.sizes["train"] * self.context)
        return (
            f"{len(train):,} training and {len(self.parts['val']):,} validation conversations; the loss covers "
            f"{trained:,} of {tokens:,} training tokens, which fill {filled:.0%} of their rows of {self.context:,}"
        )

    def question(self, text: str | None) -> Question:
        first = next(iter(self.example.answers), None) or None
        conversation = asked(text) if text else self.example._replace(messages=self.example.messages[:first])
        template = ChatTemplate(self.preprocessor.tokenizer)
        return Question(str(conversation.messages[-1]["content"]), template.prompt_ids(conversation), template.stop_ids)

    def show(self, count: int) -> Iterator[str]:
        decode = self.preprocessor.tokenizer.decode
        for place, ids, trained in self.parts["train"][:count]:
            runs = [list(run) for _, run in itertools.groupby(range(len(ids)), trained.__getitem__)]
            text = "".join(f"⟦{decode(ids[run])}⟧" if trained[run[0]] else decode(ids[run]) for run in runs)
            yield f"{place}: {len(ids):,} tokens, of which the {trained.sum():,} in ⟦ ⟧ are trained on\n{text.rstrip()}"


def open_chat(settings: ChatSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> ChatDataset:
    known = stored.expected(fitted, TextPreprocessor)
    read = _read_splits(settings, seed)
    tokenizer = _tokenizer(settings, needs, known, read["train"])
    date = datetime.date.fromisoformat(known.chat_date) if known and known.chat_date else datetime.date.today()
    template = ChatTemplate(tokenizer, date)
    if template.end_of_turn is None:
        logger.warning("The chat template puts no special token after an answer, so generation will not stop there.")
    parts = {split: _tokenized(part, template, settings.train_on == "all") for split, part in read.items()}

    longest = max(len(each.ids) for part in parts.values() for each in part)
    if settings.context:
        context = chosen_context(settings.context, needs)
    elif known and known.chat_date:
        context = chosen_context(known.context, needs)
    else:
        context = min(round_up(longest, 64), _LONGEST_DEFAULT, needs.context or _LONGEST_DEFAULT)
    if settings.pack and not needs.packs:
        raise UserError("this model cannot keep the conversations of a row apart: set it to false", ("data", "pack"))
    parts = {split: _cut(part, context, split) for split, part in parts.items()}
    preprocessor = TextPreprocessor(tokenizer, context, chat_date=date.isoformat())
    return ChatDataset(
        parts, preprocessor, needs.packs and settings.pack is not False, settings.path, read["val"][0][1]
    )


def _read_splits(settings: ChatSettings, seed: int) -> dict[Split, Placed]:
    found = _read(settings.path, settings, ("data", "path"))
    parts: dict[Split, Placed] = {}
    if settings.val_path and settings.val_fraction != 1:
        splits.refuse_folds(settings, settings.val_path)
        parts["train"], parts["val"] = found, _read(settings.val_path, settings, ("data", "val_path"))
    elif len(found) == 1 and settings.val_fraction != 1:
        raise UserError(f"{settings.path} has one conversation, so none can be held out: give more, or data.val_path")
    else:
        train, val = splits.split(settings, seed, np.zeros(len(found), int))
        parts["train"], parts["val"] = [found[number] for number in train], [found[number] for number in val]
    if settings.test_path:
        parts["test"] = _read(settings.test_path, settings, ("data", "test_path"))
    return parts


@contextmanager
def _at(place: str, key: Key = ("data", "path")) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}" if place else str(error), key) from None


def _read(source: Path, settings: ChatSettings, key: Key) -> Placed:
    found = []
    with _at("", key):
        files = paths.matching(source)
        for file in files:
            if len(files) > 1 and not paths.holds_records(file):
                logger.warning("Skipping %s, which is not JSONL, JSON or Parquet.", file)
                continue
            for record in read_records(file, settings.encoding):
                with _at(record.place):
                    conversation = conversation_of(record.fields)
                    if not conversation.answers and settings.train_on == "answers":
                        raise UserError("the conversation has no answer of the assistant's to learn from")
                found.append((record.place, conversation))
    if not found:
        raise UserError(f"{source} holds no conversations", key)
    return found


def _tokenizer(
    settings: ChatSettings, needs: ModelNeeds, known: TextPreprocessor | None, train: Placed
) -> tokenizers.SubwordTokenizer:
    template = settings.template
    if known:
        tokenizer = known.tokenizer
    elif earlier := tokenizers.inherited(settings.tokenizer, needs.earlier, settings.allow_other_tokenizer):
        tokenizer = earlier
    elif (name := tokenizers.chosen_name(settings.tokenizer, needs.tokenizer, settings.allow_other_tokenizer)) in (
        None,
        "bpe",
    ):
        texts = (f"{str(each['role']).title()}:\n{each['content']}" for _, found in train for each in found.messages)
        tokenizer, template = tokenizers.SubwordTokenizer.trained(texts, settings.vocab_size), template or "plain"
    else:
        tokenizer = tokenizers.named("byte" if name == "char" else str(name))
    if not isinstance(tokenizer, tokenizers.SubwordTokenizer):
        raise UserError("a chat needs a token to end a turn with: use `bpe` or a published one", ("data", "tokenizer"))
    is_stored = known and known.chat_date and template != "plain" and not Path(template or "").is_file()
    return tokenizer if template is None or is_stored else with_template(tokenizer, template)


def _tokenized(part: Placed, template: ChatTemplate, train_on_all: bool) -> list[Tokenized]:
    def rendered() -> Iterator[str]:
        for place, conversation in part:
            with _at(place):
                yield template.render(conversation)

    results: list[Tokenized] = []
    for texts in pieces.batches(rendered()):
        for text, (ids, offsets) in zip(texts, template.tokenizer.encode_with_offsets(texts), strict=True):
            (place, conversation), trained = part[len(results)], np.full(len(ids), train_on_all)
            with _at(place):
                for start, end in () if train_on_all else template.answer_spans(conversation, text):
                    trained |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
            trained[:1] = False  # nothing comes before it to predict it from
            results.append(Tokenized(place, ids, trained))
    return results


def _cut(part: list[Tokenized], context: int, split: Split) -> list[Tokenized]:
    """Those with nothing left to learn are left out."""
    fitting = [Tokenized(place, ids[:context], trained[:context]) for place, ids, trained in part]
    kept, lost = [each for each in fitting if each.trained.any()], [each for each in fitting if not each.trained.any()]
    name, needed = (
        {"train": "training", "val": "validation"}.get(split, split),
        max((len(each.ids) for each in part), default=0),
    )
    if part and not kept:
        raise UserError(
            f"no {name} conversation has an answer within its first {context:,} tokens: the longest has {needed:,}",
            ("data", "context"),
        )
    if cut := [each for each in part if len(each.ids) > context]:
        logger.warning(
            "%d of %d %s conversations are over the context of %d tokens, and were cut (%s). The longest has %d.",
            *(len(cut), len(part), name, context, _places(cut), needed),
        )
    if lost:
        logger.warning(
            "%d of %d %s conversations lost their whole answer, and are left out (%s).",
            *(len(lost), len(part), name, _places(lost)),
        )
    return kept


def _places(conversations: Sequence[Tokenized]) -> str:
    return "; ".join(each.place for each in conversations[:_PLACES_NAMED]) + "; …" * (
        len(conversations) > _PLACES_NAMED
    )
