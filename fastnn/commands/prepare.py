"""`fastnn prepare`."""

from pathlib import Path

import click


@click.command()
@click.argument("sources", metavar="TEXT...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new folder for the shards.")
@click.option("--tokenizer", required=True, help="char, byte, bpe, hf:OWNER/NAME, or a folder with a tokenizer.json.")
@click.option("--vocab-size", type=click.IntRange(258), default=4096, show_default=True, help="What bpe learns.")
@click.option("--shard-tokens", type=click.IntRange(2, 2**31 - 1), default=100_000_000, show_default=True)
@click.option("--field", help="For JSONL, JSON or Parquet: the field that holds each record's text.")
@click.option("--encoding", help="The files' encoding, if it is not UTF-8.")
def command(
    sources: tuple[Path, ...],
    out: Path,
    tokenizer: str,
    vocab_size: int,
    shard_tokens: int,
    encoding: str | None,
    field: str | None,
) -> None:
    """Turn text files, folders or globs into token shards."""
    from fastnn.data.text.prepare import prepare

    tokens, shards = prepare(sources, out, tokenizer, vocab_size, shard_tokens, encoding, field)
    click.echo(f"Wrote {tokens:,} tokens in {shards} shard{'s' * (shards > 1)}. Train on them with:")
    click.echo(f"  data: {{type: tokens, path: {out}}}")
