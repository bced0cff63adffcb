"""`fastnn generate`."""

import json
from pathlib import Path
from typing import Any

import click

from fastnn.commands._generation import echo_as_written, sampling_options
from fastnn.commands._source import SOURCE_HELP, base, device_options, trust_code


@click.command("generate", epilog=SOURCE_HELP)
@click.argument("source")
@click.option(
    "--prompt", "texts", multiple=True, metavar="TEXT", help="What the model goes on from. It may be repeated."
)
@click.option("--prompts", "file", type=click.Path(path_type=Path, dir_okay=False), help="A prompt a line, or JSONL.")
@click.option("--chat", is_flag=True, help="Put each prompt to the model as a user's message, and print its answer.")
@click.option("--system", metavar="TEXT", help="The system message of a chat.")
@click.option("--json", "as_json", is_flag=True, help="A line for each prompt, with `prompt` and the new `text`.")
@click.option("--max-tokens", type=int, default=200, show_default=True, metavar="N", help="The most new tokens.")
@sampling_options
@click.option("--beams", type=int, default=1, metavar="N", help="Search with N beams instead of drawing.")
@click.option("--no-stop", is_flag=True, help="Go on past the end-of-text token.")
@device_options
@base
@trust_code
def command(
    source: str,
    texts: tuple[str, ...],
    file: Path | None,
    as_json: bool,
    no_stop: bool,
    device: str,
    precision: Any,
    base: str | None,
    trust_code: bool,
    **how: Any,
) -> None:
    """Continue prompts with a language model, or have it answer them."""
    if not texts and file is None:
        raise click.UsageError("give --prompt TEXT, or --prompts FILE")
    from fastnn.infer import Generator, load

    prompts: list[tuple[Any, object]] = [(text, text) for text in texts]
    if file:
        from fastnn.infer.prompts import read_prompts

        prompts += read_prompts(file, how["chat"])
    generator = Generator(
        load(source, device, precision, trust_code, base=base, frozen=True), stop_at_end_of_text=not no_stop, **how
    )
    streams = len(prompts) == 1 and not as_json
    results = (
        [generator.stream(prompts[0][0])]
        if streams
        else ([text] for text in generator.texts(each for each, _ in prompts))
    )
    for number, ((prompt, shown), pieces) in enumerate(zip(prompts, results, strict=True)):
        if as_json:
            click.echo(json.dumps({"prompt": shown, "text": "".join(pieces)}))
            continue
        click.echo("\n" * bool(number) + (prompt if isinstance(prompt, str) and not generator.chat else ""), nl=False)
        echo_as_written(pieces)
