"""A run's folder: claiming it, its logs, its summary, and which checkpoints stay."""

import itertools
import json
import logging
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from fastnn import locks
from fastnn.errors import UserError
from fastnn.files import PARTIAL, atomic, sync
from fastnn.trainer import disk
from fastnn.trainer.checkpoint import REPLACED, Checkpoint, folder_name, list_checkpoints
from fastnn.trainer.eval_history import EvalHistory

logger = logging.getLogger("fastnn")

FORMAT_VERSION = 1
CONFIG, ENV, SUMMARY, EVALUATION, REPORT = "config.yaml", "env.json", "summary.json", "evaluation.json", "report.html"
METRICS, TIMING, SAMPLES = "metrics.jsonl", "timing.jsonl", "samples.jsonl"
_LOGS = (METRICS, TIMING, SAMPLES)
_PREFIXES = {"metrics": "val_", "best": "best_val_"}

Status = Literal["running", "finished", "interrupted", "failed"]
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    """What summary.json holds. Here the checkpoints are full paths; there they are relative to `folder`."""

    folder: Path
    status: Status
    step: int
    steps: int
    val_loss: float | None = None
    val_accuracy: float | None = None
    best_val_loss: float | None = None
    best_val_accuracy: float | None = None
    best_metric: str = "loss"
    best_step: int | None = None
    last_checkpoint: Path | None = None
    best_checkpoint: Path | None = None
    stopped_early: bool = False
    task: str | None = None
    parameters: int | None = None
    seconds: float | None = None
    step_ms: float | None = None
    error: str | None = None
    # Every metric of the last evaluation, and the best of each. summary.json has them as val_NAME and best_val_NAME.
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    best: Mapping[str, float] = field(default_factory=dict, hash=False)


def refuse_if_taken(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file: --out needs a folder")
    for name in (CONFIG, ENV, SUMMARY, EVALUATION, REPORT, *_LOGS, "checkpoints"):
        if os.path.lexists(path / name):
            raise UserError(
                f"{path} already holds a run (it has {name}), and is never overwritten: go on with "
                f"`fastnn train --resume {path}`, or choose another --out"
            )


def make_folder(name: str, out: Path | None) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return out
        Path("runs").mkdir(exist_ok=True)
        for path in (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1)):
            with suppress(FileExistsError):  # another run started in the same second
                path.mkdir()
                break
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise UserError(f"cannot make {error.filename}: {error.strerror}. Choose another place with --out") from None
    except UnicodeEncodeError as error:
        raise UserError(
            f"file names here are in {error.encoding}: set PYTHONUTF8=1, or give --out", ("name",)
        ) from None
    return path


class RunFolder:
    """Locked while open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = ExitStack()
        self._lock.enter_context(locks.claim(path / ".lock", path))

    def close(self) -> None:
        self._lock.close()

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Start from a copy of another run's checkpoint."""
        with disk.writing(self.path / "checkpoints"), atomic(self.path / "checkpoints") as partial:
            shutil.copytree(checkpoint.folder, partial / folder_name(checkpoint.step))

    def set_aside(self, path: Path) -> Path:
        """Give what is damaged another name. It may hold something that its owner wants."""
        names = (f"damaged-{number}-{path.name}" for number in itertools.count(1))
        return path.rename(next(other for other in map(path.with_name, names) if not other.exists()))

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / folder_name(step)

    def append(self, name: str, rows: Iterable[Row]) -> None:
        if text := "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows):
            with disk.writing(self.path / name), (self.path / name).open("ab") as file:
                file.write(text.encode())

    def sync_logs(self) -> None:
        """A checkpoint must never be on the disk before the rows that lead up to it."""
        for path in (self.path / name for name in _LOGS):
            if path.exists():
                with disk.writing(path):
                    sync(path)

    def tidy(self) -> None:
        """Clear away what a killed process left half done."""
        for path in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"checkpoints/{PARTIAL}*")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in list(self.path.glob(f"checkpoints/{REPLACED}*")):
            home = path.with_name(path.name.removeprefix(REPLACED))
            disk.remove_folder(path) if home.exists() else path.rename(home)

    def rewind(self, step: int, evaluated_step: int | None) -> None:
        """Take the folder back to its checkpoint of `step`. Any later checkpoint was found to be damaged."""
        for folder in list_checkpoints(self.path):
            if folder.name > folder_name(step):
                self.set_aside(folder)
        for name in _LOGS:
            if (self.path / name).exists():
                self._cut_log(name, step, evaluated_step or 0)

    def _cut_log(self, name: str, step: int, evaluated_step: int) -> None:
        path = self.path / name
        lines = path.read_bytes().split(b"\n")
        rows = [_row(line) for line in lines]
        kept = "".join(
            json.dumps(row) + "\n"
            for row in filter(None, rows)
            if row["step"] <= (evaluated_step if name == SAMPLES or row.get("split") == "val" else step)
        )
        # The last line may have been torn by a kill or a full disk. Nothing of ours damages another.
        if bad := sum(row is None and bool(line.strip()) for line, row in zip(lines[:-1], rows, strict=False)):
            logger.warning("%s has %d damaged line(s); all of it is kept as %s", path, bad, self.set_aside(path).name)
        if bad or kept.encode() != b"\n".join(lines):
            disk.replace_file(path, kept)

    def last_row(self, name: str) -> Row:
        with suppress(OSError, IndexError):
            return _row((self.path / name).read_bytes().splitlines()[-1]) or {}
        return {}

    def seconds_so_far(self) -> float:
        seconds = self.last_row(TIMING).get("seconds")
        return seconds if isinstance(seconds, int | float) else 0.0

    def prune(self, keep: int, best_step: int | None) -> None:
        for folder in list_checkpoints(self.path)[keep:]:
            if best_step is None or folder.name != folder_name(best_step):
                with disk.writing(folder):
                    disk.remove_folder(folder)

    def result(self, status: Status, step: int, steps: int, history: EvalHistory, best_metric: str) -> Result:
        """It names only checkpoints that are really there."""
        folders = list_checkpoints(self.path)
        best = None if history.best_step is None else self.checkpoint_path(history.best_step)
        return Result(
            self.path,
            status,
            step,
            steps,
            val_loss=history.metrics.get("loss"),
            val_accuracy=history.metrics.get("accuracy"),
            best_val_loss=history.best.get("loss"),
            best_val_accuracy=history.best.get("accuracy"),
            best_metric=best_metric,
            best_step=history.best_step,
            last_checkpoint=folders[0] if folders else None,
            best_checkpoint=best if best in folders else None,
            stopped_early=status == "finished" and step < steps,
            metrics=history.metrics,
            best=history.best,
        )


def _row(line: bytes) -> Row | None:
    try:
        row = json.loads(line, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def write_summary(result: Result) -> None:
    values = {key: value for key, value in asdict(result).items() if key != "folder"}
    for kind, prefix in _PREFIXES.items():
        values |= {prefix + name: value for name, value in values.pop(kind).items()}
    paths = {key: path.relative_to(result.folder).as_posix() for key, path in values.items() if isinstance(path, Path)}
    disk.replace_file(result.folder / SUMMARY, disk.json_text({"format_version": FORMAT_VERSION, **values, **paths}))


def read_summary(folder: Path) -> Result | None:
    stored = disk.read_json(folder / SUMMARY)
    values = {each.name: stored[each.name] for each in fields(Result) if each.name in stored}
    for kind, prefix in _PREFIXES.items():
        found = {key: value for key, value in stored.items() if key.startswith(prefix) and value is not None}
        values[kind] = {key.removeprefix(prefix): value for key, value in found.items()}
    try:
        paths = {key: folder / values[key] for key in ("last_checkpoint", "best_checkpoint") if values.get(key)}
        return TypeAdapter(Result).validate_python({**values, **paths, "folder": folder})
    except (TypeError, ValueError):
        return None
