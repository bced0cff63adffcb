import logging
import sys
from pathlib import Path

import click

from fastnn.commands._source import trust_code
from fastnn.errors import WRONG_INPUT, RunError, UserError


@click.command()
@click.option("--config", "source", required=True, metavar="FILE", help="A YAML file, or the name of a recipe.")
@click.option("--grid", "grids", multiple=True, metavar="KEY=A,B,C", help="Values to try. Repeatable.")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="By default runs/NAME-sweep.")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@trust_code
def command(
    source: str, grids: tuple[str, ...], out: Path | None, trust_code: bool, overrides: tuple[str, ...]
) -> None:
    """Train every combination of some settings, and compare them.

    With data.folds and no data.fold, each is trained on every fold. Run again, it resumes what was interrupted and
    skips what is done.
    """
    from fastnn.experiments import compare
    from fastnn.experiments.grid import plan
    from fastnn.experiments.sweep import sweep

    log = logging.getLogger("fastnn")
    points = plan(source, grids, overrides)
    out = out or Path("runs", f"{points[0].config.name}-sweep")
    outcome = sweep(points, out, debug=log.isEnabledFor(logging.DEBUG), trust_code=trust_code)
    if outcome.signal:
        log.info("the sweep in %s is stopped; the same command goes on with it", out)
        sys.exit(128 + outcome.signal)
    if outcome.runs:
        from fastnn.experiments.report import write_report

        write_report(outcome.runs, out / "report.html")
        click.echo(compare.as_text(compare.compare(outcome.runs)))
        click.echo(f"\nReport: {out / 'report.html'}")
    if outcome.failures:
        all_refused = list(outcome.failures.values()) == [WRONG_INPUT] * len(points)
        message = f"{len(outcome.failures)} of {len(points)} runs failed: {'; '.join(outcome.failures)}"
        raise UserError(message) if all_refused else RunError(message)
