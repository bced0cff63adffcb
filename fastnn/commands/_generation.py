"""Options of the commands that write text."""

from collections.abc import Callable, Iterable

import click

Command = Callable[..., None]

_OPTIONS = [
    click.option("--temperature", type=float, metavar="T", help="0 takes the likeliest token.  [default: 0.8]"),
    click.option("--top-k", type=int, metavar="K", help="Draw from the K likeliest tokens."),
    click.option("--top-p", type=float, metavar="P", help="Draw from the fewest tokens whose probabilities reach P."),
    click.option("--repetition-penalty", type=float, default=1.0, metavar="R", help="Above 1, tokens seen are rarer."),
    click.option(
        "--seed", type=int, default=0, show_default=True, metavar="S", help="The same seed gives the same text."
    ),
]


def sampling_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def echo_as_written(pieces: Iterable[str]) -> str:
    """Print each piece as it comes, and end the line whatever happens. Returns the whole text."""
    text = ""
    try:
        for piece in pieces:
            click.echo(piece, nl=False)
            text += piece
    finally:
        click.echo()
    return text
