import os
import signal
import sys
from pathlib import Path

import click

from fastnn.errors import UserError


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...", type=click.Path(path_type=Path))
@click.option("--out", metavar="FILE.html", type=click.Path(path_type=Path, dir_okay=False), help="Where to write it.")
@click.option("--follow", is_flag=True, hidden=True, help="For the trainer: write again for each line on stdin.")
def command(folders: tuple[Path, ...], out: Path | None, follow: bool) -> None:
    """Draw one run, or several over one another, in one HTML file.

    Each DIR is a run, or a folder of runs. The file is DIR/report.html or, for several DIRs, ./report.html.
    """
    if follow:
        # A signal to the whole job must leave the run time to ask for its last report. Its exit ends this process.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    from fastnn.experiments.report import write_report
    from fastnn.experiments.runs import find_runs, is_run

    out = out or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out}: a report is an HTML file, so end its name with .html")
    if follow:
        while requests := os.read(sys.stdin.fileno(), 1 << 16):  # those that piled up are served at once
            write_report(find_runs(folders), out)
            if b"." in requests:  # the last; a process that the trainer forked may keep the pipe open
                break
        return
    runs = find_runs(folders)
    if len(runs) > 1 and out.name == "report.html" and is_run(out.parent):
        raise UserError(f"{out} is that run's own report: choose another file with --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_report(runs, out)
    click.echo(out)
