"""Evaluation over the whole validation set: replayed on the device, read once, and summed in float64."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays, dtypes, random
from fastnn.core.arrays import Destination, Formula
from fastnn.core.backend import Backend
from fastnn.core.modes import no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import IGNORED, Dataset
from fastnn.errors import UserError
from fastnn.nn import Module
from fastnn.nn.objective import Objective
from fastnn.ops.clock import write_step_row
from fastnn.step.compile import Compiled
from fastnn.step.options import Compute
from fastnn.trainer.world import World
from fastnn.zoo.shapes import evaluating

_COUNTS = Formula(lambda target: target != IGNORED)
_LOSS, _WEIGHT, _CORRECT, _COUNTED, _KEPT = range(5)  # a sample's columns; its targets and its guesses come last
_MAX_KEPT_VALUES = 64  # of a regression's sample
_LARGEST_EXPONENT = 700
_AHEAD = 32  # batches between waits for the device, so that a request to stop is seen soon


@dataclass(frozen=True)
class Evaluation:
    """The arrays have an entry for each validation sample. Only a classifier has `labels` and `guesses`."""

    metrics: dict[str, float]
    samples: np.ndarray
    losses: np.ndarray
    labels: np.ndarray | None = None
    guesses: np.ndarray | None = None


class Evaluator:
    """It reads the model's weights in place, so one evaluator serves a whole run. `batch_size` is per rank."""

    def __init__(
        self,
        model: Module,
        objective: Objective,
        dataset: Dataset,
        backend: Backend,
        compute: Compute,
        batch_size: int,
        world: World | None = None,
        recordable: bool = True,
    ) -> None:
        self.model, self.objective, self.dataset = model, objective, dataset
        self.backend, self.compute, self.world = backend, compute, world or World()
        self.size = max(1, min(batch_size, math.ceil(dataset.val_samples / self.world.size)))
        self.batches = dataset.eval_batches("val", backend, self.size, self.world.shard)
        targets, task = self.batches.specs["target"], dataset.info.task
        self._has_classes = not dtypes.is_float(targets.dtype)
        self._classifies = task == "classification" and self._has_classes and targets.ndim == 1
        in_same_units = task == "regression" and not objective.needs_raw_targets
        regresses = in_same_units and targets.size <= self.size * _MAX_KEPT_VALUES
        self._kept = targets.size // self.size if self._classifies or regresses else 0
        self.key = backend.upload(np.zeros(2, np.int64))
        self.table = backend.empty((max(1, len(self.batches)), _KEPT + 2 * self._kept, self.size), dtypes.float32)
        self._scores = Compiled(self._score, compute.fusion)
        self._scores.recordable = recordable
        with evaluating(model), self._modes():
            self._scores.record(
                *(Tensor(Spec(spec.shape, spec.dtype, backend)) for spec in self.batches.specs.values())
            )
        replayed = compute.replay and self._scores.recordable and len(self.batches)
        self._launch = backend.replayable(self._work, rehearse=False) if replayed else self._work
        if replayed:  # so that its kernels compile beside the training step's
            self.batches.prepare(0)
            with evaluating(model):
                backend.rehearse(self._work)

    @contextmanager
    def _modes(self) -> Iterator[None]:
        with no_grad(), self.compute.active(), random.keyed(self.backend, self.key, samples=self.size):
            yield

    def _score(self, *batch: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model(*batch[:-1])
        scores = tuple(self.objective(outputs, batch[-1], summed=False))
        return (*scores, outputs.argmax(-1) if self._classifies else outputs) if self._kept else scores

    def _work(self) -> None:
        with no_grad(), random.keyed(self.backend, self.key, samples=self.size):
            batch = list(self.batches.batch(self.key).values())
        with self._modes():
            scores = [score.array for score in self._scores(*batch)]
        row, targets = arrays.empty(self.table, self.table.shape[1:]), batch[-1].array
        counted = arrays.pointwise(_COUNTS, targets, dtype=dtypes.float32) if self._has_classes else scores[_WEIGHT]
        for column, values in enumerate([*scores[:_COUNTED], counted]):
            values = arrays.reshape(values, (self.size, values.size // self.size))
            if values.size == self.size:
                arrays.assign(row[column], values[:, 0])
            else:
                arrays.reduce(values, "sum", (1,), Destination(row[column]))
        for index, values in enumerate([targets, scores[-1]] if self._kept else []):
            first = _KEPT + index * self._kept
            arrays.assign(row[first : first + self._kept], arrays.reshape(values, (self.size, self._kept)).T)
        write_step_row(self.table, self.key, row)
        arrays.store(Destination(self.key[1:], add=True), 1)

    def run(self) -> Evaluation:
        evaluation = self.run_unless(lambda: False)
        assert evaluation is not None
        return evaluation

    def run_unless(self, stopped: Callable[[], object]) -> Evaluation | None:
        """None, on every rank, if `stopped()` became true on any of them."""
        shares = self.world.gather(self._own_share(stopped))
        if any(share is None for share in shares):
            return None
        samples, columns = (np.concatenate(parts, axis=-1) for parts in zip(*filter(None, shares), strict=True))
        return self._sum_up(samples, columns.astype(np.float64))

    def _own_share(self, stopped: Callable[[], object]) -> tuple[np.ndarray, np.ndarray] | None:
        """This rank's sample numbers, and their columns."""
        self.backend.write(self.key, np.zeros(2, np.int64))
        samples, caught_up = [np.empty(0, np.int64)], None
        with evaluating(self.model), np.errstate(all="ignore"):
            for step in range(len(self.batches)):
                if stopped():
                    return None
                self.batches.prepare(step)
                self._launch()
                samples.append(self.batches.sample_ids(step))
                if step % _AHEAD == _AHEAD - 1:
                    earlier, caught_up = caught_up, self.backend.download_later(self.key)
                    if earlier:
                        earlier()
        real = np.arange(self.size) < np.array([len(ids) for ids in samples[1:]], np.int64)[:, None]
        return np.concatenate(samples), self.backend.download(self.table)[: len(real)].transpose(1, 0, 2)[:, real]

    def _sum_up(self, samples: np.ndarray, columns: np.ndarray) -> Evaluation:
        with np.errstate(all="ignore"):
            loss, weight, correct, counted = columns[:_KEPT].sum(axis=1).tolist()
        if not weight > 0:
            raise UserError("no validation target counts: there are none, or every one is ignored", ("data",))
        metrics = {"loss": loss / weight}
        if self.objective.has_accuracy:
            metrics["accuracy"] = correct / counted
        own = self.objective.settings
        is_likelihood = self.objective.name == "cross_entropy" and not (own.label_smoothing or own.class_weights)
        if self.dataset.info.task == "language_model" and is_likelihood and metrics["loss"] < _LARGEST_EXPONENT:
            metrics["perplexity"] = math.exp(metrics["loss"])
        targets, guesses = columns[_KEPT : _KEPT + self._kept], columns[_KEPT + self._kept :]
        if self._classifies:
            labels, guesses = targets[0].astype(np.int64), guesses[0].astype(np.int64)
            return Evaluation(metrics, samples, columns[_LOSS], labels, guesses)
        if self._kept and math.isfinite(loss):
            in_own_units = self.dataset.preprocessor.target_values
            errors = in_own_units(guesses.T) - in_own_units(targets.T)
            metrics |= {"mae": float(np.abs(errors).mean()), "rmse": float(np.sqrt(np.square(errors).mean()))}
        return Evaluation(metrics, samples, columns[_LOSS])

    def close(self) -> None:
        self.batches.close()
