"""`fastnn gradcheck`."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from fastnn.errors import RunError, UserError

if TYPE_CHECKING:
    from fastnn.check.gradcheck import Verdict


@click.command()
@click.argument("arguments", nargs=-1, metavar="[OP]... [KEY=VALUE]...")
@click.option("--config", metavar="FILE", help="Check this config's or recipe's whole model, parameter by parameter.")
@click.option("--device", metavar="D", help="auto, cpu, cuda or cuda:N.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def command(arguments: tuple[str, ...], config: str | None, device: str | None, as_json: bool) -> None:
    """Check gradients against float64 central differences.

    With no OP and no --config, every registered op is checked.
    """
    names = [argument for argument in arguments if "=" not in argument]
    overrides = [argument for argument in arguments if "=" in argument]
    if overrides and not config:
        raise UserError(f"{overrides[0]} overrides a config's key: add --config, or choose a device with --device")
    checked = []
    if names or not config:
        checked += _report(_op_verdicts(names, device or "auto"), as_json)
    if config:
        from fastnn.check.gradcheck_model import check_model
        from fastnn.config import load
        from fastnn.trainer.settings import RunConfig

        loaded = load(config, RunConfig, overrides + ([f"device={device}"] if device else []))
        with loaded.located():
            checked += _report(check_model(loaded.settings), as_json)
    if failed := [verdict.op for verdict in checked if not verdict.passed]:
        raise RunError(f"wrong gradient: {', '.join(failed)}")
    if not as_json:
        probed = sum(bool(verdict.probes) for verdict in checked)
        without = f"; {len(checked) - probed} had no gradient to check" if probed < len(checked) else ""
        click.echo(f"{probed} passed{without}")


def _op_verdicts(names: Sequence[str], device: str) -> Iterable["Verdict"]:
    from fastnn import cuda
    from fastnn.check.gradcheck import check_op, choose_ops, compile_kernels
    from fastnn.core.backend import get_backend

    chosen = choose_ops(names)
    backend = get_backend(("cuda" if cuda.is_available() else "cpu") if device == "auto" else device)
    logging.getLogger("fastnn").info("device: %s", backend.device)
    compile_kernels(chosen, backend)
    return (check_op(name, backend) for name in chosen)


def _report(verdicts: Iterable["Verdict"], as_json: bool) -> list["Verdict"]:
    seen = []
    for verdict in verdicts:
        seen.append(verdict)
        if as_json:
            error = verdict.max_error if math.isfinite(verdict.max_error) else None
            row = {"op": verdict.op, "passed": verdict.passed, "max_error": error, "probes": verdict.probes}
            click.echo(json.dumps(row if verdict.passed else {**row, "worst": verdict.worst}))
        elif not verdict.passed:
            click.echo(f"{verdict.op:<40} FAILED  {verdict.max_error:.1e}  {verdict.worst}")
        else:
            click.echo(f"{verdict.op:<40} " + (f"ok      {verdict.max_error:.1e}" if verdict.probes else "no gradient"))
    return seen
