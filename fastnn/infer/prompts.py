"""Prompts from a file."""

from pathlib import Path
from typing import NamedTuple

from fastnn.data.charsets import read_text
from fastnn.data.chat.conversations import conversation_of
from fastnn.data.paths import holds_records
from fastnn.data.tables.records import Record, read_records
from fastnn.errors import UserError
from fastnn.infer.generation import Prompt


class Given(NamedTuple):
    prompt: Prompt
    shown: object  # the text, or the messages


def read_prompts(path: Path, chat: bool) -> list[Given]:
    """A prompt a line; or records, each with a `prompt` or with a conversation, whose last answer is left out."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    lines = [] if holds_records(path) else [line for line in read_text(path).split("\n") if line.strip()]
    if holds_records(path) or (lines and all(line.startswith('{"') for line in lines)):
        prompts = [_prompt_of(record, chat) for record in read_records(path)]
    else:
        prompts = [Given(line, line) for line in lines]
    if not prompts:
        raise UserError(f"{path} holds no prompts")
    return prompts


def _prompt_of(record: Record, chat: bool) -> Given:
    text = record.fields.get("prompt", record.fields.get("text"))
    if isinstance(text, str) and not (chat and record.fields.get("system")):
        return Given(text, text)
    try:
        conversation = conversation_of(record.fields)
    except UserError as error:
        raise UserError(f"{record.place}: {error}") from None
    if len(conversation.messages) > 1 and conversation.messages[-1]["role"] == "assistant":
        conversation.messages.pop()
    return Given(conversation, text if isinstance(text, str) else conversation.messages)
