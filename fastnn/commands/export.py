"""`fastnn export`."""

from pathlib import Path

import click

from fastnn.commands._source import SOURCE_HELP, base, trust_code


@click.command("export", epilog=SOURCE_HELP)
@click.argument("source")
@click.option(
    "--format",
    "form",
    type=click.Choice(["onnx", "hf", "peft"]),
    required=True,
    help="hf is the whole model, for transformers; peft is LoRA's adapters alone.",
)
@click.option("--out", type=click.Path(path_type=Path), required=True, help="A .onnx file, or a new folder.")
@base
@trust_code
def command(source: str, form: str, out: Path, base: str | None, trust_code: bool) -> None:
    """Write a model as ONNX, as a Hugging Face folder, or as a PEFT adapter."""
    from fastnn import infer

    export = {"onnx": infer.export_onnx, "hf": infer.export_hf, "peft": infer.export_peft}[form]
    export(infer.load(source, "cpu", trust_code=trust_code, base=base, frozen=form != "peft"), out)
    click.echo(out)
