"""The `data:` block, for conversations."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from fastnn.config.base import ConfigPath, NameOrPath
from fastnn.data.settings import SplitSettings
from fastnn.data.text.settings import TokenizedSettings


class ChatSettings(TokenizedSettings, SplitSettings):
    """Conversations in JSONL, JSON or Parquet: `messages`, ShareGPT, Alpaca, or `prompt` and `completion`."""

    opener: ClassVar[str] = "fastnn.data.chat.dataset:open_chat"

    type: Literal["chat"]
    path: ConfigPath
    """A file, a folder or a glob."""
    val_path: ConfigPath | None = None
    """Conversations for validation, in place of `val_fraction`."""
    test_path: ConfigPath | None = None
    """Conversations for `eval --split test`."""
    tokenizer: NameOrPath | None = None
    """`bpe`, `hf:OWNER/NAME`, or a folder with a tokenizer.json. Default: a published model's, else `bpe`."""
    template: NameOrPath | None = None
    """A Jinja file, or `plain` for "User:" and "Assistant:". Default: the tokenizer's own, and `plain` for `bpe`."""
    context: PositiveInt | None = None
    """Tokens in a row; longer conversations are cut. Default: the longest's, up to 4,096 and the model's context."""
    pack: bool | None = None
    """Put several conversations in a row, each blind to the others. Default: if the model can keep them apart."""
    train_on: Literal["answers", "all"] = "answers"
    """The tokens that the loss covers: the assistant's answers with their end-of-turn token, or every one."""
    encoding: str | None = None
    """The files' encoding. Default: UTF-8 or UTF-16, else Windows-1252."""
