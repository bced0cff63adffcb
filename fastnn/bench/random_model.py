"""A Llama of any shape with random weights, in a folder as its publisher would leave it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from fastnn.core import dtypes
from fastnn.core.modes import using
from fastnn.data.base import DataInfo
from fastnn.data.text.tokenizers import FILE, tokenizers_library
from fastnn.zoo.architectures.llama import LlamaSettings
from fastnn.zoo.published.export import to_transformers

_DRAWN = 10_000_019  # values; the weights repeat them, from a new place each
_SHARD_BYTES = 2 << 30


def save_random_llama(folder: Path, settings: LlamaSettings, vocabulary: int) -> None:
    """In bfloat16. Its tokenizer's words are the ids, written out."""
    info = DataInfo("language_model", "tokens", (settings.context,), vocabulary, vocabulary)
    with using(shapes_only=True):
        parameters = dict(settings.build(info).named_parameters())
    generator = np.random.default_rng(0)
    size = max(each.numel() for each in parameters.values())
    drawn = (0.02 * generator.standard_normal(min(_DRAWN, size), np.float32)).astype(dtypes.bfloat16)
    pool = np.resize(drawn, size + len(drawn))
    ours = {
        name: np.ones(each.shape, pool.dtype)
        if each.role == "norm"
        else pool[generator.integers(len(drawn)) :][: each.numel()].reshape(each.shape)
        for name, each in parameters.items()
    }
    config, weights = to_transformers(settings, ours, info, like="llama")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))

    shard_of = dict(zip(weights, np.cumsum([each.nbytes for each in weights.values()]) // _SHARD_BYTES, strict=True))
    files = {name: f"model-{shard:05}-of-{max(shard_of.values()):05}.safetensors" for name, shard in shard_of.items()}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    library = tokenizers_library("bench --chat")
    tokenizer = library.Tokenizer(library.models.WordLevel({str(each): each for each in range(vocabulary)}, "0"))
    tokenizer.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / FILE))


def random_text(tokens: int, vocabulary: int) -> str:
    return " ".join(map(str, np.random.default_rng(0).integers(vocabulary, size=tokens)))
