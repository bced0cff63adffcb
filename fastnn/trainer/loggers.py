"""Where metrics go besides metrics.jsonl: TensorBoard, MLflow, Weights & Biases, and loggers of your own."""

import logging
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastnn.errors import UserError
from fastnn.optional import require
from fastnn.trainer import disk
from fastnn.trainer.folder import Result
from fastnn.trainer.settings import TrainSettings

logger = logging.getLogger("fastnn")

Metrics = Mapping[str, float | None]
_PATIENCE_SECONDS = {"finished": 30.0, "interrupted": 5.0, "failed": 5.0}  # for a server, once the run is over


class Logger:
    """Override what you need, and pass an instance to `fastnn.train(..., loggers=[...])`.

    It is called on the leading rank, in the training thread, with the rows of metrics.jsonl. If it raises, it is
    dropped with a warning, and the run goes on.
    """

    def start(self, folder: Path, config: Mapping[str, object], step: int) -> None:
        """`step` steps are done already. Whatever an earlier process logged past them will come again."""

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        """`split` is `train` or `val`."""

    def log_text(self, step: int, text: str) -> None:
        """A language model's sample."""

    def finish(self, result: Result) -> None:
        """The run has finished, been interrupted or failed."""


class Loggers(Logger):
    """Several loggers, none of which can end a run."""

    def __init__(self, loggers: Iterable[Logger]) -> None:
        self._working = list(loggers)

    def _each(self, call: Callable[[Logger], None]) -> None:
        for each in list(self._working):
            try:
                call(each)
            except Exception as error:
                self._working.remove(each)
                logger.debug("The logger's traceback:", exc_info=True)
                failure = f"{type(each).__name__} failed ({type(error).__name__}: {error})"
                logger.warning("%s. The run goes on without it, and metrics.jsonl has every row.", failure)

    def start(self, folder: Path, config: Mapping[str, object], step: int) -> None:
        self._each(lambda each: each.start(folder, config, step))

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        self._each(lambda each: each.log_metrics(step, split, dict(metrics)))

    def log_text(self, step: int, text: str) -> None:
        self._each(lambda each: each.log_text(step, text))

    def finish(self, result: Result) -> None:
        self._each(lambda each: each.finish(result))


def _named(split: str, metrics: Metrics) -> dict[str, float]:
    return {f"{split}/{name}": value for name, value in metrics.items() if value is not None}


class TensorBoardLogger(Logger):
    def __init__(self) -> None:
        self._events = require("tensorboard.compat.proto.event_pb2", "logging to TensorBoard")
        # Its EventFileWriter has a thread, which a full disk would end with a traceback.
        self._records = require("tensorboard.summary.writer.record_writer", "logging to TensorBoard")

    def start(self, folder: Path, config: Mapping[str, object], step: int) -> None:
        now = time.time_ns()  # TensorBoard reads the files in the order of their names
        self._path = folder / "tensorboard" / f"events.out.tfevents.{now // 10**9}.{now % 10**9:09d}"
        self._path.parent.mkdir(exist_ok=True)
        self._write(self._events.Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This makes TensorBoard drop what a killed process logged after its last checkpoint.
        event = self._event(step + 1)
        event.session_log.status = self._events.SessionLog.START
        self._write(event)

    def _write(self, event: Any) -> None:
        with self._path.open("ab") as file:
            self._records.RecordWriter(file).write(event.SerializeToString())

    def _event(self, step: int) -> Any:
        return self._events.Event(wall_time=time.time(), step=step)

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        event = self._event(step)
        for name, value in _named(split, metrics).items():
            event.summary.value.add(tag=name, simple_value=value)
        self._write(event)

    def log_text(self, step: int, text: str) -> None:
        event = self._event(step)
        value = event.summary.value.add(tag="sample")
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = "DT_STRING"
        block = "\n".join(f"    {line}" for line in text.split("\n"))  # or it would be read as Markdown
        value.tensor.string_val.append(block.encode(errors="replace"))
        self._write(event)


class MLflowLogger(Logger):
    """MLflow's own variables choose the store and the experiment.

    Its client retries for minutes where a server is down, so it is called in a thread.
    """

    def __init__(self) -> None:
        self._mlflow = require("mlflow", "logging to MLflow", extra="mlflow")

    def start(self, folder: Path, config: Mapping[str, object], step: int) -> None:
        self._thread = disk.Background(backlog=1 << 20)
        self._unsent: deque[object] = deque()
        self._later(lambda: self._open(folder, config))

    def _later(self, job: Callable[[], None]) -> None:
        self._thread.submit(lambda: job)

    def _open(self, folder: Path, config: Mapping[str, object]) -> None:
        self._client = client = self._mlflow.MlflowClient()
        note = folder / "mlflow-run-id"
        if note.exists():
            run = client.get_run(note.read_text().strip())
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            run = client.create_run(self._experiment(), run_name=folder.resolve().name)
            disk.replace_file(note, run.info.run_id)
        self._run_id = run.info.run_id
        # A parameter cannot change in MLflow, so what a resume changes becomes a tag.
        values, stored, entities = dict(_flat(config)), run.data.params, self._mlflow.entities
        client.log_batch(
            self._run_id,
            params=[entities.Param(key, value) for key, value in values.items() if key not in stored],
            tags=[entities.RunTag(key, value) for key, value in values.items() if stored.get(key, value) != value],
        )

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fastnn"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        now = time.time_ns() // 10**6
        self._unsent.extend(
            self._mlflow.entities.Metric(name, value, now, step) for name, value in _named(split, metrics).items()
        )
        self._later(self._send)

    def _send(self) -> None:
        """All that has piled up, in one request: rows may come faster than a server answers."""
        if batch := [self._unsent.popleft() for _ in range(len(self._unsent))]:
            self._client.log_batch(self._run_id, metrics=batch)

    def log_text(self, step: int, text: str) -> None:
        self._later(lambda: self._client.log_text(self._run_id, text, f"samples/step-{step:08d}.txt"))

    def finish(self, result: Result) -> None:
        status = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}[result.status]
        done = threading.Event()
        self._later(lambda: self._client.set_terminated(self._run_id, status))
        self._later(done.set)
        deadline = time.monotonic() + _PATIENCE_SECONDS[result.status]
        try:
            while not done.wait(0.02):
                self._thread.check()
                if time.monotonic() > deadline:
                    raise TimeoutError("the server has not answered")
        finally:
            self._thread.close()


def _flat(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, str(value).encode(errors="backslashreplace").decode()


class WandbLogger(Logger):
    """Its own variables choose the project and the mode, as WANDB_MODE=offline does."""

    def __init__(self) -> None:
        self._wandb = require("wandb", "logging to Weights & Biases", extra="wandb")

    def start(self, folder: Path, config: Mapping[str, object], step: int) -> None:
        note = folder / "wandb-run-id"
        if not note.exists():
            disk.replace_file(note, uuid.uuid4().hex[:12])
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "fastnn",
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
            dir=os.environ.get("WANDB_DIR") or folder,
            id=note.read_text().strip(),
            resume="allow",
            reinit="create_new",  # a notebook's own run is left alone
            config=dict(config),
            allow_val_change=True,
            settings=self._wandb.Settings(console="off", quiet=True, finish_timeout=_PATIENCE_SECONDS["finished"]),
        )

    def log_metrics(self, step: int, split: str, metrics: Metrics) -> None:
        self._run.log(_named(split, metrics), step=step)

    def log_text(self, step: int, text: str) -> None:
        self._run.log({"sample": text}, step=step)

    def finish(self, result: Result) -> None:
        self._run.finish(exit_code=int(result.status == "failed"))


_BUILT_IN = {"tensorboard": TensorBoardLogger, "mlflow": MLflowLogger, "wandb": WandbLogger}


def configured(settings: TrainSettings) -> list[Logger]:
    """A client that is not installed is refused here, before training."""
    names = dict.fromkeys([*settings.loggers, *["tensorboard"] * settings.tensorboard])
    try:
        return [_BUILT_IN[name]() for name in names]
    except UserError as error:
        raise UserError(str(error), ("train", "loggers" if settings.loggers else "tensorboard")) from None
