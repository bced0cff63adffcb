"""What a published model keeps beside its tokenizer.json: special tokens, chat template and generation settings."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastnn.errors import UserError

TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, GENERATION_CONFIG, MODEL_CONFIG = "chat_template.jinja", "generation_config.json", "config.json"
NAMES = (TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, GENERATION_CONFIG)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OF_THE_MODEL = (*TOKEN_IDS, "model_type", "max_position_embeddings")

Json = dict[str, Any]


@dataclass(frozen=True)
class Companions:
    """The files are kept byte for byte, so that an export has them as the original did."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    model: Json = field(default_factory=dict)  # the keys of config.json that our own settings do not hold

    @classmethod
    def published(cls, folder: Path) -> Companions:
        files = {name: (folder / name).read_bytes() for name in (*NAMES, MODEL_CONFIG) if (folder / name).is_file()}
        parsed = {name: _parsed(content, folder / name) for name, content in files.items() if name != TEMPLATE}
        files.pop(MODEL_CONFIG, None)
        return cls(files, {key: value for key, value in parsed.get(MODEL_CONFIG, {}).items() if key in _OF_THE_MODEL})

    @classmethod
    def load(cls, folder: Path, values: Json) -> Companions:
        if missing := [name for name in values["files"] if name not in NAMES or not (folder / name).is_file()]:
            raise UserError(f"{folder} has no {missing[0]}: copy the whole checkpoint folder")
        return cls({name: (folder / name).read_bytes() for name in values["files"]}, values["model"])

    def describe(self) -> Json:
        return {"files": list(self.files), "model": self.model}

    def settings(self, name: str) -> Json:
        return _parsed(self.files.get(name, b"{}"), name)

    @property
    def special_tokens(self) -> dict[str, str]:
        """By role: `bos_token`, `eos_token`, `pad_token` and so on."""
        given = [*self.settings(SPECIAL_TOKENS).items(), *self.settings(TOKENIZER_CONFIG).items()]
        texts = [(role, token.get("content") if isinstance(token, dict) else token) for role, token in given]
        return {role: text for role, text in texts if role.endswith("_token") and isinstance(text, str)}

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. A model with only one calls it `default`."""
        if TEMPLATE in self.files:
            return {"default": self.files[TEMPLATE].decode(errors="replace").replace("\r\n", "\n")}
        given = self.settings(TOKENIZER_CONFIG).get("chat_template") or []
        return {"default": given} if isinstance(given, str) else {each["name"]: each["template"] for each in given}

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which the model's publisher ends generation."""
        ids = self.settings(GENERATION_CONFIG).get("eos_token_id")
        ids = self.model.get("eos_token_id") if ids is None else ids
        return () if ids is None else tuple(ids) if isinstance(ids, list) else (ids,)

    def with_file(self, name: str, content: bytes) -> Companions:
        return Companions({**self.files, name: content}, self.model)


def _parsed(content: bytes, origin: Path | str) -> Json:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise UserError(f"{origin} does not hold a JSON object: {error}") from None
