"""Options of the commands that take a trained model."""

from typing import Any

import click

SOURCE_HELP = (
    "SOURCE is a run folder (its best checkpoint), a checkpoint, a Hugging Face or PEFT folder, or hf:OWNER/NAME."
)

trust_code = click.option("--trust-code", is_flag=True, help="Run the Python files that a checkpoint holds or names.")
base = click.option("--base", metavar="SOURCE", help="Where an adapter's base model is, if it has moved.")


def device_options(command: Any) -> Any:
    precisions = click.Choice(["auto", "fp32", "tf32", "bf16", "fp16"])
    device = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
    precision = click.option("--precision", type=precisions, default="auto", help="auto is 16-bit on a GPU.")
    return device(precision(command))
