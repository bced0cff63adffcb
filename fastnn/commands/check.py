import shlex

import click

from fastnn.commands._source import trust_code


@click.command()
@click.option("--config", "source", required=True, metavar="FILE", help="A YAML file, or the name of a recipe.")
@click.option(
    "--show", type=click.IntRange(0), default=0, metavar="N", help="Print N samples, with the trained tokens marked."
)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@trust_code
def command(source: str, show: int, trust_code: bool, overrides: tuple[str, ...]) -> None:
    """Validate a config and its data, and show each layer's shape and parameters.

    It does all that `train` does up to the end of the first step, and makes no run folder.
    """
    from fastnn.check.preflight import preflight
    from fastnn.config import load
    from fastnn.trainer.settings import RunConfig

    loaded = load(source, RunConfig, overrides)
    with loaded.located():
        for paragraph in preflight(loaded, show, trust_code):
            click.echo(paragraph + "\n")
    click.echo(f"All is well. Next: {shlex.join(['fastnn', 'train', '--config', source, *overrides])}")
