"""What report.html is drawn from, and the process that draws it while training goes on."""

import base64
import io
import json
import logging
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.core.children import python_module
from fastnn.data.base import Dataset
from fastnn.trainer.evaluate import Evaluation

logger = logging.getLogger("fastnn")

_MISTAKES = 24
_MAX_CONFUSED_CLASSES = 1000
_THUMBNAIL = (128, 128)
_FIRST_SECONDS, _EVERY_SECONDS = 10.0, 30.0


def describe_evaluation(step: int, evaluation: Evaluation, dataset: Dataset) -> str:
    """The text of evaluation.json, for a classifier."""
    assert evaluation.labels is not None and evaluation.guesses is not None
    labels, guesses, classes = evaluation.labels, evaluation.guesses, dataset.info.outputs
    counted = (labels >= 0) & (labels < classes) & (guesses < classes)
    confusion = None
    if classes <= _MAX_CONFUSED_CLASSES:
        pairs = labels[counted] * classes + guesses[counted]
        confusion = np.bincount(pairs, minlength=classes**2).reshape(classes, classes).tolist()
    wrong = np.flatnonzero(counted & (labels != guesses))
    worst = wrong[np.argsort(-evaluation.losses[wrong], kind="stable")[:_MISTAKES]]
    mistakes = [
        {
            "sample": int(evaluation.samples[index]),
            "label": int(labels[index]),
            "guess": int(guesses[index]),
            "loss": float(evaluation.losses[index]),
            "png": _png(dataset.picture("val", int(evaluation.samples[index]))),
        }
        for index in worst
    ]
    names = list(dataset.preprocessor.class_names or map(str, range(classes)))
    return json.dumps({"format": 1, "step": step, "class_names": names, "confusion": confusion, "mistakes": mistakes})


def _png(picture: np.ndarray | None) -> str | None:
    if picture is None:
        return None
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(picture[..., :3] if picture.shape[-1] >= 3 else picture[..., 0]))
    image.thumbnail(_THUMBNAIL)
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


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

    def redraw(self) -> None:
        with suppress(OSError, ValueError):  # `finish` says why it has ended
            self._process.stdin.write(b"\n")

    def finish(self, patience: float) -> None:
        """Draw a last time, and wait up to `patience` seconds for it."""
        self.redraw()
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
