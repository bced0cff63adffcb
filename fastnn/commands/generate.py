"""`fastnn generate`."""

from typing import Any

import click

from fastnn.commands._source import SOURCE_HELP, device_options, trust_code


@click.command("generate", epilog=SOURCE_HELP)
@click.argument("source")
@click.option("--prompt", required=True, metavar="TEXT", help="What the model goes on from.")
@click.option("--max-tokens", type=int, default=200, show_default=True, metavar="N", help="The most new tokens.")
@click.option("--temperature", type=float, metavar="T", help="0 takes the likeliest token.  [default: 0.8]")
@click.option("--top-k", type=int, metavar="K", help="Draw from the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Draw from the fewest tokens whose probabilities reach P.")
@click.option("--repetition-penalty", type=float, default=1.0, metavar="R", help="Above 1, tokens seen are rarer.")
@click.option("--beams", type=int, default=1, metavar="N", help="Search with N beams instead of drawing.")
@click.option("--seed", type=int, default=0, show_default=True, metavar="S", help="The same seed gives the same text.")
@click.option("--no-stop", is_flag=True, help="Go on past the end-of-text token.")
@device_options
@trust_code
def command(source: str, prompt: str, no_stop: bool, device: str, precision: Any, trust_code: bool, **how: Any) -> None:
    """Continue a prompt with a language model."""
    from fastnn.infer import generate, load

    pieces = generate(load(source, device, precision, trust_code), prompt, stop_at_end_of_text=not no_stop, **how)
    click.echo(prompt, nl=False)
    try:
        for piece in pieces:
            click.echo(piece, nl=False)
    finally:
        click.echo()
