"""`fastnn train`."""

import os
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from fastnn.errors import UserError

if TYPE_CHECKING:
    from fastnn.trainer.folder import Result

_FOLDER = click.Path()


@click.command()
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--config", metavar="FILE", help="A YAML file, or the name of a shipped recipe.")
@click.option("--resume", type=_FOLDER, metavar="DIR", help="Go on with this run, or branch from this checkpoint.")
@click.option("--out", type=_FOLDER, metavar="DIR", help="The run's folder. [default: runs/NAME-DATE-TIME]")
@click.option("--stop-after", type=click.IntRange(1), metavar="STEP", help="Save and stop there, on the same schedule.")
@click.option("--detect-anomaly", is_flag=True, help="If a step fails, name the first op that makes a NaN.")
@click.option("--allow-data-change", is_flag=True, help="Resume although the data is no longer the same.")
@click.option("--trust-code", is_flag=True, help="Let --resume run the Python file that the run's config names.")
def command(**options: Any) -> None:
    """Train a model, or go on with a run that was stopped.

    KEY=VALUE overrides a key of the config: optimizer.lr=3e-4 train.steps=200 device=cpu.
    """
    from fastnn.trainer.parallel.launch import is_leader
    from fastnn.trainer.run import train
    from fastnn.trainer.signals import Interrupted

    if options["config"] is None and options["resume"] is None:
        _refuse_bare_name(options["overrides"])
    status = None
    try:
        result = train(**options)
    except Interrupted as stop:
        result, status = stop.result, stop.code
    except KeyboardInterrupt:
        # A normal exit would wait for the threads that are writing a checkpoint.
        click.echo("interrupted; earlier checkpoints are intact", err=True)
        os._exit(130)
    if is_leader():
        click.echo("\n".join(_closing_lines(result)))
    if status:
        sys.exit(status)


def _refuse_bare_name(arguments: tuple[str, ...]) -> None:
    for argument in arguments:
        if "=" not in argument:
            option = "--resume" if os.path.isdir(argument) else "--config"
            raise UserError(f"{argument} is not KEY=VALUE: did you mean `{option} {shlex.quote(argument)}`?")


def _closing_lines(result: "Result") -> Iterator[str]:
    from fastnn.tasks import TASKS, Task
    from fastnn.trainer.progress import duration, metrics_text

    ended = "Stopped early" if result.stopped_early else "Finished" if result.status == "finished" else "Stopped"
    time = f" after {duration(result.seconds)}" if result.seconds else ""
    pace = f" ({result.step_ms:,.2f} ms a step)" if result.step_ms else ""
    yield f"{ended} at step {result.step:,} of {result.steps:,}{time}{pace}."
    rows: list[tuple[str, object]] = []
    if result.metrics:
        rows.append(("Validation", metrics_text(result.metrics)))
    if result.best_checkpoint:
        best = metrics_text({name: value for name, value in result.best.items() if name == result.best_metric})
        rows.append(("Best", f"{best}, in {result.best_checkpoint}"))
    if result.last_checkpoint != result.best_checkpoint:
        rows.append(("Last", result.last_checkpoint))
    report = result.folder / "report.html"
    rows.append(("Report", report) if report.exists() else ("Results", result.folder))
    folder = shlex.quote(str(result.folder))
    folder += " --trust-code" * bool(result.last_checkpoint and any(result.last_checkpoint.glob("*.py")))
    if result.status != "finished":
        rows.append(("Next", f"fastnn train --resume {folder}"))
    elif result.task in TASKS and TASKS[result.task].writes_text:
        rows.append(("Next", f"fastnn generate {folder} --prompt TEXT"))
    elif result.task == Task.name:
        rows.append(("Next", f"fastnn eval {folder}"))
    else:
        rows.append(("Next", f"fastnn predict {folder} INPUT..."))
    yield from (f"  {name:<11}{value}" for name, value in rows)
