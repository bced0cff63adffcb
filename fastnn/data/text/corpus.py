"""`data.type: text`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastnn.data import cache, paths, stored
from fastnn.data.base import DataInfo, Dataset, ModelNeeds, Preprocessor
from fastnn.data.charsets import NotTextError, read_text
from fastnn.data.download import Download, fetch
from fastnn.data.text import tokenizers
from fastnn.data.text.dataset import ResidentTokens, require_one_window
from fastnn.data.text.preprocessor import TextPreprocessor, chosen_context
from fastnn.data.text.settings import TextSettings
from fastnn.data.text.tokenizers import CharTokenizer, SubwordTokenizer, Tokenizer
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
MAX_BYTES = 2 << 30
CORPORA = {
    "tiny_shakespeare": Download(
        "input.txt",
        ("https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",),
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    )
}


def open_text(settings: TextSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    source = settings.path
    if source is None:
        download = CORPORA[str(settings.corpus)]
        source = fetch(str(settings.corpus), [download]) / download.name
    files = paths.matching(source)
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise UserError(
            f"{source} has {size / 2**30:.1f} GiB of text, and `text` holds up to {MAX_BYTES >> 30} GiB in memory: "
            "make shards with `fastnn prepare`, and train with data.type `tokens`",
            ("data", "path"),
        )
    documents = list(read_documents(files, settings.encoding, alone=len(files) == 1))
    if not documents:
        raise UserError(f"{source} holds no text", ("data", "path"))
    whole, cut, rest = _split(documents, settings.val_fraction)

    if known := stored.expected(fitted, TextPreprocessor):
        tokenizer = known.tokenizer
    else:
        name = tokenizers.chosen_name(settings.tokenizer, needs.tokenizer, settings.allow_other_tokenizer) or "char"
        if name == "char":
            tokenizer = CharTokenizer.of([*documents, "\n" * (len(documents) > 1)])
        elif name == "bpe":
            tokenizer = SubwordTokenizer.trained([*whole, cut], settings.vocab_size)
        else:
            tokenizer = tokenizers.named(name)
    start, end = (np.array(tokens, tokenizer.dtype) for tokens in tokenizer.frame)
    train = np.concatenate([start, *_joined(tokenizer, [*whole, cut])])
    val = np.concatenate([*_joined(tokenizer, rest), end])
    context = chosen_context(settings.context, needs)
    if not known:
        require_one_window(len(train), context)
    elif not len(train):  # nothing comes before the first token to predict it from
        train, val = val[:1], val[1:]
    info = DataInfo("language_model", "tokens", (context,), tokenizer.size, tokenizer.size)
    fingerprint = cache.fingerprint(*documents, train, val)
    return ResidentTokens(info, train, val, TextPreprocessor(tokenizer, context), fingerprint, source)


def read_documents(files: Sequence[Path], encoding: str | None, alone: bool) -> Iterator[str]:
    """The text of each file that has any. One that is not text is passed over, unless it was given `alone`."""
    for file in files:
        try:
            if text := read_text(file, encoding):
                yield text
        except NotTextError:
            if alone:
                raise
            logger.warning("Skipping %s, which is not a text file.", file)


def separator(tokenizer: Tokenizer, document: str) -> np.ndarray:
    """What follows `document` and comes before the next one's start tokens."""
    if ending := tokenizer.frame[1]:
        return np.array(ending, tokenizer.dtype)
    if tokenizer.end_of_text is not None:
        return np.array([tokenizer.end_of_text], tokenizer.dtype)
    return tokenizer.encode_array("" if document.endswith("\n") else "\n")


def _split(documents: list[str], val_fraction: float) -> tuple[list[str], str, list[str]]:
    """Whole training documents, the training part of the one that is cut, and all that follows."""
    ends = np.cumsum([len(document) for document in documents])
    boundary = min(int(ends[-1] * (1 - val_fraction)), ends[-1] - 1)
    index = int(np.searchsorted(ends, boundary, side="right"))
    inside = boundary - (ends[index] - len(documents[index]))
    return documents[:index], documents[index][:inside], [documents[index][inside:], *documents[index + 1 :]]


def _joined(tokenizer: Tokenizer, documents: Sequence[str]) -> Iterator[np.ndarray]:
    start = np.array(tokenizer.frame[0], tokenizer.dtype)
    *others, last = tokenizer.encode_each(documents)
    for document, ids in zip(documents, others, strict=False):
        yield from (ids, separator(tokenizer, document), start)
    yield last
