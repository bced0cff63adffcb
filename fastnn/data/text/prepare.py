"""From text of any size to token shards."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastnn.data import paths
from fastnn.data.charsets import TooLargeError
from fastnn.data.text import tokenizers
from fastnn.data.text.corpus import read_documents, separator
from fastnn.data.text.preprocessor import TextPreprocessor
from fastnn.data.text.shard_files import write_shard
from fastnn.errors import RunError, UserError
from fastnn.files import atomic

READ_WHOLE_BYTES = 1 << 26  # a larger file is read in blocks of about this size, as UTF-8


def prepare(
    sources: Sequence[Path],
    out: Path,
    tokenizer_name: str,
    vocab_size: int,
    shard_tokens: int,
    encoding: str | None,
    field: str | None = None,
) -> tuple[int, int]:
    """Write the shards and their tokenizer into `out`, which appears only when whole. Returns tokens and shards."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists: give a new folder")
    files = [file for source in sources for file in paths.matching(source)]
    tokenizer: tokenizers.Tokenizer
    if tokenizer_name == "char":
        tokenizer = tokenizers.CharTokenizer.of(
            text for block, _ in _blocks(files, encoding, field) for text in (block, "\n")
        )
    elif tokenizer_name == "bpe":
        tokenizer = tokenizers.SubwordTokenizer.trained(
            (block for block, _ in _blocks(files, encoding, field)), vocab_size
        )
    else:
        tokenizer = tokenizers.named(tokenizer_name)
    try:
        with atomic(out) as partial:
            partial.mkdir()
            counts = []
            for number, tokens in enumerate(_shards(_blocks(files, encoding, field), tokenizer, shard_tokens)):
                write_shard(partial / f"shard_{number:06d}.bin", tokens, tokenizer.size)
                counts.append(len(tokens))
            if not counts:
                raise UserError(f"there is no text in {', '.join(map(str, sources))}")
            for name, content in TextPreprocessor(tokenizer).files().items():
                (partial / name).write_bytes(content)
    except OSError as error:
        raise RunError(f"cannot make {out}: {error}") from error
    return sum(counts), len(counts)


def _blocks(files: Sequence[Path], encoding: str | None, field: str | None) -> Iterator[tuple[str, bool]]:
    """Pieces of text, and whether each ends a document."""
    for file in files:
        if field or file.stat().st_size <= READ_WHOLE_BYTES:
            with nullcontext() if field else suppress(TooLargeError):  # it unpacks to more
                limit = None if field else READ_WHOLE_BYTES
                yield from ((text, True) for text in read_documents([file], encoding, len(files) == 1, field, limit))
                continue
        try:
            with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding=encoding or "utf-8-sig") as stream:
                block = stream.read(READ_WHOLE_BYTES) + stream.readline(READ_WHOLE_BYTES)
                while block:
                    following = stream.read(READ_WHOLE_BYTES) + stream.readline(READ_WHOLE_BYTES)
                    yield block, not following
                    block = following
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{file} is damaged or cut short: {error}") from error
        except (UnicodeError, LookupError) as error:
            raise UserError(f"cannot read {file}: {error}. Save it as UTF-8, or give --encoding") from error


def _shards(blocks: Iterator[tuple[str, bool]], tokenizer: tokenizers.Tokenizer, size: int) -> Iterator[np.ndarray]:
    shard, filled = np.empty(size, np.uint16 if tokenizer.size <= 2**16 else np.uint32), 0
    start, starts_document = np.array(tokenizer.frame[0], tokenizer.dtype), True
    with tqdm(unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
        for block, ends_document in blocks:
            tokens = tokenizer.encode_array(block)
            if starts_document:
                tokens = np.concatenate([start, tokens])
            if starts_document := ends_document:
                tokens = np.concatenate([tokens, separator(tokenizer, block)])
            bar.update(len(tokens))
            while len(tokens):
                taken, tokens = np.split(tokens, [size - filled])
                shard[filled : filled + len(taken)] = taken
                if (filled := filled + len(taken)) == size:
                    yield shard
                    filled = 0
    if filled:
        yield shard[:filled]
