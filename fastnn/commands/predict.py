"""`fastnn predict`."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import click

from fastnn.commands._source import SOURCE_HELP, device_options, trust_code
from fastnn.errors import UserError
from fastnn.files import atomic


@click.command("predict", epilog=SOURCE_HELP)
@click.argument("source")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("--top", type=click.IntRange(1), default=1, metavar="K", help="Give the K likeliest labels.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE.csv", help="Write a table instead of printing.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each input.")
@click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True, help="Inputs run at once.")
@click.option("--skip-unreadable", is_flag=True, help="Leave out damaged images with a warning.")
@device_options
@trust_code
def command(
    source: str,
    inputs: tuple[str, ...],
    top: int,
    out: Path | None,
    as_json: bool,
    batch_size: int,
    skip_unreadable: bool,
    **loading: Any,
) -> None:
    """Label images, folders, tables or texts.

    Each INPUT is prepared as the model's validation data was.
    """
    from fastnn.infer import load, output, prediction

    if out:
        output.require_file_name(out, ".csv")
        if out.exists() and any(os.path.exists(each) and out.samefile(each) for each in inputs):
            raise UserError(f"{out} is one of the inputs: choose another --out")
    trained = load(source, **loading)
    if top > 1 and trained.info.task == "regression":
        raise UserError("--top ranks labels, and this model predicts a number: leave it out")
    kept = []
    for each in prediction.predict(trained, inputs, top, batch_size, skip_unreadable):
        if out:
            kept.append(each)
        if as_json:
            click.echo(json.dumps(each))
        elif not out:
            click.echo("\t".join(map(_shown, prediction.cells(each).values())))
    if out:
        with atomic(out.resolve()) as path:
            path.write_text(prediction.as_csv(kept), "utf-8", errors="backslashreplace", newline="")
        logging.getLogger("fastnn").info("Wrote %d predictions to %s", len(kept), out)


def _shown(cell: str | float) -> str:
    if isinstance(cell, str):
        return cell if cell.isprintable() and cell and cell == cell.strip() else repr(cell)
    return f"{cell:.0f}" if 1e5 <= abs(cell) < 1e15 else f"{cell:.6g}"
