"""`fastnn export`."""

from pathlib import Path

import click

from fastnn.commands._source import SOURCE_HELP, trust_code


@click.command("export", epilog=SOURCE_HELP)
@click.argument("source")
@click.option("--format", "form", type=click.Choice(["onnx", "hf"]), required=True, help="hf is for GPT and Llama.")
@click.option("--out", type=click.Path(path_type=Path), required=True, help="A .onnx file, or a new folder for hf.")
@trust_code
def command(source: str, form: str, out: Path, trust_code: bool) -> None:
    """Write a model as ONNX, or as a Hugging Face folder."""
    from fastnn import infer

    export = infer.export_onnx if form == "onnx" else infer.export_hf
    export(infer.load(source, "cpu", trust_code=trust_code), out)
    click.echo(out)
