"""Pydantic's errors, in a config's own terms: the key, and the likely name or the allowed values."""

import re
from collections.abc import Mapping

from pydantic import ValidationError

from fastnn.config.annotations import accepts, all_keys, fields, help_texts, type_names
from fastnn.config.convert import Converter
from fastnn.config.nodes import dotted
from fastnn.config.problems import ConfigError, Problem, likely
from fastnn.config.scalars import spelling
from fastnn.errors import Key, UserError

_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "list": "a list, such as [a, b]",
    "tuple": "a list, such as [a, b]",
    "dict": "a block of `key: value` lines",
    "model": "a block of `key: value` lines",
}
# What other trainers call our keys.
_SYNONYMS = {
    "lr": ("learning_rate", "base_lr", "max_lr"),
    "steps": ("max_steps", "max_iters", "iterations", "iters", "num_steps"),
    "epochs": ("max_epochs", "num_epochs", "num_train_epochs"),
    "batch_size": ("batch", "bs"),
    "accumulate": ("gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum_steps"),
    "clip_norm": ("grad_clip", "clip_grad", "gradient_clip_val", "max_grad_norm"),
    "weight_decay": ("wd",),
    "warmup_steps": ("warmup", "warmup_iters"),
    "eval_every": ("eval_interval", "val_check_interval", "eval_steps"),
    "log_every": ("log_interval", "log_every_n_steps", "logging_steps"),
    "checkpoint_every": ("save_every", "save_steps"),
    "schedule": ("scheduler", "lr_scheduler", "sched"),
    "optimizer": ("optim", "opt"),
    "train": ("trainer", "training"),
    "data": ("dataset",),
    "path": ("root", "dir", "data_dir", "folder", "file"),
    "precision": ("dtype",),
    "type": ("name", "kind"),
}


def explain(error: ValidationError, data: object, schema: object, converter: Converter) -> list[Problem]:
    problems: list[Problem] = []
    expected: dict[Key, list[str]] = {}  # each member of a union has its own complaint
    inputs: dict[Key, object] = {}
    missing: list[Key] = []
    misspelled: set[Key] = set()
    for detail in error.errors(include_url=False):
        kind, value, cause = detail["type"], detail["input"], detail.get("ctx", {}).get("error")
        location = detail["loc"]
        key = (*_key(location[:-1], data), location[-1]) if kind == "missing" else _key(location, data)
        if kind == "missing":
            missing.append(key)
        elif kind == "union_tag_not_found" and isinstance(value, dict) and _types(key, converter):
            missing.append((*key, "type"))
        elif kind == "extra_forbidden":
            guess, message = _unknown_key(key, value, schema, converter)
            misspelled.add(guess)
            problems.append(Problem(key, message))
        elif isinstance(cause, ConfigError):
            problems += [inner._replace(key=_join(key, inner.key)) for inner in cause.problems]
        elif isinstance(cause, Exception):
            problems.append(Problem(_join(key, cause.key if isinstance(cause, UserError) else ()), str(cause)))
        elif kind == "union_tag_invalid" and isinstance(value, dict) and (names := _types(key, converter)):
            problems.append(Problem((*key, "type"), _not_a_choice(value.get("type"), names)))
        elif wording := _expectation(kind, detail["msg"], detail.get("ctx", {})):
            expected.setdefault(key, []).append(wording)
            inputs[key] = value
        else:
            problems.append(Problem(key, detail["msg"][:1].lower() + detail["msg"][1:]))
    for key in missing:
        if key not in misspelled:
            problems.append(_missing(key, converter))
    keys = [problem.key for problem in problems] + list(expected)
    enclosing = {key[:length] for key in keys for length in range(len(key))} | {problem.key for problem in problems}
    for key, wordings in expected.items():
        if key not in enclosing:  # else another member of the union fitted better
            problems.append(Problem(key, _wrong_value(key, inputs[key], wordings, converter)))
    return list(dict.fromkeys(problems))


def _key(location: Key, data: object) -> Key:
    """Pydantic's location, without the names that it gives to the members of unions."""
    if not location:
        return ()
    part, rest = location[0], location[1:]
    if isinstance(data, Mapping) and part in data:
        through = (part, *_key(rest, data[part]))
        # A member may be named after a key of its own; the next part then tells which is meant.
        beside = _key(rest, data) if rest and rest[0] in data else ()
        return beside if len(beside) >= len(through) else through
    if isinstance(data, list) and isinstance(part, int) and part < len(data):
        return (part, *_key(rest, data[part]))
    return _key(rest, data)


def _join(block: Key, key: Key) -> Key:
    """A validator may name a key from its own block, or from the top."""
    return key if key[: len(block)] == block else (*block, *key)


def _types(key: Key, converter: Converter) -> list[object]:
    wanted = converter.accepted.get(key)
    return [name for block in wanted.blocks for name in type_names(block)] if wanted else []


def _missing(key: Key, converter: Converter) -> Problem:
    if isinstance(key[-1], int):
        return Problem(key[:-1], "has too few items")
    choices = _types(key[:-1], converter) if key[-1] == "type" else []
    block = converter.blocks.get(key[:-1])
    info = fields(block).get(key[-1]) if block else None
    if choices := choices or (accepts(info).choices if info else []):
        return Problem(key, f"is missing: give one of {', '.join(map(str, choices))}")
    about = help_texts(block).get(str(key[-1]), "").partition("\n")[0].rstrip(".") if block else ""
    return Problem(key, f"is missing ({about[:1].lower()}{about[1:]})" if about else "is missing")


def _unknown_key(key: Key, value: object, schema: object, converter: Converter) -> tuple[Key, str]:
    """The key that was probably meant, and the message."""
    parent, word = key[:-1], str(key[-1])
    block = converter.blocks.get(parent)
    names = list(fields(block)) if block else []
    if value is None and word.isdigit():
        return (), "unknown key; inside {braces} a comma ends a value, so write numbers as 0.5 and 10_000"
    if value is None and (joined := re.match(r"(\w+)\s*[:=]\s*(.+)", word)):
        return (*parent, joined[1]), f"unknown key; write `{joined[1]}: {joined[2]}`, with a colon and a space"
    if "." in word:
        outer, inner = word.split(".", 1)
        return (), f"unknown key; dots are for the command line, and a file nests: `{outer}: {{{inner}: ...}}`"
    same = {spelling(word), *(spelling(ours) for ours, theirs in _SYNONYMS.items() if word in theirs)}
    guess = next((name for name in names if spelling(name) in same), None)
    everywhere = list(dict.fromkeys(all_keys(schema)))
    if not guess:
        siblings = converter.accepted[parent].blocks if parent in converter.accepted else []
        owners = [str(name) for other in siblings if word in fields(other) for name in type_names(other)]
        if owners:
            return (), f"is not a key of this type, only of {', '.join(owners)}; this one takes {', '.join(names)}"
        if homes := [dotted(other) for other in everywhere if spelling(other[-1]) in same and other[:-1] != parent]:
            return (), f"unknown key here; did you mean {' or '.join(homes[:3])}?"
        guess = likely(word, names)
    if guess:
        return (*parent, guess), f"unknown key; did you mean {guess}?"
    if far := likely(word, [other[-1] for other in everywhere], cutoff=0.8):
        return (), f"unknown key; did you mean {dotted(next(other for other in everywhere if other[-1] == far))}?"
    return (), "unknown key" + (f"; the keys here are {', '.join(names)}" if names else "")


def _expectation(kind: str, message: str, context: Mapping[str, object]) -> str | None:
    if kind == "literal_error":
        return str(context["expected"]).replace("'", "")
    if kind in ("too_short", "too_long"):
        bound = "least" if kind == "too_short" else "most"
        return f"a list of at {bound} {context.get('min_length', context.get('max_length'))} item(s)"
    if kind.endswith(("_type", "_parsing", "_parsing_size", "_from_float")) or kind == "finite_number":
        return _KINDS.get(kind.partition("_")[0])
    if message.startswith("Input should be "):
        wording = message.removeprefix("Input should be ")
        return wording.replace("greater than or equal to", "at least").replace("less than or equal to", "at most")
    return None


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return "a block"
    text = "empty" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _not_a_choice(value: object, choices: list[object]) -> str:
    names = list(map(str, choices))
    guess = likely(str(value), names)
    return f"must be one of {', '.join(names)}, but is {_shown(value)}" + (f"; did you mean {guess}?" if guess else "")


def _wrong_value(key: Key, value: object, wordings: list[str], converter: Converter) -> str:
    wanted = converter.accepted.get(key)
    if wanted and wanted.choices and len(wordings) == 1:
        return _not_a_choice(value, wanted.choices)
    message = f"must be {' or '.join(dict.fromkeys(wordings))}, but is {_shown(value)}"
    if wanted and len(wanted.blocks) == 1 and "block" in message and not re.match(r"\w+\s*[:=]", str(value)):
        return f"{message}; its keys are {', '.join(fields(wanted.blocks[0]))}"
    if isinstance(value, str):
        if "number" in message and re.fullmatch(r"[-+]?\d[\d.]*[,'’ ][\d,.'’ eE-]+", value):
            return f"{message}; write numbers as 0.5 and 10_000"
        if "number" in message and value.endswith("%"):
            return f"{message}; write 10% as 0.1"
        if "block" in message and re.match(r"\w+\s*[:=]", value):
            return f"{message}; each key needs a colon and a space after it"
        if "#" in value:
            return f"{message}; a comment needs a space before its #"
        if "${" in value:
            return f"{message}; variables are not expanded"
        if wanted and (guess := likely(value, map(str, wanted.choices))):
            return f"{message}; did you mean {guess}?"
    elif wordings == ["text"] and isinstance(value, int | float):
        return f"{message}; put it in quotes"
    return message
