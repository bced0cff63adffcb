"""What report.html is drawn from, and the process that draws it while training goes on."""

import json
import logging
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.core import random
from fastnn.core.children import python_module
from fastnn.core.modes import no_grad
from fastnn.tasks.base import Evaluation, Json
from fastnn.tasks.pictures import as_pictures
from fastnn.trainer.assemble import TrainSetup

logger = logging.getLogger("fastnn")

_SHOWN_OF_A_BATCH = 16
_MOST_CHANNELS = 16  # more are the rows of an image that has its channels last
_FIRST_SECONDS, _EVERY_SECONDS = 10.0, 30.0


class Describer:
    def __init__(self, setup: TrainSetup) -> None:
        self.setup, self._first_step = setup, setup.step.step
        self._batch: list[Json] | None = None if setup.config.train.report else []

    def describe(self, step: int, evaluation: Evaluation) -> str:
        """The text of evaluation.json, for an evaluation right after `step`."""
        if self._batch is None:
            self._batch = self._last_batch(step)
        described = self.setup.task.describe(evaluation, self.setup.dataset)
        return json.dumps({"format": 1, "step": step, **described, "batch": self._batch})

    def _last_batch(self, step: int) -> list[Json]:
        """The images that the model has just trained on."""
        setup, batches = self.setup, self.setup.batches
        images = batches.specs.get("input")
        if images is None or images.ndim != 4 or images.shape[1] > _MOST_CHANNELS:
            return []
        if step == self._first_step:
            batches.prepare(step - 1)
        key = setup.backend.upload(np.array([setup.config.seed, step - 1], np.int64))
        with no_grad(), random.keyed(setup.backend, key, samples=images.shape[0]):
            batch = {name: each[:_SHOWN_OF_A_BATCH].numpy() for name, each in batches.batch(key).items()}
        pictures = as_pictures(batch["input"], setup.dataset.preprocessor)
        return list(map(setup.task.show_sample, pictures, batch.get("target", pictures)))


class Reporter:
    """`fastnn report --follow` draws once for each line that it is sent, and ends when this process does."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._due = folder, time.monotonic() + _FIRST_SECONDS
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `close` does it
        self._process: Any = subprocess.Popen(
            **python_module("fastnn", "report", "--follow", folder.absolute()),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            bufsize=0,
            start_new_session=True,  # a Ctrl-C is for the trainer
        )

    def is_due(self) -> bool:
        """True once in a while."""
        if due := time.monotonic() >= self._due:
            self._due = time.monotonic() + _EVERY_SECONDS
        return due

    def redraw(self, last: bool = False) -> None:
        with suppress(OSError, ValueError):  # `finish` says why it has ended
            self._process.stdin.write(b".\n" if last else b"\n")

    def finish(self, patience: float) -> None:
        """Draw a last time, and wait up to `patience` seconds for it."""
        self.redraw(last=True)
        self._process.stdin.close()
        try:
            if self._process.wait(patience):
                self._errors.seek(0)
                cause = self._errors.read().decode(errors="replace").strip()[-500:]
                logger.warning("report.html is out of date; run `fastnn report %s`. %s", self.folder, cause)
        except subprocess.TimeoutExpired:
            logger.warning("report.html is out of date; run `fastnn report %s`", self.folder)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._errors.close()
