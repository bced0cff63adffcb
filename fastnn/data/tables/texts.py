"""A column of text, or a pair of them, as a model's input."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastnn.data.base import ModelNeeds
from fastnn.data.tables.settings import CsvSettings
from fastnn.data.tables.table import Table
from fastnn.data.text import tokenizers
from fastnn.data.text.preprocessor import chosen_context
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
TEXT = ("data", "text")


@dataclass(frozen=True)
class TextInput:
    """Token ids, padded on the right. A model finds the padding, and the second text of a pair, from the ids."""

    columns: Sequence[str]
    tokenizer: tokenizers.Tokenizer
    length: int  # of the training rows
    limit: int  # texts are cut here. It is over `length` for a pretrained model, which has learned further positions.
    pad_id: int
    separator_id: int | None = None

    @property
    def vocabulary(self) -> int:
        return max(self.tokenizer.size, self.pad_id + 1, (self.separator_id or 0) + 1)

    def texts(self, table: Table) -> list[list[str]]:
        return [table.texts(table.find(column, TEXT)) for column in self.columns]

    def ids(self, texts: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """From a list of texts for each column."""
        pairs = texts[1] if len(texts) > 1 else None
        if self.separator_id is None or self.separator_id < self.tokenizer.size:
            return [each.ids for each in self.tokenizer.encode_inputs(texts[0], pairs, self.limit)]
        return [
            np.insert(each.ids.astype(np.int32), np.count_nonzero(each.segments == 0), self.separator_id)
            for each in self.tokenizer.encode_inputs(texts[0], pairs, self.limit - 1)
        ]

    def padded(self, ids: Sequence[np.ndarray]) -> np.ndarray:
        length = max(self.length, min(self.limit, _rounded_up(max(map(len, ids)))))
        out = np.full((len(ids), length), self.pad_id, np.int32)
        for row, each in zip(out, ids, strict=True):
            row[: len(each)] = each
        if full := sum(len(each) == self.limit for each in ids):
            logger.info("%d of %d texts reach the limit of %d tokens, and are cut there.", full, len(ids), self.limit)
        return out


def _rounded_up(length: int) -> int:
    return -(-length // 8) * 8


def fitted(table: Table, train: np.ndarray, settings: CsvSettings, needs: ModelNeeds) -> tuple[TextInput, np.ndarray]:
    """The input as the rows `train` have it, and the ids of all rows."""
    columns = [table.find(name, TEXT) for name in settings.text_columns]
    texts = [table.texts(column) for column in columns]
    seen = [[column[row] for row in train.tolist()] for column in texts]
    for column, each in zip(columns, seen, strict=True):
        if not any(each):
            raise UserError(f"the column {column!r} of {table.path} is empty", TEXT)
    tokenizer = _tokenizer([text for each in seen for text in each], settings, needs)
    pad_id = next(each for each in (tokenizer.pad_id, tokenizer.end_of_text, tokenizer.size) if each is not None)
    context = chosen_context(settings.context, needs, default=512)
    separator_id = (
        pair_separator(tokenizer, pad_id, bool(needs.tokenizer or needs.earlier)) if len(columns) > 1 else None
    )
    text = TextInput(columns, tokenizer, context, context, pad_id, separator_id)
    ids = text.ids(texts)
    if not settings.context:
        longest = max(map(len, ids)) if needs.tokenizer else max(len(ids[row]) for row in train.tolist())
        text = replace(text, length=min(context, _rounded_up(longest)))
        if not needs.tokenizer and max(map(len, ids)) > text.length:
            ids = replace(text, limit=text.length).ids(texts)
    text = text if needs.tokenizer else replace(text, limit=text.length)
    return text, text.padded(ids)


def _tokenizer(texts: Sequence[str], settings: CsvSettings, needs: ModelNeeds) -> tokenizers.Tokenizer:
    if earlier := tokenizers.inherited(settings.tokenizer, needs.earlier, settings.allow_other_tokenizer):
        return earlier
    name = tokenizers.chosen_name(settings.tokenizer, needs.tokenizer, settings.allow_other_tokenizer) or "char"
    if name == "char":
        return tokenizers.CharTokenizer.of(texts, has_unknown=True)
    return tokenizers.SubwordTokenizer.trained(texts, settings.vocab_size) if name == "bpe" else tokenizers.named(name)


def pair_separator(tokenizer: tokenizers.Tokenizer, pad_id: int, is_pretrained: bool) -> int | None:
    """The token that ends a pair's first text, where the tokenizer gives the second another type.

    A tokenizer that puts nothing between the two gets one more id for it, unless the model has its vocabulary already.
    """
    (pair,), (empty,) = (tokenizer.encode_inputs([text], [text], 32) for text in ("a", ""))
    if not len(empty.ids):
        return None if is_pretrained else max(tokenizer.size, pad_id + 1)
    return int(pair.ids[pair.segments.argmax() - 1]) if pair.segments.any() else None
