"""A run folder, read for showing. The run may be going on, or may have been killed in the middle of a line."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from fastnn.config import read_mapping
from fastnn.errors import UserError

Record = dict[str, Any]

_SEARCH_DEPTH = 2  # runs/ holds sweeps, which hold runs


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.resolve().name

    @cached_property
    def config(self) -> Record:
        """Unchecked, so that showing a run needs neither its data, nor its model, nor the release that made it."""
        return read_mapping(self.folder / "config.yaml")

    @cached_property
    def config_text(self) -> str:
        return (self.folder / "config.yaml").read_text("utf-8", errors="replace")

    @cached_property
    def summary(self) -> Record:
        summary = self._record("summary.json")
        if is_number(summary.get("val_loss")) and "val_rmse" not in summary:  # version 0.1 only logged these
            for name in ("mae", "rmse"):
                if values := [value for _, value in self.curve("val", name)]:
                    summary |= {f"val_{name}": values[-1], f"best_val_{name}": min(values)}
        return summary

    @cached_property
    def environment(self) -> Record:
        return self._record("env.json")

    @cached_property
    def evaluation(self) -> Record:
        return self._record("evaluation.json")

    @cached_property
    def samples(self) -> list[Record]:
        return self._lines("samples.jsonl")

    @cached_property
    def _logs(self) -> dict[str, list[Record]]:
        metrics = self._lines("metrics.jsonl")
        splits = {split: [row for row in metrics if row.get("split") == split] for split in ("train", "val")}
        return {**splits, "timing": self._lines("timing.jsonl")}

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "starting"))

    def curve(self, log: str, metric: str) -> list[tuple[int, float]]:
        """Steps and values, from the `train`, `val` or `timing` log."""
        return [(row["step"], row[metric]) for row in self._logs[log] if is_number(row.get(metric))]

    def logged(self, log: str) -> list[str]:
        """The names of the numbers in that log."""
        names = (name for row in self._logs[log][-1:] for name, value in row.items() if is_number(value))
        return [name for name in names if name != "step"]

    def _bytes(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return b""

    def _record(self, name: str) -> Record:
        content = self._bytes(name)
        record = _parse(content)
        if content and record is None:
            logging.getLogger("fastnn").warning("%s is damaged, and is left out", self.folder / name)
        return record or {}

    def _lines(self, name: str) -> list[Record]:
        lines = [_parse(line) for line in self._bytes(name).splitlines() if line.strip()]
        rows = [row for row in lines if row and is_number(row.get("step"))]
        if damaged := len(lines) - len(rows) - (lines[-1:] == [None]):
            logging.getLogger("fastnn").warning("%d damaged line(s) of %s are left out", damaged, self.folder / name)
        return rows


def _parse(content: bytes) -> Record | None:
    try:
        value = json.loads(content)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def is_run(folder: Path) -> bool:
    # Any project may have a config.yaml.
    return (folder / "config.yaml").is_file() and any(
        (folder / name).is_file() for name in ("env.json", "summary.json")
    )


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(folder.iterdir()):
            yield from _runs_in(child, depth - 1)


def find_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each path is a run's folder, or a folder of runs such as a sweep's."""
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"there is no folder {path}")
        found = list(_runs_in(path, _SEARCH_DEPTH))
        if not found and len(paths) > 1:  # `runs/*` also matches a README
            logging.getLogger("fastnn").warning("%s holds no run, and is left out", path)
        folders |= {folder.resolve(): folder for folder in found}
    if not folders:
        raise UserError(f"no run is in {', '.join(map(str, paths))}: give a folder that `train` or `sweep` wrote")
    runs = [Run(folder) for folder in folders.values()]
    if len({run.name for run in runs}) < len(runs):
        shared = os.path.commonpath(list(folders))
        for run, folder in zip(runs, folders, strict=True):
            run.name = str(folder.relative_to(shared))
    return runs
