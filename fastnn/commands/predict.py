"""`fastnn predict`."""

import json
import logging
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastnn.commands._source import SOURCE_HELP, base, device_options, trust_code
from fastnn.errors import UserError
from fastnn.files import atomic

if TYPE_CHECKING:
    from fastnn.tasks.base import Prediction

_DATA_KEY = re.compile(r"data\.(\w+)=(.*)", re.DOTALL)


@click.command("predict", epilog=SOURCE_HELP)
@click.argument("source")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT... [data.KEY=VALUE]...")
@click.option("--top", type=click.IntRange(1), default=1, metavar="K", help="Give the K likeliest labels.")
@click.option("--threshold", type=click.FloatRange(0, 1), help="Decide at this probability, not at the stored one.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE.csv|DIR",
    help="Write a table, or masks, instead of printing.",
)
@click.option(
    "--embeddings", type=click.Path(path_type=Path), metavar="FILE.npy", help="Also write what the head gets."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each input.")
@click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True, help="Inputs run at once.")
@click.option("--skip-unreadable", is_flag=True, help="Leave out damaged images with a warning.")
@device_options
@base
@trust_code
def command(
    source: str,
    inputs: tuple[str, ...],
    top: int,
    threshold: float | None,
    out: Path | None,
    embeddings: Path | None,
    as_json: bool,
    batch_size: int,
    skip_unreadable: bool,
    **loading: Any,
) -> None:
    """Label images, folders, tables or texts.

    Each INPUT is prepared as the model's validation data was. A key such as data.day_first=true says how a table is
    written.
    """
    import numpy as np

    from fastnn.infer import load, output, prediction

    keys = {each: found for each in inputs if (found := _DATA_KEY.fullmatch(each)) and not os.path.exists(each)}
    if not (paths := [each for each in inputs if each not in keys]):
        raise UserError("give an INPUT to predict for")
    for option, path in ("--out", out), ("--embeddings", embeddings):
        if path and path.exists() and any(os.path.exists(each) and path.samefile(each) for each in paths):
            raise UserError(f"{path} is one of the inputs: choose another {option}")
    if embeddings:
        output.require_file_name(embeddings, ".npy", "--embeddings")
    trained = load(source, frozen=True, for_embeddings=bool(embeddings), **loading)
    task = trained.task(threshold)
    if top > 1 and not task.ranks_labels:
        raise UserError(f"--top ranks labels, and this model does {task.name}: leave it out")
    writes_masks = out is not None and task.predicts_masks and out.suffix.lower() != ".csv"
    if out and not writes_masks:
        output.require_file_name(out, ".csv")
    elif out and (out.is_file() or out.suffix.lower() == ".png"):
        raise UserError(f"--out must name a folder for the masks, and {out} is a file")

    data = {found[1]: found[2] for found in keys.values()}
    answers = prediction.predict(
        trained, paths, top, batch_size, skip_unreadable, threshold=threshold, embeddings=bool(embeddings), data=data
    )
    kept, vectors = [], []
    with ExitStack() as stack:
        masks = output.MaskFolder(stack.enter_context(atomic(out.resolve())), out) if out and writes_masks else None
        for each in answers:
            vectors.append(each.pop("embedding", None))
            if isinstance(mask := each.pop("mask", None), np.ndarray) and masks:
                each["mask"] = str(masks.write(str(each["input"]), mask))
            if out and not masks:
                kept.append(each)
            if as_json or not out:
                click.echo(json.dumps(each) if as_json else _line(each))
    if out and not masks:
        with atomic(out.resolve()) as path:
            path.write_text(prediction.as_csv(kept), "utf-8", errors="backslashreplace", newline="")
    if embeddings:
        with atomic(embeddings.resolve()) as path, path.open("wb") as file:
            np.save(file, np.array(vectors, np.float32))
    for written, kind in (out, "masks" if masks else "predictions"), (embeddings, "embeddings"):
        if written:
            logging.getLogger("fastnn").info("Wrote %d %s to %s", len(vectors), kind, written)


def _line(answer: "Prediction") -> str:
    """A terminal's line has no heading, so named values carry their names."""
    from fastnn.infer.prediction import cells

    named = answer.get("values") or answer.get("shares") or {}
    assert isinstance(named, dict)
    hidden = ("probabilities", "shares", *(("value", "values") if named else ()))
    plain = cells({key: value for key, value in answer.items() if key not in hidden})
    return "\t".join(
        [*map(_shown, plain.values()), *(f"{_shown(name)} {_shown(value)}" for name, value in named.items())]
    )


def _shown(cell: str | float) -> str:
    if isinstance(cell, str):
        return cell if cell.isprintable() and cell and cell == cell.strip() else repr(cell)
    return f"{cell:.0f}" if 1e5 <= abs(cell) < 1e15 else f"{cell:.6g}"
