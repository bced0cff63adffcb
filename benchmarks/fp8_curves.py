"""Train a Llama 1,536 wide in bf16 and in FP8, from the same weights and batches, and plot both losses.

python benchmarks/fp8_curves.py --text FILE --out DIR [KEY=VALUE]...
"""

import json
from contextlib import closing
from pathlib import Path

import click
from matplotlib.figure import Figure

from fastnn.config import load
from fastnn.errors import UserError
from fastnn.trainer.assemble import assemble
from fastnn.trainer.loop import evaluator_for
from fastnn.trainer.settings import RunConfig

CONFIG = {
    "device": "cuda",
    "model": {"name": "llama", "depth": 4, "width": 1536, "heads": 12, "kv_heads": 4, "mlp_width": 4096},
    "optimizer": {"type": "adamw", "lr": 2e-4, "weight_decay": 0.1},
    "schedule": {"type": "cosine", "warmup_steps": 50},
    "train": {"steps": 500, "batch_size": 32, "eval_every": 50, "clip_norm": 1.0},
}
STYLES = {"bf16": {"color": "#f0a050", "linewidth": 2.5}, "fp8": {"color": "#123a6b", "linewidth": 0.8}}


def follow(text, precision, overrides):
    """The seed settles the first weights and the batches."""
    data = {"type": "text", "path": text, "context": 256}
    loaded = load({**CONFIG, "data": data, "precision": precision}, RunConfig, overrides)
    with loaded.located():
        setup = assemble(loaded.settings)
    validation, evaluator = {}, evaluator_for(setup)
    with closing(setup.batches), closing(evaluator):
        for done in range(1, setup.total_steps + 1):
            setup.step.run()
            if done % setup.config.train.eval_every == 0 or done == setup.total_steps:
                validation[done] = evaluator.run().metrics["loss"]
    training = {record.step: record.loss for record in setup.step.collect()()}
    return {"device": setup.backend.describe()["name"], "training": training, "validation": validation}


def plot(curves, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, split in zip(figure.subplots(1, 2), ("training", "validation"), strict=True):
        for precision, curve in curves.items():
            axes.plot(list(map(int, curve[split])), list(curve[split].values()), label=precision, **STYLES[precision])
        axes.set(xlabel="step", ylabel=f"{split} loss")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


@click.command(help=__doc__.splitlines()[0])
@click.option("--text", type=click.Path(exists=True), required=True, help="The data, such as Tiny Shakespeare.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="A folder for results.")
@click.argument("overrides", nargs=-1)
def main(text, out, overrides):
    out.mkdir(parents=True, exist_ok=True)
    try:
        curves = {precision: follow(text, precision, overrides) for precision in STYLES}
    except UserError as error:
        raise click.UsageError(str(error)) from None
    (out / "fp8_curves.json").write_text(json.dumps(curves))
    last = {precision: [*curve["validation"].values()][-1] for precision, curve in curves.items()}
    click.echo(json.dumps({"device": curves["fp8"]["device"], **last, "difference": last["fp8"] / last["bf16"] - 1}))
    plot(curves, out / "fp8_curves.png")


if __name__ == "__main__":
    main()
