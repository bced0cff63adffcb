"""Run a grid, one process a run, so that whatever ends one run spares the others.

The folder holds a run folder for each point and, in configs/, what was asked of each. That is all the state there
is: running again finds each point by its settings, skips it if it is finished, and otherwise resumes it.
"""

import logging
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from fastnn import locks
from fastnn.config import dump, load, to_mapping
from fastnn.core.children import python_module
from fastnn.errors import UserError
from fastnn.experiments.compare import differences, show_metric, show_setting
from fastnn.experiments.grid import Point
from fastnn.experiments.runs import Run, is_run
from fastnn.files import atomic
from fastnn.trainer.checkpoint import list_checkpoints
from fastnn.trainer.settings import RunConfig

log = logging.getLogger("fastnn")


@dataclass
class Outcome:
    runs: list[Run] = field(default_factory=list)
    failures: dict[str, int] = field(default_factory=dict)  # exit statuses
    signal: int | None = None  # what stopped the sweep


def sweep(points: Sequence[Point], folder: Path, debug: bool = False, trust_code: bool = False) -> Outcome:
    if is_run(folder):
        raise UserError(f"{folder} holds a run, and a sweep needs a folder of its own: choose another with --out")
    (folder / "configs").mkdir(parents=True, exist_ok=True)
    outcome, flags = Outcome(), ["--debug"] * debug + ["--trust-code"] * trust_code
    with locks.claim(folder / ".sweep.lock", f"the sweep in {folder}"), _Trainer(folder, flags) as trainer:
        names = _claim_names(points, folder / "configs")
        for number, (name, point) in enumerate(zip(names, points, strict=True), start=1):
            place = f"[{number}/{len(names)}] {name}"
            status = 0
            if Run(folder / name).status != "finished":
                log.info("%s", place)
                status = trainer.train(name, own_code=bool(point.config.code_files))
            if trainer.signal:
                return Outcome(signal=trainer.signal)
            run = Run(folder / name)
            if is_run(run.folder):
                outcome.runs.append(run)
            if status or run.status != "finished":
                cause = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
                outcome.failures[name] = status
                log.warning("%s: failed, %s", place, cause)
            else:
                log.info("%s: done, val loss %s", place, show_metric("val_loss", run.summary.get("val_loss")))
    return outcome


def _claim_names(points: Sequence[Point], configs: Path) -> list[str]:
    """Each point's folder: the one that it had before, if it had one."""
    before = {path.stem: load(path, RunConfig).settings for path in sorted(configs.glob("*.yaml"))}
    names = [next((name for name, config in before.items() if config == point.config), "") for point in points]
    new: dict[str, Point] = {}
    for index, point in enumerate(points):
        if names[index]:
            continue
        name = point.folder_name
        if name.lower() in (other.lower() for other in [*names, *new]):  # some file systems ignore case
            name += f",{index + 1}"
        if name in before and is_run(configs.parent / name):
            changes = differences([to_mapping(before[name]), to_mapping(point.config)])
            listed = "; ".join(
                f"{key} was {show_setting(old)} and is {show_setting(now)}" for key, (old, now) in changes
            )
            raise UserError(f"{configs.parent} holds a sweep of other settings ({listed}): choose another --out")
        names[index], new[name] = name, point
    for name, point in new.items():
        with atomic(configs / f"{name}.yaml") as partial:
            partial.write_text(dump(point.config, defaults=False), "utf-8")
    return names


class _Trainer:
    """Starts `fastnn train`, and passes SIGINT and SIGTERM on to it, once each."""

    def __init__(self, folder: Path, flags: list[str]) -> None:
        self.folder = folder
        self.flags = flags
        self.lock = folder / ".run.lock"
        self.child: subprocess.Popen[bytes] | None = None
        self.signal: int | None = None

    def __enter__(self) -> "_Trainer":
        with locks.wait_for(self.lock, self.folder):  # the run of a sweep that was just killed may still be saving
            pass
        self.handlers = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self.signal = number
        if self.child:
            self.child.send_signal(number)

    def train(self, name: str, own_code: bool) -> int:
        run, config = self.folder / name, self.folder / "configs" / f"{name}.yaml"
        what = [f"--config={config}", f"--out={run}"]
        if (run / "config.yaml").exists() or list_checkpoints(run):
            what = [f"--resume={run}", *["--trust-code"] * own_code]  # the user's own config has just named that code
        command = python_module("fastnn.experiments.child", self.lock, "train", *what, *self.flags)
        if self.signal:
            return 128 + self.signal
        # In a session of its own, or it would get a terminal's Ctrl-C twice, and take that for "stop at once".
        with subprocess.Popen(
            **command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        ) as child:
            self.child = child
            if self.signal:  # it came while the process was starting
                child.send_signal(self.signal)
            return child.wait()
