"""The training loop. It queues steps in chunks, and reads each chunk's records while the next one runs."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from fastnn.errors import LoaderError, UserError
from fastnn.step.train import Record
from fastnn.trainer.assemble import TrainSetup
from fastnn.trainer.eval_history import EvalHistory
from fastnn.trainer.evaluate import Evaluator
from fastnn.trainer.health import AnomalyWatch, DivergenceError, check_skipped
from fastnn.trainer.journal import Journal
from fastnn.trainer.signals import StopRequest
from fastnn.trainer.world import World

# A chunk is long enough to hide the host's work on the one before, and short enough to answer a signal soon.
_CHUNK_SECONDS = (0.025, 0.1)
_MAX_CHUNK = 256


def evaluator_for(setup: TrainSetup, world: World | None = None) -> Evaluator:
    train, step = setup.config.train, setup.step
    size = train.eval_batch_size or max(end - start for start, end in step.micro_batches)
    return Evaluator(
        setup.model, setup.task, setup.dataset, setup.backend, setup.compute, size, world, step.loss.recordable
    )


class Loop:
    """`saved` says whether the step that it starts from has a checkpoint."""

    def __init__(
        self,
        setup: TrainSetup,
        evaluator: Evaluator,
        journal: Journal,
        world: World,
        stop: StopRequest,
        history: EvalHistory,
        saved: bool,
        detect_anomaly: bool = False,
    ) -> None:
        self.setup, self.evaluator, self.journal, self.world, self.stop = setup, evaluator, journal, world, stop
        self.step, self.settings, self.history = setup.step, setup.config.train, history
        assert self.settings.eval_every and self.settings.checkpoint_every
        self.eval_every, self.checkpoint_every = self.settings.eval_every, self.settings.checkpoint_every
        self.watch = AnomalyWatch(setup.model, setup.step) if detect_anomaly else None
        self.signal = 0  # that all ranks have agreed to stop for
        self.checked = self.step.step  # every step up to this one was sound
        self._saved = (self.step.step, history) if saved else None
        self._chunk = 1

    @property
    def finished(self) -> bool:
        """The last step is done and evaluated, or evaluations have stopped improving."""
        at_end = self.step.step >= self.setup.total_steps or self.history.is_stalled(self.settings)
        return at_end and self.history.evaluated_step == self.step.step

    def run(self, stop_after: int | None = None) -> None:
        end = min(self.setup.total_steps, stop_after or self.setup.total_steps)
        self._pause()  # a signal may have cut this step's evaluation short
        while self.step.step < end and not (self.signal or self.finished):
            done = self.step.step
            with np.errstate(all="ignore"):  # the records tell of a NaN
                self._train_until(min(end, _next(done, self.eval_every), _next(done, self.checkpoint_every)))
            self._pause()
        self._save()

    def _train_until(self, end: int) -> None:
        """Or until a signal. Afterwards the device is idle and every record is checked."""
        step = self.step
        unread: Callable[[], list[Record]] | None = None
        while step.step < end and not self.signal:
            started, count = time.perf_counter(), min(self._chunk, end - step.step)
            if self.watch:
                step.run()
                self._read(step.collect())
            else:
                with self._saving_if_data_fails(unread or list):
                    for _ in range(count):
                        step.run()
                earlier, unread = unread, step.collect()
                if earlier:
                    self._read(earlier)
            seconds = time.perf_counter() - started
            votes = self.world.gather((self.stop.signal, seconds))
            self.signal = max(signal for signal, _ in votes)
            if not self.watch and count == self._chunk and (earlier or votes[0][1] > _CHUNK_SECONDS[1]):
                self._pace(votes[0][1])
            if last := step.step == end or bool(self.signal):
                self._read(unread or list)
            self.journal.timed(step.step, count, time.perf_counter() - started, pause=last)

    @contextmanager
    def _saving_if_data_fails(self, unread: Callable[[], list[Record]] = list) -> Iterator[None]:
        """A file that vanishes costs no steps. A recorded model raises nothing, so the last step was whole."""
        try:
            yield
        except (UserError, LoaderError):
            if self.world.size == 1 and self.step.loss.recordable and self.step.step:
                self._read(unread)
                self._read(self.step.collect())
                self._save()
            raise

    def _pace(self, seconds: float) -> None:
        if seconds < _CHUNK_SECONDS[0]:
            self._chunk = min(2 * self._chunk, _MAX_CHUNK)
        elif seconds > _CHUNK_SECONDS[1]:
            self._chunk = max(self._chunk // 2, 1)

    def _read(self, collected: Callable[[], list[Record]]) -> None:
        records, sound = collected(), 0
        try:
            for record in records:
                if not record.applied:
                    check_skipped(record, self.setup.compute.precision == "fp16", self.watch)
                sound += 1
        finally:
            self.checked += sound
            self.journal.steps_done(records[:sound])

    def _pause(self) -> None:
        step = self.step.step
        due = step % self.eval_every == 0 or step == self.setup.total_steps
        if step and due and self.history.evaluated_step != step and not self.signal:
            self._evaluate(step)
        if step and (step % self.checkpoint_every == 0 or step == self.history.best_step):
            self._save()

    def _evaluate(self, step: int) -> None:
        with self._saving_if_data_fails(), self.setup.ema.swapped() if self.setup.ema else nullcontext():
            self.world.adopt_leaders(self.setup.model.buffers())  # so that all score the model that is saved
            evaluation = self.evaluator.run_unless(lambda: self.stop.signal)
            self.signal = max(self.world.gather(self.stop.signal))
            if evaluation is None:
                return
            if not math.isfinite(evaluation.metrics["loss"]):
                raise DivergenceError(step, f"the validation loss is {evaluation.metrics['loss']}")
            self.history = self.history.after(step, evaluation.metrics, self.settings, evaluation.thresholds)
            self.journal.evaluated(step, evaluation, self.history, self.finished)

    def _save(self) -> None:
        if self._saved != (self.step.step, self.history):
            self._saved = self.step.step, self.history
            self.journal.save(*self._saved)


def _next(step: int, every: int) -> int:
    return (step // every + 1) * every
