"""From a record in any of the usual layouts to a list of messages."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from fastnn.errors import UserError

Message = dict[str, object]  # `role` and `content`, and any further keys that a template reads, such as `tool_calls`

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_LISTS = ("messages", "conversations", "conversation")
_LAYOUTS = "`messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`"


class Conversation(NamedTuple):
    messages: list[Message]
    answers: tuple[int, ...] = ()  # the messages to learn
    tools: list[object] | None = None


def asked(prompt: str, system: str | None = None) -> Conversation:
    return with_system(Conversation([{"role": "user", "content": prompt}]), system)


def with_system(conversation: Conversation, system: str | None) -> Conversation:
    """One that has a system message keeps its own."""
    if system is None or conversation.messages[0]["role"] == "system":
        return conversation
    messages: list[Message] = [{"role": "system", "content": system}, *conversation.messages]
    return Conversation(messages, tuple(index + 1 for index in conversation.answers), conversation.tools)


def conversation_of(record: Mapping[str, object]) -> Conversation:
    """Parquet gives every record the keys of all, so null counts as absent."""
    fields = {key: value for key, value in record.items() if value is not None}
    given: list[Message] = []  # what comes before the answers that count
    if key := next((key for key in _LISTS if key in fields), None):
        messages = _messages(fields[key], key)
    elif "instruction" in fields:
        parts = [_text(fields.get(key, ""), key) for key in ("instruction", "input", "context")]
        messages = [*_history(fields), {"role": "user", "content": "\n\n".join(filter(None, parts))}]
        messages += _turns(fields, "output" if "output" in fields else "response", "assistant")
    elif "prompt" in fields:
        given = _turns(fields, "prompt", "user")
        messages = given + _turns(fields, "completion" if "completion" in fields else "response", "assistant")
    else:
        has = ", ".join(f"`{key}`" for key in list(fields)[:10]) or "nothing"
        mend = ". For plain text, use data.type text with data.field" if "text" in fields else ""
        raise UserError(f"a record needs {_LAYOUTS}, and this one has {has}{mend}")
    if not messages:
        raise UserError("the conversation is empty")
    answers = tuple(
        index
        for index, message in enumerate(messages)
        if message.pop("weight", 1) != 0 and message["role"] == "assistant" and index >= len(given)
    )
    tools = _listed(fields["tools"], "tools") if fields.get("tools") else None
    return with_system(Conversation(messages, answers, tools), _text(fields.get("system", ""), "system") or None)


def _turns(fields: Mapping[str, object], key: str, role: str) -> list[Message]:
    if key not in fields:
        return []
    value = fields[key]
    return _messages(value, key) if isinstance(value, list) else [{"role": role, "content": _text(value, key)}]


def _history(fields: Mapping[str, object]) -> list[Message]:
    messages: list[Message] = []
    for pair in _listed(fields.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError("`history` must be a list of [question, answer] pairs")
        turns = zip(("user", "assistant"), pair, strict=True)
        messages += [{"role": role, "content": _text(text, "history")} for role, text in turns]
    return messages


def _listed(value: object, key: str) -> list[object]:
    """A table's cell holds a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise UserError(f"`{key}` is not JSON: {error}") from None
    if not isinstance(value, list):
        raise UserError(f"`{key}` must be a list, and is {_kind(value)}")
    return value


def _messages(value: object, key: str) -> list[Message]:
    return [_message(each, f"message {number} of `{key}`") for number, each in enumerate(_listed(value, key), 1)]


def _message(value: object, place: str) -> Message:
    if not isinstance(value, dict):
        raise UserError(f'{place} must be like {{"role": "user", "content": "..."}}, and is {_kind(value)}')
    message = {key: each for key, each in value.items() if each is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        has = "no `role`" if role is None else f"the role {role!r}"
        raise UserError(f"{place} has {has}: use system, user, assistant or tool")
    if content is None and not message.get("tool_calls"):
        raise UserError(f"{place} has no `content`")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise UserError(f"{place} has a part that is not text, such as an image")
        content = "".join(part["text"] for part in content)
    return message | {"role": known, "content": _text("" if content is None else content, place)}


def _text(value: object, place: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):  # an answer of 42, as a table exports it
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{place if ' ' in place else f'`{place}`'} must be text, and is {_kind(value)}")
    if not value.isascii() and value != value.encode(errors="replace").decode():
        raise UserError(f"{place} has half of a surrogate pair, which is no character")
    return value


def _kind(value: object) -> str:
    kinds: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
    return kinds.get(type(value), repr(value))
