"""A tokenizer, with what came beside it, as files that transformers loads."""

import json
import logging
from collections.abc import Mapping

from fastnn.data.text.companions import SPECIAL_TOKENS, TEMPLATE, TOKENIZER_CONFIG, Companions
from fastnn.data.text.tokenizers import FILE, ByteTokenizer, CharTokenizer, SubwordTokenizer, tokenizers_library
from fastnn.trainer.source import Trained

logger = logging.getLogger("fastnn")

_UNKNOWN = "<unk>"


def json_file(values: Mapping[str, object]) -> bytes:
    return json.dumps(values, indent=2, sort_keys=True).encode()


def tokenizer_files(trained: Trained, context: int) -> dict[str, bytes]:
    """A fine-tuned model's are the original's, byte for byte where they need no more."""
    tokenizer, pad_id = trained.preprocessor.tokenizer, trained.info.pad_id
    settings: dict[str, object] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(tokenizer, CharTokenizer | ByteTokenizer):
        return {FILE: _without_merges(tokenizer), TOKENIZER_CONFIG: json_file(settings)}
    if not isinstance(tokenizer, SubwordTokenizer):
        if tokenizer is not None:
            logger.warning("The model was trained on bare token ids, so the folder has no tokenizer.")
        return {}
    beside, files = tokenizer.companions or Companions(), tokenizer.files()
    if trained.settings.pretrained and TOKENIZER_CONFIG in files:
        settings = beside.settings(TOKENIZER_CONFIG)
    else:  # the class that its own config names, or leaves to the model's type, may not be this model's
        settings |= beside.special_tokens
        if tokenizer.end_of_text is not None:
            settings["eos_token"] = tokenizer.inner.id_to_token(tokenizer.end_of_text)
        if template := beside.chat_templates.get("default"):
            files[TEMPLATE] = template.encode()
        files.pop(SPECIAL_TOKENS, None)
    if pad_id is not None and pad_id < tokenizer.size and "pad_token" not in beside.special_tokens:
        settings["pad_token"] = tokenizer.inner.id_to_token(pad_id)
    return files if settings == beside.settings(TOKENIZER_CONFIG) else files | {TOKENIZER_CONFIG: json_file(settings)}


def _without_merges(tokenizer: CharTokenizer | ByteTokenizer) -> bytes:
    """Characters or bytes, as a BPE that never joins two."""
    library = tokenizers_library("export --format hf")
    if isinstance(tokenizer, CharTokenizer):
        symbols = [*tokenizer.characters, *[_UNKNOWN] * tokenizer.has_unknown]
    else:
        symbols = _byte_symbols()
    # An unknown token that is not in the vocabulary makes a strange character an error; with none it is dropped.
    inner = library.Tokenizer(library.models.BPE({each: n for n, each in enumerate(symbols)}, [], unk_token=_UNKNOWN))
    inner.decoder = library.decoders.Fuse()
    if isinstance(tokenizer, ByteTokenizer):
        inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = library.decoders.ByteLevel()
    return inner.to_str().encode()


def _byte_symbols() -> list[str]:
    """How byte-level tokenizers spell each byte: as itself if that is visible, else as a character from U+0100 on."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256)]
