"""Train a CNN and a GPT in fastnn and in PyTorch, from the same weights and batches, and plot both losses.

python benchmarks/loss_curves.py --fashion-mnist DIR --text FILE --out DIR
"""

import json
import statistics
from contextlib import closing
from pathlib import Path

import click
import torch
from matplotlib.figure import Figure

from fastnn.bench.peer.follow import paired_losses
from fastnn.bench.workloads import WORKLOADS
from fastnn.config import load
from fastnn.errors import UserError
from fastnn.trainer.assemble import assemble
from fastnn.trainer.settings import RunConfig

LAST_STEPS = 20


def follow(workload, data, overrides, steps):
    overrides = {"model.dropout": 0, "train.steps": steps, **overrides}
    loaded = load({**WORKLOADS[workload].config, "data": data}, RunConfig, overrides)
    with loaded.located():
        setup = assemble(loaded.settings)
    with closing(setup.batches):
        ours, theirs = paired_losses(setup, steps)
    return {
        "workload": workload,
        "data": data["type"],
        "device": setup.backend.describe()["name"],
        "precision": setup.compute.precision,
        "torch_version": str(torch.__version__),
        "largest_difference": max(abs(a - b) for a, b in zip(ours, theirs, strict=True)),
        "fastnn_last": statistics.mean(ours[-LAST_STEPS:]),
        "torch_last": statistics.mean(theirs[-LAST_STEPS:]),
        "losses": {"fastnn": ours, "torch": theirs},
    }


def plot(curves, path):
    figure = Figure(figsize=(4.5 * len(curves), 3.2), layout="constrained")
    for axes, curve in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
        steps = range(1, len(curve["losses"]["fastnn"]) + 1)
        axes.plot(steps, curve["losses"]["torch"], color="#f0a050", linewidth=2.5, label="PyTorch")
        axes.plot(steps, curve["losses"]["fastnn"], color="#123a6b", linewidth=0.8, label="fastnn")
        axes.set(title=f"{curve['workload']}, {curve['precision']}", xlabel="step", ylabel="training loss")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


@click.command(help=__doc__.splitlines()[0])
@click.option("--fashion-mnist", type=click.Path(exists=True, file_okay=False), help="The CNN's data: a folder.")
@click.option("--text", type=click.Path(exists=True), help="The GPT's data, such as Tiny Shakespeare.")
@click.option("--gpt", type=click.Choice(["gpt-mini", "gpt-char"]), default="gpt-mini", show_default=True)
@click.option("--steps", type=click.IntRange(1), default=200, show_default=True)
@click.option("--device", default="auto", show_default=True)
@click.option("--precision", default="auto", show_default=True)
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="A folder for the results."
)
def main(fashion_mnist, text, gpt, steps, device, precision, out):
    given = [("cnn-small", {"type": "fashion_mnist", "path": fashion_mnist}), (gpt, {"type": "text", "path": text})]
    if not (given := [(workload, data) for workload, data in given if data["path"]]):
        raise click.UsageError("give --fashion-mnist, --text or both")
    out.mkdir(parents=True, exist_ok=True)
    try:
        curves = [follow(*each, {"device": device, "precision": precision}, steps) for each in given]
    except UserError as error:
        raise click.UsageError(str(error)) from None
    (out / "loss_curves.json").write_text(json.dumps(curves))
    plot(curves, out / "loss_curves.png")
    for curve in curves:
        click.echo(json.dumps({key: value for key, value in curve.items() if key != "losses"}))


if __name__ == "__main__":
    main()
