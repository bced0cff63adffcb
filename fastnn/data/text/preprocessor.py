"""How text becomes a language model's input."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fastnn.data import stored
from fastnn.data.base import ModelNeeds, Preprocessor
from fastnn.data.charsets import read_text
from fastnn.data.text import tokenizers
from fastnn.errors import UserError
from fastnn.files import JsonObject

DEFAULT_CONTEXT = 128


@dataclass
class TextPreprocessor(Preprocessor):
    tokenizer: tokenizers.Tokenizer = field()  # so that it does not inherit a default
    context: int | None = None
    class_names: Sequence[str] | None = None
    chat_date: str | None = None  # for a run on conversations: its first day, which some templates write into each

    @classmethod
    def load(cls, folder: Path, values: JsonObject) -> TextPreprocessor:
        tokenizer = tokenizers.load(folder, values["tokenizer"])
        return cls(tokenizer, values["context"], values.get("class_names"), values.get("chat_date"))

    @classmethod
    def published(cls, folder: Path, context: int | None, class_names: Sequence[str] | None) -> TextPreprocessor:
        return cls(tokenizers.named(str(folder)), context, class_names)

    def files(self) -> dict[str, bytes]:
        values = {"tokenizer": self.tokenizer.describe(), "context": self.context, "class_names": self.class_names}
        values |= {"chat_date": self.chat_date} if self.chat_date else {}
        return stored.files("text", **values) | self.tokenizer.files()

    def read(self, inputs: Sequence[str], batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
        """One text, or file of text, at a time, since nothing pads them. A long one keeps its end."""
        for text in inputs:
            ids = self.tokenizer.encode_array(read_text(Path(text)) if os.path.isfile(text) else text)
            if not len(ids):
                raise UserError("an empty text has no tokens to go on")
            before, after = self.tokenizer.frame
            room = max(1, self.context - len(before) - len(after)) if self.context else len(ids)
            yield [text], np.array([[*before, *ids[-room:], *after]], np.int64)


def chosen_context(configured: int | None, needs: ModelNeeds, default: int = DEFAULT_CONTEXT) -> int:
    if configured and needs.context and configured > needs.context:
        raise UserError(f"a context of {configured} is longer than the model's, {needs.context}", ("data", "context"))
    return configured or needs.context or default
