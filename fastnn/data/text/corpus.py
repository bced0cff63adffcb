"""`data.type: text`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastnn.data import cache, paths, stored
from fastnn.data.base import DataInfo, Dataset, ModelNeeds, Preprocessor
from fastnn.data.charsets import NotTextError, TooLargeError, read_text
from fastnn.data.download import Download, fetch
from fastnn.data.text import tokenizers
from fastnn.data.text.dataset import ResidentTokens, require_one_window
from fastnn.data.text.preprocessor import TextPreprocessor, chosen_context
from fastnn.data.text.settings import TextSettings
from fastnn.data.text.tokenizers import CharTokenizer, SubwordTokenizer, Tokenizer
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_PATH, _FIELD = ("data", "path"), ("data", "field")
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
    try:
        documents = list(read_documents(files, settings.encoding, len(files) == 1, settings.field, MAX_BYTES))
    except TooLargeError:
        raise UserError(
            f"{source} has over {MAX_BYTES / 2**30:.3g} GiB of text, which is the most that `text` holds in memory: "
            "make shards with `fastnn prepare`, and train with data.type `tokens`",
            _PATH,
        ) from None
    if not documents:
        raise UserError(f"{source} holds no text", _PATH)
    whole, cut, rest = _split(documents, settings.val_fraction)

    if known := stored.expected(fitted, TextPreprocessor):
        tokenizer = known.tokenizer
    elif earlier := tokenizers.inherited(settings.tokenizer, needs.earlier, settings.allow_other_tokenizer):
        tokenizer = earlier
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


def read_documents(
    files: Sequence[Path], encoding: str | None, alone: bool, field: str | None = None, limit: int | None = None
) -> Iterator[str]:
    """The text of each file, or with `field` of each record, that has any. `limit` is on all of it, unpacked.

    A file of another kind is passed over, unless it was given `alone`.
    """
    if limit is not None and field is None and sum(file.stat().st_size for file in files) > limit:
        raise TooLargeError("the files are over the limit")
    if field is None and (records := next(filter(paths.holds_records, files), None)):
        mend = "To train on one field of each record, set data.field; for conversations, use data.type chat"
        if records.suffix.lower() == ".parquet":
            raise UserError(f"{records} holds records. {mend}", _PATH)
        logger.warning("%s is read as plain text, braces and all. %s.", records, mend)
    for file in files:
        try:
            for text in (
                [read_text(file, encoding, limit)] if field is None else _field_of(file, field, encoding, alone)
            ):
                if limit is not None and (limit := limit - len(text)) < 0:
                    raise TooLargeError("the text is over the limit")
                if text:
                    yield text
        except NotTextError:
            if alone:
                raise
            logger.warning("Skipping %s, which is not %s.", file, "JSONL, JSON or Parquet" if field else "a text file")


def _field_of(file: Path, field: str, encoding: str | None, alone: bool) -> Iterator[str]:
    from fastnn.data.tables.records import read_records

    if not (alone or paths.holds_records(file)):
        raise NotTextError(f"{file} holds no records")
    for record in read_records(file, encoding):
        if not isinstance(text := record.fields.get(field), str):
            others = ", ".join(f"`{name}`" for name, value in record.fields.items() if isinstance(value, str))
            raise UserError(
                f"{record.place} has no text in `{field}`: its fields of text are {others or 'none'}", _FIELD
            )
        yield text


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
