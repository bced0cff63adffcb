"""`fastnn eval`."""

import json
from typing import Literal

import click

from fastnn.commands._source import SOURCE_HELP, trust_code


@click.command("eval", epilog=SOURCE_HELP)
@click.argument("source")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--split", type=click.Choice(["val", "test"]), default="val", show_default=True, help="What to score.")
@click.option("--per-class", is_flag=True, help="Also print a row for each class or target.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with all of it.")
@trust_code
def command(
    source: str,
    overrides: tuple[str, ...],
    split: Literal["val", "test"],
    per_class: bool,
    as_json: bool,
    trust_code: bool,
) -> None:
    """Measure a model on validation or test data.

    The data is its run's, unless overrides such as data.path=other name some.
    """
    from fastnn.infer.evaluation import evaluation
    from fastnn.terminal import aligned

    found = evaluation(source, overrides, trust_code, split=split)
    if as_json:
        click.echo(json.dumps({**found.metrics, "split": split, "samples": found.count, **found.details}))
        return
    click.echo("\n".join(f"{name} {value:.6g}" for name, value in found.metrics.items()))
    click.echo(f"samples {found.count}")
    if per_class and isinstance(scores := found.details.get("per_class") or found.details.get("per_target"), dict):
        rows = [[name, *(f"{value:.6g}" for value in row.values())] for name, row in scores.items()]
        click.echo("\n" + aligned([["", *next(iter(scores.values()))], *rows], right=range(1, len(rows[0]))))
