"""`fastnn bench`."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from fastnn.errors import RunError, UserError
from fastnn.files import JsonObject

if TYPE_CHECKING:
    from fastnn.bench.session import Session


@click.command()
@click.argument("arguments", nargs=-1, metavar="[WORKLOAD]... [KEY=VALUE]...")
@click.option("--config", "configs", multiple=True, metavar="FILE", help="Time this config or recipe, on its own data.")
@click.option("--ops", is_flag=True, help="Time each op's kernels at large sizes. Arguments then name ops.")
@click.option(
    "--photos", is_flag=True, help="Train from JPEG files that it makes: resnet50-224, or the workload named."
)
@click.option("--chat", is_flag=True, help="Time LoRA and generation on a model that it makes: llama-1b, or llama-8b.")
@click.option("--count", type=click.IntRange(2), default=20_000, help="How many photos --photos makes.")
@click.option("--profile", is_flag=True, help="Also say where a step's time goes, by op.")
@click.option("--against", type=click.Choice(["torch"]), help="Also time PyTorch on the same work.")
@click.option("--modes", metavar="A,B", help="PyTorch's modes, of eager, compile and graph. [default: all three]")
@click.option("--precompile", is_flag=True, help="First fill torch.compile's caches for all workloads at once.")
@click.option("--seconds", type=click.FloatRange(0, 3600, min_open=True), default=1.0, help="Time each for this long.")
@click.option("--device", metavar="D", help="auto, cpu, cuda or cuda:N.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def command(
    arguments: tuple[str, ...],
    configs: tuple[str, ...],
    ops: bool,
    photos: bool,
    chat: bool,
    count: int,
    profile: bool,
    against: str | None,
    modes: str | None,
    precompile: bool,
    seconds: float,
    device: str | None,
    as_json: bool,
) -> None:
    """Time the trainer's own step.

    Workloads have names such as resnet50-224, gpt2-124m and llama-1b: docs/benchmarks.md lists them. With none
    named, a CPU runs cnn-small and gpt-mini, and a GPU all but gpt-mini.
    """
    from fastnn.bench.session import Session

    names = [argument for argument in arguments if "=" not in argument]
    overrides = [argument for argument in arguments if "=" in argument] + ([f"device={device}"] if device else [])
    if (modes or precompile) and not against:
        raise UserError("--modes and --precompile are for PyTorch's side: add --against torch")
    if photos and (ops or configs or profile or len(names) > 1):
        raise UserError("--photos times one workload, so it does not go with --config, --ops or --profile")
    if chat and (photos or ops or configs or profile or precompile):
        raise UserError("--chat does not go with --photos, --config, --ops, --profile or --precompile")
    if ops:
        if configs or against or profile:
            raise UserError("--ops times single ops, so it does not go with --config, --against or --profile")
        _print_ops(_bench_ops(names, overrides), as_json)
        return
    session = Session(overrides, seconds, profile, _peer_modes(modes) if against else (), precompile)
    if chat:
        _print_chat(session, names or ["llama-1b"], as_json)
    elif photos:
        _print_photos(session, _workloads(names or ["resnet50-224"], overrides)[0], count, as_json)
    else:
        _print_steps(session.rows(_workloads(names, overrides) if names or not configs else (), configs), as_json)
    if session.failures:
        raise RunError(f"not measured: {', '.join(session.failures)}")


def _peer_modes(given: str | None) -> Sequence[str]:
    from fastnn.bench.session import MODES

    modes = MODES if given is None else [mode.strip().removeprefix("torch-") for mode in given.split(",")]
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise UserError(f"--modes has no {unknown[0]!r}: choose from {', '.join(MODES)}")
    return list(dict.fromkeys(modes))


def _workloads(names: Sequence[str], overrides: Sequence[str]) -> Sequence[str]:
    from fastnn import cuda
    from fastnn.bench.workloads import DEFAULTS, WORKLOADS

    if unknown := [name for name in names if name not in WORKLOADS]:
        raise UserError(
            f"there is no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}, or time a recipe or a file "
            "with --config"
        )
    if names:
        return names
    device = dict(override.split("=", 1) for override in overrides).get("device", "auto").lower()
    return DEFAULTS["cuda" if device.startswith("cuda") or (device == "auto" and cuda.is_available()) else "cpu"]


def _bench_ops(names: Sequence[str], overrides: Sequence[str]) -> Iterable[JsonObject]:
    from fastnn.bench.ops import bench_ops, choose_cases, choose_setting

    return bench_ops(choose_cases(names), *choose_setting(overrides))


def _print_steps(rows: Iterable[JsonObject], as_json: bool) -> None:
    from fastnn.bench import table

    shown = None
    for row in rows:
        if as_json:
            click.echo(json.dumps(row))
            continue
        if (title := f"{row['device_name']} ({row['device']}), {row['precision']}: {table.ceilings(row)}") != shown:
            click.echo(f"{(shown := title)}\n{table.heading(table.STEPS)}")
        click.echo(table.line(table.STEPS, row))
        if "profile" in row:
            click.echo(
                "\n    ".join(["", *table.profile(row["profile"]), "", *table.unfused(row["unfused"], row["ms"])])
                + "\n"
            )


def _print_photos(session: "Session", workload: str, count: int, as_json: bool) -> None:
    from fastnn.bench import photos, table

    for number, row in enumerate(photos.photo_rows(session, workload, count)):
        if not (number or as_json):
            click.echo(f"{photos.title(row)}\n{table.heading(photos.COLUMNS)}")
        click.echo(json.dumps(row) if as_json else table.line(photos.COLUMNS, row))


def _print_chat(session: "Session", workloads: Sequence[str], as_json: bool) -> None:
    from fastnn.bench import chat, table

    for number, row in enumerate(row for name in workloads for row in chat.chat_rows(session, name)):
        if not (number or as_json):
            click.echo(f"{row['device_name']} ({row['device']}), {row['precision']}\n{table.heading(chat.COLUMNS)}")
        click.echo(json.dumps(row) if as_json else table.line(chat.COLUMNS, row))


def _print_ops(rows: Iterable[JsonObject], as_json: bool) -> None:
    from fastnn.bench import table

    shown = None
    for row in rows:
        if as_json:
            click.echo(json.dumps(row))
            continue
        if shown is None:
            click.echo(f"{row['device']}, {row['dtype']}: {table.ceilings(row)}\n  {table.heading(table.KERNELS)}")
        if row["case"] != shown:
            click.echo(shown := row["case"])
        click.echo(f"  {table.line(table.KERNELS, row)}")
