"""From text to token ids and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fastnn.data import hub, stored
from fastnn.data.base import Preprocessor
from fastnn.data.text import companions, pieces
from fastnn.data.text.companions import Companions
from fastnn.data.text.conventions import as_in_transformers
from fastnn.errors import UserError
from fastnn.files import JsonObject
from fastnn.optional import require

FILE = "tokenizer.json"
WORD_PIECES = "vocab.txt"  # all that BERTs from before tokenizer.json have
FILES = (FILE, WORD_PIECES, *companions.NAMES, companions.MODEL_CONFIG)
_KEY = ("data", "tokenizer")
_END_OF_TEXT = "<|endoftext|>"


class Encoded(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray  # transformers' token_type_ids


class Tokenizer(ABC):
    size: int
    end_of_text: int | None = None
    pad_id: int | None = None
    companions: Companions | None = None  # of a published one

    @abstractmethod
    def encode_array(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def describe(self) -> JsonObject:
        """JSON values from which, with `files`, `load` makes this again."""

    def files(self) -> dict[str, bytes]:
        return {}

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode_array(text) for text in texts]

    def encode_inputs(self, texts: Sequence[str], pairs: Sequence[str] | None, length: int) -> list[Encoded]:
        """A classifier's inputs, with any special tokens. Of a pair that is over `length`, the longer is cut first."""
        firsts = self.encode_each(texts)
        seconds = [ids[:0] for ids in firsts] if pairs is None else self.encode_each(pairs)
        inputs = []
        for first, second in zip(firsts, seconds, strict=True):
            first = first[: max(length - len(second), length - length // 2)]
            second = second[: length - len(first)]
            inputs.append(Encoded(np.concatenate([first, second]), np.repeat([0, 1], [len(first), len(second)])))
        return inputs

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after every text."""
        return [], []

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end generation."""
        published = self.companions.stop_ids if self.companions else ()
        return published or (() if self.end_of_text is None else (self.end_of_text,))

    def encode_prompt(self, text: str) -> list[int]:
        return [*self.frame[0], *self.encode(text), *self.frame[1]]

    def is_byte(self, token: int) -> bool:
        """Whether it is a byte-fallback token. A run of those is decoded as one, or not at all."""
        return False

    @property
    def dtype(self) -> np.dtype:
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

    def describe(self) -> JsonObject:
        return {"type": "char", "characters": self.characters, "has_unknown": self.has_unknown}


class ByteTokenizer(Tokenizer):
    size = 256

    def encode_array(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(each) if each < 256 else 0xFF for each in ids).decode(errors="replace")

    def describe(self) -> JsonObject:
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

    def describe(self) -> JsonObject:
        return {"type": "numbers", "size": self.size}


def tokenizers_library(feature: str) -> ModuleType:
    library = require("tokenizers", feature)
    if not library.__version__.startswith("0."):  # 1.0 has another interface, and cannot train
        raise UserError(f'{feature} cannot use tokenizers {library.__version__}: run `pip install "tokenizers<1"`')
    return library


class SubwordTokenizer(Tokenizer):
    """One of the `tokenizers` library, trained here or published."""

    def __init__(
        self, definition: bytes, end_of_text: int | None, origin: Path | str, companions: Companions | None = None
    ) -> None:
        library = tokenizers_library("a `bpe` or published tokenizer")
        try:
            self.inner = library.Tokenizer.from_buffer(
                as_in_transformers(definition, companions) if companions else definition
            )
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{origin} is not a tokenizer that the tokenizers library reads: {error}", _KEY) from error
        padding = self.inner.padding or {}
        self.inner.no_truncation()
        self.inner.no_padding()
        self.definition, self.end_of_text, self.companions = definition, end_of_text, companions
        self.size = max(self.inner.get_vocab().values()) + 1
        if companions:
            pads = [companions.special_tokens.get("pad_token"), padding.get("pad_token"), "[PAD]", "<pad>"]
            known, in_config = self._first_known(pads), companions.model.get("pad_token_id")
            self.pad_id = in_config if known is None and in_config in range(self.size) else known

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
        inner.train_from_iterator(pieces.to_learn_from(texts, size), trainer)
        return cls(inner.to_str().encode(), inner.token_to_id(_END_OF_TEXT), "bpe")

    @classmethod
    def published(cls, folder: Path) -> SubwordTokenizer:
        if not has_published(folder):
            raise UserError(f"{folder} has no {FILE}: save one there with `save_pretrained` of transformers", _KEY)
        beside = Companions.published(folder)
        definition = (folder / FILE).read_bytes() if (folder / FILE).is_file() else _word_pieces(folder, beside)
        tokenizer = cls(definition, None, folder / FILE, beside)
        ends = [beside.special_tokens.get("eos_token"), _END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>"]
        tokenizer.end_of_text = tokenizer._first_known(ends)
        return tokenizer

    def _first_known(self, tokens: Iterable[str | None]) -> int | None:
        return next((each for each in map(self.inner.token_to_id, filter(None, tokens)) if each is not None), None)

    def _encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            encodings = self.inner.encode_batch_fast(list(texts), add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise UserError("the text is not valid Unicode") from None
        return [np.array(encoding.ids, self.dtype) for encoding in encodings]

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        return pieces.encode_each(self._encode_batch, texts)

    def encode_array(self, text: str) -> np.ndarray:
        return self.encode_each([text])[0]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and the (tokens, 2) places of the characters at which each token starts and ends."""
        processor, self.inner.post_processor = self.inner.post_processor, None  # it may trim spaces from the offsets
        try:
            encodings = self.inner.encode_batch(texts)
        finally:
            self.inner.post_processor = processor
        return [(np.array(each.ids, self.dtype), np.array(each.offsets).reshape(-1, 2)) for each in encodings]

    def encode_inputs(self, texts: Sequence[str], pairs: Sequence[str] | None, length: int) -> list[Encoded]:
        if self.companions is None:
            return super().encode_inputs(texts, pairs, length)
        if length <= (special := self.inner.num_special_tokens_to_add(pairs is not None)):
            raise UserError(f"a context of {length} has no room beside {special} special tokens", ("data", "context"))
        inputs: list[Encoded] = []
        self.inner.enable_truncation(length)
        try:
            for firsts in pieces.batches(texts):
                seconds = None if pairs is None else pairs[len(inputs) : len(inputs) + len(firsts)]
                given = firsts if seconds is None else list(zip(firsts, seconds, strict=True))
                for encoding in self.inner.encode_batch_fast(given):
                    inputs.append(Encoded(np.array(encoding.ids, self.dtype), np.array(encoding.type_ids, np.uint8)))
        finally:
            self.inner.no_truncation()
        return inputs

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """Checkpoints from before companions were kept were trained without one, and go on so."""
        return self._own_frame() if self.companions else ([], [])

    def _own_frame(self) -> tuple[list[int], list[int]]:
        framed = self.inner.encode(self.inner.id_to_token(self.size - 1) or "a")
        inside = [place for place, text in enumerate(framed.sequence_ids) if text is not None]
        return (framed.ids[: inside[0]], framed.ids[inside[-1] + 1 :]) if inside else (framed.ids, [])

    def encode_prompt(self, text: str) -> list[int]:
        before, after = self._own_frame()
        return [*before, *self.encode(text), *after]

    def is_byte(self, token: int) -> bool:
        return (self.inner.id_to_token(token) or "").startswith("<0x")

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode([int(each) for each in ids], skip_special_tokens=False)

    def describe(self) -> JsonObject:
        beside = {"companions": self.companions.describe()} if self.companions else {}
        return {"type": "subword", "end_of_text": self.end_of_text, **beside}

    def files(self) -> dict[str, bytes]:
        return {FILE: self.definition, **(self.companions.files if self.companions else {})}


def load(folder: Path, values: JsonObject) -> Tokenizer:
    if values["type"] == "char":
        return CharTokenizer(values["characters"], values["has_unknown"])
    if values["type"] == "subword":
        if not (folder / FILE).is_file():
            raise UserError(f"{folder} has no {FILE}: copy the whole checkpoint folder")
        beside = Companions.load(folder, values["companions"]) if "companions" in values else None
        return SubwordTokenizer((folder / FILE).read_bytes(), values["end_of_text"], folder / FILE, beside)
    return ByteTokenizer() if values["type"] == "byte" else NumberTokenizer(values["size"])


def has_published(folder: Path) -> bool:
    return (folder / FILE).is_file() or (folder / WORD_PIECES).is_file()


def _word_pieces(folder: Path, beside: Companions) -> bytes:
    """BERT's tokenizer, as tokenizer.json would hold it."""
    library, settings = tokenizers_library(WORD_PIECES), beside.settings(companions.TOKENIZER_CONFIG)
    kind = settings.get("tokenizer_class") or "BertTokenizer"
    if kind.removesuffix("Fast") not in ("BertTokenizer", "DistilBertTokenizer"):
        raise UserError(f"{folder} has a {kind} and no {FILE}: save one there with transformers", _KEY)
    try:
        tokenizer = library.BertWordPieceTokenizer(
            str(folder / WORD_PIECES),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
    except Exception as error:  # the library raises a bare Exception
        raise UserError(f"cannot read {folder / WORD_PIECES}: {error}", _KEY) from None
    return tokenizer.to_str().encode()


def named(name: str) -> Tokenizer:
    """A tokenizer that needs no training."""
    if name == "byte":
        return ByteTokenizer()
    if not name.startswith("hf:") and not Path(name).expanduser().is_dir():
        raise UserError(
            f"unknown tokenizer {name!r}: use byte, hf:OWNER/NAME, a folder with a {FILE} or, on text, char or bpe",
            _KEY,
        )
    folder = hub.resolve(name, FILES, _KEY)
    if (folder / stored.NAME).is_file() and "tokenizer" in (values := stored.read(folder)[1]):
        return load(folder, values["tokenizer"])
    return SubwordTokenizer.published(folder)


def chosen_name(configured: str | None, published: str | None, allow_other: bool = False) -> str | None:
    """The config's tokenizer, else the published model's."""
    if published and configured and configured != published and not allow_other:
        if configured in ("char", "byte", "bpe"):
            raise not_the_models(published, f"`{configured}`")
        require_the_models(named(configured), configured, published)
    return configured or published


def inherited(configured: str | None, earlier: Preprocessor | None, allow_other: bool = False) -> Tokenizer | None:
    """The tokenizer of the run that the model starts from, whose ids its weights stand on."""
    own: Tokenizer | None = earlier.tokenizer if earlier else None
    if not own or configured is None:
        return own
    if configured in ("char", "bpe"):  # as the earlier run's config has it: that one is not learned again
        same = isinstance(own, CharTokenizer if configured == "char" else SubwordTokenizer)
    else:
        same = extends(named(configured), own)
    if not same and not allow_other:
        raise not_the_models("its earlier run", f"`{configured}`")
    return own if same and configured in ("char", "bpe") else None


def extends(tokenizer: Tokenizer, own: Tokenizer) -> bool:
    """Whether it gives every token of `own` the same id. It may have more."""
    if isinstance(own, SubwordTokenizer) and isinstance(tokenizer, SubwordTokenizer):
        return own.inner.get_vocab().items() <= tokenizer.inner.get_vocab().items()
    return isinstance(own, NumberTokenizer) or own.describe() == tokenizer.describe()


def require_the_models(tokenizer: Tokenizer, name: str, published: str) -> None:
    """A model that was published without a tokenizer takes any."""
    if has_published(hub.resolve(published, FILES, _KEY)) and not extends(tokenizer, named(published)):
        raise not_the_models(published, name)


def not_the_models(published: str, name: str) -> UserError:
    return UserError(
        f"the pretrained model knows the tokens of {published}, and those of {name} are others: use the model's own "
        "tokenizer, or set data.allow_other_tokenizer to train on these all the same",
        _KEY,
    )
