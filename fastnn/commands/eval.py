"""`fastnn eval`."""

import json

import click

from fastnn.commands._source import SOURCE_HELP, trust_code


@click.command("eval", epilog=SOURCE_HELP)
@click.argument("source")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@trust_code
def command(source: str, overrides: tuple[str, ...], as_json: bool, trust_code: bool) -> None:
    """Measure a model on validation data.

    The data is its run's, unless overrides such as data.path=other name some.
    """
    from fastnn.infer.evaluation import evaluate

    metrics = evaluate(source, overrides, trust_code)
    click.echo(json.dumps(metrics) if as_json else "\n".join(f"{name} {value:.6g}" for name, value in metrics.items()))
