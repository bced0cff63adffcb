"""From text to token ids and back."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.data import hub, stored
from fastnn.errors import UserError
from fastnn.optional import require

FILE = "tokenizer.json"
_KEY = ("data", "tokenizer")
_END_OF_TEXT = "<|endoftext|>"
_PIECE = 1 << 16  # characters; a long text is encoded in pieces, on all cores


class Tokenizer(ABC):
    size: int
    end_of_text: int | None = None

    @abstractmethod
    def encode_array(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON values from which, with `files`, `load` makes this again."""

    def files(self) -> dict[str, bytes]:
        return {}

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode_array(text) for text in texts]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id and that every device has."""
        return np.dtype(np.uint8 if self.size <= 256 else np.int32)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


class CharTokenizer(Tokenizer):
    """With `has_unknown`, one more id stands for every other character."""

    def __init__(self, characters: str, has_unknown: bool = False) -> None:
        self.characters, self.has_unknown, self.size = characters, has_unknown, len(characters) + has_unknown
        points = _code_points(characters)
        self._ids = np.full(int(points.max(initial=0)) + 2, len(characters), np.int32)
        self._ids[points] = np.arange(len(points))

    @classmethod
    def of(cls, texts: Iterable[str], has_unknown: bool = False) -> CharTokenizer:
        return cls("".join(sorted(set().union(*texts))), has_unknown)

    def encode_array(self, text: str) -> np.ndarray:
        ids = self._ids.take(_code_points(text), mode="clip")
        if ids.max(initial=0) >= self.size:
            character = text[int(ids.argmax())]
            raise UserError(
                f"the character {character!r} (U+{ord(character):04X}) is not in the model's vocabulary, "
                f"which has only those of its training text: {self.characters[:200]!r}"
            )
        return ids.astype(self.dtype)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.characters[each] if each < len(self.characters) else "\ufffd" for each in ids)

    def describe(self) -> dict[str, Any]:
        return {"type": "char", "characters": self.characters, "has_unknown": self.has_unknown}


class ByteTokenizer(Tokenizer):
    size = 256

    def encode_array(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(each) if each < 256 else 0xFF for each in ids).decode(errors="replace")

    def describe(self) -> dict[str, Any]:
        return {"type": "byte"}


class NumberTokenizer(Tokenizer):
    """For shards whose tokenizer is unknown: the text is the ids themselves."""

    def __init__(self, size: int) -> None:
        self.size = size

    def encode_array(self, text: str) -> np.ndarray:
        if not all(word.isdecimal() and int(word) < self.size for word in text.split()):
            raise UserError(
                f"this model was trained without data.tokenizer, so its text is token ids below {self.size}, "
                f"such as '0 1 2', and not {text!r}"
            )
        return np.array([int(word) for word in text.split()], self.dtype)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(f" {each}" for each in ids)

    def describe(self) -> dict[str, Any]:
        return {"type": "numbers", "size": self.size}


def tokenizers_library(feature: str) -> Any:
    library = require("tokenizers", feature)
    if not library.__version__.startswith("0."):  # 1.0 has another interface, and cannot train
        raise UserError(f'{feature} cannot use tokenizers {library.__version__}: run `pip install "tokenizers<1"`')
    return library


class SubwordTokenizer(Tokenizer):
    """One of the `tokenizers` library, trained here or published."""

    def __init__(self, definition: bytes, end_of_text: int | None, origin: Path | str) -> None:
        library = tokenizers_library("a `bpe` or published tokenizer")
        try:
            self.inner = library.Tokenizer.from_buffer(definition)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{origin} is not a tokenizer that the tokenizers library reads: {error}", _KEY) from error
        self.inner.no_truncation()
        self.inner.no_padding()
        self.definition, self.end_of_text = definition, end_of_text
        self.size = max(self.inner.get_vocab().values()) + 1

    @classmethod
    def trained(cls, texts: Iterable[str], size: int) -> SubwordTokenizer:
        library = tokenizers_library("the `bpe` tokenizer")
        inner = library.Tokenizer(library.models.BPE())
        inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = library.decoders.ByteLevel()
        alphabet = library.pre_tokenizers.ByteLevel.alphabet()
        trainer = library.trainers.BpeTrainer(
            vocab_size=size, special_tokens=[_END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
        )
        inner.train_from_iterator((piece for text in texts for piece in _pieces(text)), trainer)
        return cls(inner.to_str().encode(), inner.token_to_id(_END_OF_TEXT), "bpe")

    @classmethod
    def published(cls, folder: Path) -> SubwordTokenizer:
        if not (folder / FILE).is_file():
            raise UserError(f"{folder} has no {FILE}: save one there with `save_pretrained` of transformers", _KEY)
        tokenizer = cls((folder / FILE).read_bytes(), None, folder / FILE)
        ends = [_END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>"]
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file() and (end := json.loads((folder / name).read_bytes()).get("eos_token")):
                ends.insert(0, end["content"] if isinstance(end, dict) else end)
        tokenizer.end_of_text = next((n for n in map(tokenizer.inner.token_to_id, ends) if n is not None), None)
        return tokenizer

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        arrays = []
        for start in range(0, len(texts), 128):  # an encoding takes far more memory than its ids
            batch = self.inner.encode_batch_fast(list(texts[start : start + 128]), add_special_tokens=False)
            arrays += [np.array(encoding.ids, self.dtype) for encoding in batch]
        return arrays

    def encode_array(self, text: str) -> np.ndarray:
        pieces = _pieces(text)
        if len(pieces) > 1:  # some tokenizers mark the start of a text, so theirs cannot be cut
            left, right = pieces[0][-64:], pieces[1][:64]
            *apart, together = self.encode_each([left, right, left + right])
            pieces = pieces if np.array_equal(np.concatenate(apart), together) else [text]
        return np.concatenate(self.encode_each(pieces))

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode([int(each) for each in ids], skip_special_tokens=False)

    def describe(self) -> dict[str, Any]:
        return {"type": "subword", "end_of_text": self.end_of_text}

    def files(self) -> dict[str, bytes]:
        return {FILE: self.definition}


def _pieces(text: str) -> list[str]:
    """Cut before a single space between two letters, which no subword spans."""
    pieces, start, cut = [], 0, _PIECE
    while (cut := text.find(" ", cut)) >= 0:
        if text[cut - 1].isalpha() and text[cut + 1 : cut + 2].isalpha():
            pieces.append(text[start:cut])
            start, cut = cut, cut + _PIECE
        else:
            cut += 1
    return [*pieces, text[start:]]


def load(folder: Path, values: dict[str, Any]) -> Tokenizer:
    if values["type"] == "char":
        return CharTokenizer(values["characters"], values["has_unknown"])
    if values["type"] == "subword":
        if not (folder / FILE).is_file():
            raise UserError(f"{folder} has no {FILE}: copy the whole checkpoint folder")
        return SubwordTokenizer((folder / FILE).read_bytes(), values["end_of_text"], folder / FILE)
    return ByteTokenizer() if values["type"] == "byte" else NumberTokenizer(values["size"])


def named(name: str) -> Tokenizer:
    """A tokenizer that needs no training."""
    if name == "byte":
        return ByteTokenizer()
    if not name.startswith("hf:") and not Path(name).expanduser().is_dir():
        raise UserError(
            f"unknown tokenizer {name!r}: use byte, hf:OWNER/NAME, a folder with a {FILE} or, on text, char or bpe",
            _KEY,
        )
    folder = hub.resolve(name, [FILE, "tokenizer_config.json", "special_tokens_map.json"], _KEY)
    if (folder / stored.NAME).is_file() and "tokenizer" in (values := stored.read(folder)[1]):
        return load(folder, values["tokenizer"])
    return SubwordTokenizer.published(folder)


def chosen_name(configured: str | None, published: str | None) -> str | None:
    """The config's tokenizer, else the published model's."""
    if published and configured in ("char", "byte", "bpe"):
        raise UserError(
            f"the pretrained model knows the tokens of {published}, not `{configured}` ones: remove data.tokenizer",
            _KEY,
        )
    return configured or published
