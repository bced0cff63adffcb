"""Where metrics go besides metrics.jsonl: TensorBoard, and loggers of your own."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastnn.optional import require
from fastnn.trainer.folder import Result


class Logger:
    """Override what you need, and pass an instance to `fastnn.train(..., loggers=[...])`.

    It is called on the leading rank, in the training thread, with the rows of metrics.jsonl.
    """

    def start(self, folder: Path, config: Mapping[str, Any], step: int) -> None:
        """`step` steps are done already. Whatever an earlier process logged past them will come again."""

    def log_metrics(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        """`split` is `train` or `val`."""

    def log_text(self, step: int, text: str) -> None:
        """A language model's sample."""

    def finish(self, result: Result) -> None:
        """The run has finished, been interrupted or failed."""


class TensorBoardLogger(Logger):
    def __init__(self) -> None:
        feature = "train.tensorboard"
        self._events = require("tensorboard.compat.proto.event_pb2", feature)
        self._writers = require("tensorboard.summary.writer.event_file_writer", feature)

    def start(self, folder: Path, config: Mapping[str, Any], step: int) -> None:
        # Absolute, since TensorBoard would take a name such as `s3://x` for an address.
        self._writer = self._writers.EventFileWriter(str(folder.absolute() / "tensorboard"), 1000, flush_secs=5)
        # This makes TensorBoard drop what a killed process logged after its last checkpoint.
        event = self._event(step + 1)
        event.session_log.status = self._events.SessionLog.START
        self._writer.add_event(event)

    def _event(self, step: int) -> Any:
        return self._events.Event(wall_time=time.time(), step=step)

    def log_metrics(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        event = self._event(step)
        for name, value in metrics.items():
            if value is not None:
                event.summary.value.add(tag=f"{split}/{name}", simple_value=value)
        self._writer.add_event(event)

    def log_text(self, step: int, text: str) -> None:
        event = self._event(step)
        value = event.summary.value.add(tag="sample")
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = "DT_STRING"
        block = "\n".join(f"    {line}" for line in text.split("\n"))  # or it would be read as Markdown
        value.tensor.string_val.append(block.encode(errors="replace"))
        self._writer.add_event(event)

    def finish(self, result: Result) -> None:
        self._writer.close()
