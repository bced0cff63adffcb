"""Where transformers 5 does not follow a tokenizer.json: the class that tokenizer_config.json names splits the text."""

import json

from fastnn.data.text.companions import TOKENIZER_CONFIG, Companions
from fastnn.files import JsonObject


def as_in_transformers(definition: bytes, beside: Companions) -> bytes:
    """The definition that gives transformers' ids."""
    settings = beside.settings(TOKENIZER_CONFIG)
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if kind not in ("GPT2Tokenizer", "LlamaTokenizer"):
        return definition
    values: JsonObject = json.loads(definition)
    steps = (values.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if kind == "GPT2Tokenizer" and [step["type"] for step in steps] == ["Digits", "ByteLevel"]:
        values["pre_tokenizer"] = steps[1]  # SmolLM's: this changes only the whitespace before a digit
    elif kind == "LlamaTokenizer" and values["model"].get("byte_fallback"):
        # Older files put a space after every special token too.
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        values["normalizer"] = None
        values["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        return definition
    return json.dumps(values).encode()
