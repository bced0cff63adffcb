"""All that a run writes and shows as it goes. Only the leading rank's journal does anything."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastnn.config import own_code, to_mapping
from fastnn.errors import RunError
from fastnn.step.train import Record
from fastnn.tasks import TASKS
from fastnn.tasks.base import Evaluation
from fastnn.trainer import disk
from fastnn.trainer.assemble import TrainSetup
from fastnn.trainer.checkpoint import MODEL, Checkpoint, write_checkpoint
from fastnn.trainer.eval_history import EvalHistory
from fastnn.trainer.folder import EVALUATION, METRICS, SAMPLES, TIMING, Result, Row, RunFolder, Status, write_summary
from fastnn.trainer.health import check_weights
from fastnn.trainer.loggers import Logger, Loggers
from fastnn.trainer.progress import Progress, metrics_text
from fastnn.trainer.report import Describer, Reporter
from fastnn.trainer.state import LiveState
from fastnn.zoo import base_model

_BACKLOG_BYTES = 1 << 28  # small checkpoints may queue up to this much, and large ones wait for the one before
_TIMING_SECONDS = 2.0
_REPORT_PATIENCE = {"finished": 300.0, "interrupted": 10.0, "failed": 10.0}


class Journal:
    def steps_done(self, records: Sequence[Record]) -> None:
        """They have been checked."""

    def timed(self, step: int, steps: int, seconds: float, pause: bool) -> None:
        """The `steps` up to `step` took `seconds`. With `pause`, something other than a step comes next."""

    def evaluated(self, step: int, evaluation: Evaluation, history: EvalHistory, last: bool) -> None:
        """The model still holds the weights that were evaluated."""

    def save(self, step: int, history: EvalHistory) -> None:
        """Every step up to `step` has been through `steps_done`."""

    def finish(self, status: Status, step: int, history: EvalHistory, error: str | None = None) -> Result | None:
        """Wait for what is being written."""

    def give_up(self, step: int, history: EvalHistory) -> None:
        """Instead of `finish`, without waiting for anything."""

    def close(self) -> None:
        """Stop the thread and the process that it started."""


class RunJournal(Journal):
    def __init__(
        self, setup: TrainSetup, state: LiveState, folder: RunFolder, history: EvalHistory, loggers: Sequence[Logger]
    ) -> None:
        self.setup, self.state, self.folder, self.loggers = setup, state, folder, Loggers(loggers)
        self.settings, self.config, step = setup.config.train, to_mapping(setup.config), setup.step.step
        self.files = setup.dataset.preprocessor.files() | own_code.copies(setup.config.code_files)
        self.files |= base_model.files(setup.config.model)
        self.parameters = sum(parameter.numel() for parameter in setup.model.parameters())
        self._started = time.monotonic() - folder.seconds_so_far()
        self._window = 0, 0.0  # steps and seconds since the last row of timing.jsonl
        self._paces: list[tuple[float, int]] = []  # each row's seconds a step, and its steps
        self._sample = setup.task.sampler(
            setup.model, setup.dataset, self.settings.sample, setup.compute, setup.config.seed
        )
        self._describer = Describer(setup)
        write_summary(self._result("running", step, history))
        self.loggers.start(folder.path, self.config, step)
        self.writer = disk.Background(min(8, max(1, _BACKLOG_BYTES // state.size)))
        self.reporter = Reporter(folder.path) if self.settings.report else None
        self.progress = Progress(step, setup.total_steps)

    def _lr(self, step: int) -> float:
        return self.setup.config.optimizer.lr * self.setup.rate(step - 1)

    def steps_done(self, records: Sequence[Record]) -> None:
        self.writer.check()
        every, total, rows = self.settings.log_every, self.setup.total_steps, []
        for record in records:
            if record.step % every == 0 or record.step == total:
                row = {"step": record.step, "split": "train", "loss": record.loss, "lr": self._lr(record.step)}
                row["grad_norm"] = record.grad_norm if record.applied else None
                if self.setup.compute.precision == "fp16":
                    row["loss_scale"] = record.loss_scale
                for name, value in zip(self.setup.logged, record.logged, strict=False):
                    row[name] = value if math.isfinite(value) else None
                rows.append(row)
        self._log(rows)
        if records:
            steps, seconds = self._window
            pace = self._paces[-1][0] if self._paces else seconds / steps if steps else None
            self.progress.advance(records[-1].step, records[-1].loss, self._lr(records[-1].step), pace)

    def _log(self, rows: Sequence[Row]) -> None:
        self.folder.append(METRICS, rows)
        for row in rows:
            metrics = {key: value for key, value in row.items() if key not in ("step", "split")}
            self.loggers.log_metrics(row["step"], row["split"], metrics)

    def timed(self, step: int, steps: int, seconds: float, pause: bool) -> None:
        steps, seconds = self._window = self._window[0] + steps, self._window[1] + seconds
        if not steps or not (pause or seconds >= _TIMING_SECONDS):
            return
        self._window = 0, 0.0
        self._paces.append((seconds / steps, steps))
        samples, info = self.settings.batch_size * steps / seconds, self.setup.dataset.info
        row = {"step": step, "seconds": self._seconds(), "step_ms": round(1000 * seconds / steps, 4)}
        row["samples_per_second"] = round(samples, 2)
        if TASKS[info.task].writes_text:
            row["tokens_per_second"] = round(samples * info.input_shape[0], 2)
        self.folder.append(TIMING, [row])
        if not pause and self.reporter and self.reporter.is_due():
            self.reporter.redraw()

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def evaluated(self, step: int, evaluation: Evaluation, history: EvalHistory, last: bool) -> None:
        self._log([{"step": step, "split": "val", **evaluation.metrics}])
        best = " (best)" if history.best_step == step else ""
        self.progress.say(f"step {step}/{self.setup.total_steps}: val {metrics_text(evaluation.metrics)}{best}")
        if self._sample:
            self.folder.append(SAMPLES, [{"step": step, "text": (text := self._sample())}])
            self.loggers.log_text(step, text)
        if last or (self.reporter and self.reporter.is_due()):
            described = self._describer.describe(step, evaluation)  # in this thread, since it calls the user's data set
            self.writer.submit(lambda: lambda: self._publish(described, step, history, last))

    def _publish(self, described: str, step: int, history: EvalHistory, last: bool) -> None:
        disk.replace_file(self.folder.path / EVALUATION, described)
        if self.reporter and not last:
            write_summary(self._result("running", step, history))
            self.reporter.redraw()

    def save(self, step: int, history: EvalHistory) -> None:
        setup, folder = self.setup, self.folder
        facts = self.config, setup.compute.precision, setup.dataset.info, setup.dataset.fingerprint
        epoch = setup.dataset.steps_per_epoch(self.settings.batch_size)
        checkpoint = Checkpoint(folder.checkpoint_path(step), step, setup.total_steps, *facts, history, epoch)

        def prepare() -> Callable[[], None]:
            snapshot = self.state.snapshot()

            def write() -> None:
                tensors = snapshot()
                check_weights(step, {name: tensors[MODEL][name] for name in self.state.parameter_names})
                folder.sync_logs()
                write_checkpoint(checkpoint, tensors, self.files, lambda: not self.writer.abandoned)
                if not self.writer.abandoned:
                    folder.prune(self.settings.keep_checkpoints, history.best_step)
                    write_summary(self._result("running", step, history))

            return write

        self.writer.submit(prepare)

    def _result(self, status: Status, step: int, history: EvalHistory) -> Result:
        paces = sorted(self._paces)  # the median step, since the first also compiles kernels
        counts = np.cumsum([steps for _, steps in paces])
        pace = paces[int(np.searchsorted(counts, counts[-1] / 2))][0] if paces else None
        return replace(
            self.folder.result(status, step, self.setup.total_steps, history, self.settings.best_metric),
            task=self.setup.task.name,
            parameters=self.parameters,
            seconds=self._seconds(),
            step_ms=pace and round(1000 * pace, 4),
        )

    def finish(self, status: Status, step: int, history: EvalHistory, error: str | None = None) -> Result:
        self.writer.wait()
        if error is None:
            self.writer.check()
        self.progress.close()
        result = replace(self._result(status, step, history), error=error)
        try:
            write_summary(result)
        except RunError:
            if error is None:  # otherwise the first failure is the one to tell
                raise
        self.loggers.finish(result)
        if self.reporter:
            self.reporter.finish(_REPORT_PATIENCE[status])
        return result

    def give_up(self, step: int, history: EvalHistory) -> None:
        self.writer.close()
        with suppress(RunError):
            write_summary(self._result("interrupted", step, history))

    def close(self) -> None:
        self.writer.close()
        self.progress.close()
        if self.reporter:
            self.reporter.close()
