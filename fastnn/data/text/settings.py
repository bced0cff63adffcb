"""The `data:` block, for text."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from fastnn.config.base import ConfigPath, NameOrPath
from fastnn.data.settings import DataType, Fraction


class TokenizedSettings(DataType):
    tokenizer: NameOrPath | None = None
    """`char`, `byte`, `bpe`, `hf:OWNER/NAME`, or a folder with a tokenizer.json. Default: a published model's."""
    allow_other_tokenizer: bool = False
    """Train a pretrained model with a tokenizer whose ids mean other tokens than its own did."""
    vocab_size: Annotated[int, Field(ge=258)] = 4096
    """How many tokens `bpe` learns, at most."""
    context: PositiveInt | None = None
    """Tokens in a sample. Default: the model's context."""


class TextSettings(TokenizedSettings):
    """Plain text, for a language model."""

    opener: ClassVar[str] = "fastnn.data.text.corpus:open_text"
    preprocessors: ClassVar[Mapping[str, str]] = {"text": "fastnn.data.text.preprocessor:TextPreprocessor"}

    type: Literal["text"]
    path: ConfigPath | None = None
    """A file, a folder or a glob."""
    field: str | None = None
    """For JSONL, JSON or Parquet: the field that holds each record's text. Each record is a document."""
    corpus: Literal["tiny_shakespeare"] | None = None
    """A published text, downloaded once and cached. `path` takes its place."""
    val_fraction: Fraction = 0.1
    """The share of the text, at its end, that is held out for validation. For `eval`, 1 is all."""
    encoding: str | None = None
    """The files' encoding. Default: UTF-8 or UTF-16, else Windows-1252."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.path is None and self.corpus is None:
            raise ValueError("text needs `path`: a file, a folder or a glob")
        return self


class TokensSettings(DataType):
    """Token ids in nanoGPT or llm.c `.bin` shards, which are read as needed."""

    opener: ClassVar[str] = "fastnn.data.text.shards:open_tokens"

    type: Literal["tokens"]
    path: ConfigPath
    """A folder, a file or a glob. Shards with `val` in their names are the validation set."""
    tokenizer: NameOrPath | None = None
    """What made the ids: `byte`, `hf:OWNER/NAME` or a folder. Default: a published model's, or one by the shards."""
    allow_other_tokenizer: bool = False
    """Train a pretrained model with a tokenizer whose ids mean other tokens than its own did."""
    vocab_size: PositiveInt | None = None
    """How many ids there are. Default: the tokenizer's number."""
    context: PositiveInt | None = None
    """Tokens in a sample. Default: the model's context."""
    dtype: Literal["uint16", "uint32"] | None = None
    """Of shards without a header. Default: uint16, or uint32 for more than 65,536 ids."""
    val_fraction: Fraction = 0.01
    """The share of the tokens, at their end, that is held out if no shard is named `val`. For `eval`, 1 is all."""
    val_tokens: PositiveInt | None = None
    """Evaluate on only the first so many validation tokens."""
