"""A model's chat template, rendered as transformers renders it, and where the answers lie in the result."""

import datetime
import json
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fastnn.data.charsets import read_text
from fastnn.data.chat.conversations import Conversation, Message, asked
from fastnn.data.text import companions
from fastnn.data.text.tokenizers import SubwordTokenizer, Tokenizer
from fastnn.errors import UserError

KEY = ("data", "template")
_PLAIN = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_STAND_IN = "\U0010fffdanswer\U0010fffd"  # for an answer, to see where the template puts it


class _GenerationTag(Extension):
    """transformers' `{% generation %}`, which changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's interface

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: bool) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)  # type: ignore[arg-type]


def _compiled(source: str, date: datetime.date) -> Template:
    """Templates come with downloads, so they run in the sandbox."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=date.strftime)
    try:
        return environment.from_string(source)
    except TemplateError as error:
        line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise UserError(f"the chat template{line} is not Jinja: {error.message}", KEY) from None


def with_template(tokenizer: SubwordTokenizer, name: str) -> SubwordTokenizer:
    """The tokenizer, carrying the template `name` into checkpoints and exports."""
    if name != "plain" and not Path(name).is_file():
        raise UserError(f"{name} is not a file: give a Jinja file, or `plain`", KEY)
    if name == "plain" and tokenizer.end_of_text is None:
        raise UserError("`plain` ends an answer with the end-of-text token, and this tokenizer has none", KEY)
    source = _PLAIN if name == "plain" else read_text(Path(name))
    beside = (tokenizer.companions or companions.Companions()).with_file(companions.TEMPLATE, source.encode())
    return SubwordTokenizer(tokenizer.definition, tokenizer.end_of_text, name, beside)


class ChatTemplate:
    """`date` is today, for the templates that write it."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date | None = None) -> None:
        sources = tokenizer.companions.chat_templates if tokenizer.companions else {}
        if "default" not in sources or not isinstance(tokenizer, SubwordTokenizer) or not tokenizer.companions:
            raise UserError(
                "this model has no chat template. Use its instruction-tuned form, or fine-tune it on `chat` data with "
                "data.template set to `plain` or to a Jinja file",
                KEY,
            )
        self.tokenizer, self._tokens = tokenizer, tokenizer.companions.special_tokens
        if tokenizer.end_of_text is not None:
            self._tokens.setdefault("eos_token", tokenizer.inner.id_to_token(tokenizer.end_of_text))
        self._templates = {name: _compiled(text, date or datetime.date.today()) for name, text in sources.items()}

    def render(self, conversation: Conversation, prompting: bool = False) -> str:
        """With `prompting`, it ends where the assistant's next answer starts."""
        template = self._templates.get("tool_use" if conversation.tools else "default", self._templates["default"])
        values = {"messages": conversation.messages, "tools": conversation.tools, "documents": None}
        try:
            return template.render(values, add_generation_prompt=prompting, **self._tokens)
        except Exception as error:  # a template's expressions can raise anything
            raise UserError(f"the model's chat template refuses this conversation: {error}") from None

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        return self.tokenizer.encode(self.render(conversation, prompting=True))

    def answer_spans(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        """Where in `text` each answer lies, with its end-of-turn token.

        A template may trim, wrap or rewrite an answer, and may render a conversation's start differently as it grows.
        So each is found as what differs when it alone is replaced.
        """
        spans, end = [], 0
        for index in conversation.answers:
            messages = conversation.messages.copy()
            messages[index] = _answer(_STAND_IN)
            before, found, after = self.render(conversation._replace(messages=messages)).partition(_STAND_IN)
            if not found:
                raise UserError(f"the model's chat template leaves out message {index + 1}, which is an answer")
            start = _shared_start(before, text)
            # Whatever follows the opening is the model's to write, such as an empty block of reasoning.
            if self._opening and (opened := text.rfind(self._opening, end, start)) >= 0:
                start = opened + len(self._opening)
            end = max(start, len(text) - _shared_start(after[::-1], text[::-1]))
            end += len(self._ending) * text.startswith(self._ending, end)
            spans.append((start, end))
        return spans

    @cached_property
    def _opening(self) -> str:
        """What asks for an answer."""
        plain, prompting = (self.render(asked("?"), each) for each in (False, True))
        return prompting[_shared_start(plain, prompting) :]

    @cached_property
    def _ending(self) -> str:
        """What follows an answer, as far as the end-of-turn token."""
        after = self._after_an_answer
        token = "" if self.end_of_turn is None else self.tokenizer.inner.id_to_token(self.end_of_turn)
        return after[: after.index(token) + len(token)] if token else after

    @cached_property
    def _after_an_answer(self) -> str:
        return self.render(Conversation([*asked("?").messages, _answer(_STAND_IN)])).partition(_STAND_IN)[2]

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token after an answer."""
        added, after = self.tokenizer.inner.get_added_tokens_decoder(), self._after_an_answer
        places = {
            (after.find(each.content), -len(each.content)): n for n, each in added.items() if each.content.strip()
        }
        return next((places[place] for place in sorted(places) if place[0] >= 0), None)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return (*self.tokenizer.stop_ids, *(() if self.end_of_turn is None else (self.end_of_turn,)))


def _answer(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _shared_start(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    return next((place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(other))
