"""Long texts in pieces. The tokenizers library takes about a hundred bytes of memory for each byte that it is given."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

Encode = Callable[[Sequence[str]], list[np.ndarray]]

_PIECE = 1 << 13  # characters
_AT_ONCE = 1 << 16  # characters given to the library, which spreads them over all cores
_OVERLAP = 64  # characters on each side of a cut that may bear on the tokens at it
_TRIES = 32
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")  # no subword spans such a space
_AFTER_A_WORD = re.compile(r"(?<=\w)\W")
_LONGEST_MEAN_WORD = 24  # bytes
_UNSPACED_CHUNK = 32  # characters, and so the longest token learned there
# Of text without spaces, BPE learns from one part in so many, and at most so many characters for each token it learns.
_UNSPACED_SHARE, _UNSPACED_PER_TOKEN = 24, 256
_FEWEST_CHUNKS = 2048


class _Cut(NamedTuple):
    place: int
    overlap: int = 0  # characters before it that the piece starts with
    repeated: int = 0  # their tokens


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + _OVERLAP) >= _AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encode_each(encode: Encode, texts: Sequence[str]) -> list[np.ndarray]:
    short = (ids for batch in batches(text for text in texts if len(text) < 2 * _PIECE) for ids in encode(batch))
    return [next(short) if len(text) < 2 * _PIECE else _encode_long(encode, text) for text in texts]


def _encode_long(encode: Encode, text: str) -> np.ndarray:
    """The ids of the whole text. Each piece is encoded after a little of what precedes it, whose ids are then dropped:
    some tokenizers mark the start of whatever they are given."""
    cuts = [_Cut(0)]
    for near in range(_PIECE, len(text) - _PIECE // 2, _PIECE):
        for cut in _candidates(text, near):
            before, across = encode([text[cut - _OVERLAP : cut], text[cut - _OVERLAP : cut + _OVERLAP]])
            if len(before) and np.array_equal(before, across[: len(before)]):
                cuts.append(_Cut(cut, _OVERLAP, len(before)))
                break
        else:
            if near - cuts[-1].place >= _AT_ONCE:  # only endless repetition has no sure cut for so long
                cuts.append(_Cut(near))
    ends = [*(cut.place for cut in cuts[1:]), len(text)]
    pieces = (text[cut.place - cut.overlap : end] for cut, end in zip(cuts, ends, strict=True))
    encoded = (ids for batch in batches(pieces) for ids in encode(batch))
    return np.concatenate([ids[cut.repeated :] for ids, cut in zip(encoded, cuts, strict=True)])


def _candidates(text: str, near: int) -> Iterator[int]:
    for pattern in (_BETWEEN_WORDS, _AFTER_A_WORD):
        if found := pattern.search(text, near, near + _PIECE // 4):
            yield found.start()
    yield from range(near, near + _TRIES)


def to_learn_from(texts: Iterable[str], vocabulary: int) -> Iterator[str]:
    """Pieces for BPE's trainer, which holds every distinct word. Without spaces nearly every phrase is one, so of such
    text it gets an even sample."""
    room, chooser = vocabulary * _UNSPACED_PER_TOKEN // _UNSPACED_CHUNK, random.Random(0)
    sample: list[str] = []
    seen = 0
    for piece in (piece for text in texts for piece in _cut_between_words(text)):
        if len(piece.encode(errors="replace")) <= _LONGEST_MEAN_WORD * (1 + len(piece.split())):
            yield piece
            continue
        for start in range(0, len(piece), _UNSPACED_CHUNK):
            chunk, seen = piece[start : start + _UNSPACED_CHUNK], seen + 1
            if len(sample) < room:
                sample.append(chunk)
            elif (place := chooser.randrange(seen)) < room:
                sample[place] = chunk
    yield from chooser.sample(sample, min(len(sample), max(_FEWEST_CHUNKS, seen // _UNSPACED_SHARE)))


def _cut_between_words(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        found = _BETWEEN_WORDS.search(text, start + _PIECE, start + 2 * _PIECE)
        end = found.start() if found else start + 2 * _PIECE
        yield text[start:end]
        start = end
