"""`fastnn chat`."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import click

from fastnn.commands._generation import echo_as_written, sampling_options
from fastnn.commands._source import SOURCE_HELP, base, device_options, trust_code


@click.command("chat", epilog=SOURCE_HELP)
@click.argument("source")
@click.option("--system", metavar="TEXT", help="The system message. Default: the chat template's own.")
@click.option("--max-tokens", type=int, default=512, show_default=True, metavar="N", help="The most in an answer.")
@sampling_options
@device_options
@base
@trust_code
def command(source: str, device: str, precision: Any, base: str | None, trust_code: bool, **how: Any) -> None:
    """Talk to a language model, a line at a time.

    /reset forgets the conversation, and /exit or the end of the input ends it. Ctrl-C drops the answer under way.
    """
    from fastnn.infer import Generator, load

    generator = Generator(load(source, device, precision, trust_code, base=base, frozen=True), chat=True, **how)
    messages: list[dict[str, object]] = []
    for line in _lines():
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip() == "/reset":
            messages = []
        elif line.strip():
            asked: list[dict[str, object]] = [*messages, {"role": "user", "content": line}]
            with suppress(KeyboardInterrupt) if sys.stdin.isatty() else nullcontext():
                messages = [*asked, {"role": "assistant", "content": echo_as_written(generator.stream(asked))}]


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 - it gives `input` editing and a history
    click.echo("Type a message. /reset starts again, and /exit ends.", err=True)
    with suppress(EOFError):
        while True:
            yield input("\n> ")
