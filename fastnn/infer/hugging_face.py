"""GPT and Llama models as folders that transformers loads."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fastnn.data.text.tokenizers import FILE, ByteTokenizer, CharTokenizer, SubwordTokenizer, tokenizers_library
from fastnn.errors import RunError, UserError
from fastnn.files import atomic
from fastnn.infer.source import Trained
from fastnn.zoo.build import architecture_of
from fastnn.zoo.published.export import to_transformers

logger = logging.getLogger("fastnn")


def export_hf(trained: Trained, out: Path | str) -> None:
    out = Path(out)
    if trained.settings.name not in ("gpt", "llama"):
        kind = trained.settings.name or "not from the zoo"
        raise UserError(
            f"only gpt and llama models have a Hugging Face form, and this one is {kind}: use --format onnx"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists, and is not an empty folder: choose another --out")
    weights = {name: tensor.numpy() for name, tensor in trained.model.state_dict().items()}
    config, weights = to_transformers(architecture_of(trained.settings)[1], weights, trained.info)
    ends = list(trained.end_of_text)
    config |= {
        "bos_token_id": None,
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "dtype": "float32",
    }
    files = {"config.json": _json(config)} | _tokenizer_files(
        trained.preprocessor.tokenizer, trained.info.input_shape[0]
    )
    with atomic(out) as folder:
        folder.mkdir()
        for name, contents in files.items():
            (folder / name).write_bytes(contents)
        try:  # safetensors writes memory as it lies, whatever the strides say
            row_major = {name: np.ascontiguousarray(array) for name, array in weights.items()}
            save_file(row_major, folder / "model.safetensors", metadata={"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"cannot write {out}: {error}") from error
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # it makes its files private


def _json(values: dict[str, Any]) -> bytes:
    return json.dumps(values, indent=2, sort_keys=True).encode()


def _tokenizer_files(tokenizer: Any, context: int) -> dict[str, bytes]:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(tokenizer, SubwordTokenizer):
        definition = tokenizer.definition
        if tokenizer.end_of_text is not None:
            settings["eos_token"] = tokenizer.inner.id_to_token(tokenizer.end_of_text)
    elif isinstance(tokenizer, CharTokenizer | ByteTokenizer):
        definition = _without_merges(tokenizer)
    else:
        logger.warning("The model was trained on bare token ids, so the folder has no tokenizer.")
        return {}
    return {FILE: definition, "tokenizer_config.json": _json(settings)}


def _without_merges(tokenizer: CharTokenizer | ByteTokenizer) -> bytes:
    """Characters or bytes, as a BPE that never joins two."""
    library = tokenizers_library("export --format hf")
    symbols = tokenizer.characters if isinstance(tokenizer, CharTokenizer) else _byte_symbols()
    # An unknown token that is not in the vocabulary makes a strange character an error; with none it is dropped.
    inner = library.Tokenizer(library.models.BPE({each: n for n, each in enumerate(symbols)}, [], unk_token="<unk>"))
    inner.decoder = library.decoders.Fuse()
    if isinstance(tokenizer, ByteTokenizer):
        inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = library.decoders.ByteLevel()
    return inner.to_str().encode()


def _byte_symbols() -> str:
    """How byte-level tokenizers spell each byte: as itself if that is visible, else as a character from U+0100 on."""
    spare = iter(range(256, 512))
    return "".join(chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256))
