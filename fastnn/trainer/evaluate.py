"""Evaluation over a whole split: replayed on the device, read once, and summed in float64."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from fastnn.core import arrays, dtypes, random
from fastnn.core.arrays import Destination
from fastnn.core.backend import Array, Backend
from fastnn.core.modes import no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import Dataset, Split
from fastnn.errors import UserError
from fastnn.nn import Module
from fastnn.ops.clock import write_step_row
from fastnn.step.compile import Compiled
from fastnn.step.options import Compute
from fastnn.tasks.base import Columns, Evaluation, Summary, Task, per_sample
from fastnn.trainer.world import World
from fastnn.zoo.shapes import evaluating

_LOGGED = "logged "  # sets the columns of a loss's further terms apart from the task's own
_AHEAD = 32  # batches between waits for the device, so that a request to stop is seen soon


class Evaluator:
    """It reads the model's weights in place, so one evaluator serves a whole run. `batch_size` is per rank.

    Each batch leaves a few columns of numbers for each sample in a table on the device; the task sums them up.
    """

    def __init__(
        self,
        model: Module,
        task: Task,
        dataset: Dataset,
        backend: Backend,
        compute: Compute,
        batch_size: int,
        world: World | None = None,
        recordable: bool = True,
        split: Split = "val",
    ) -> None:
        self.model, self.task, self.dataset, self.split = model, task, dataset, split
        self.backend, self.compute, self.world = backend, compute, world or World()
        dataset.require(split)
        self.size = max(1, min(batch_size, math.ceil(dataset.sizes[split] / self.world.size)))
        self.batches = dataset.eval_batches(split, backend, self.size, self.world.shard)
        self.key = backend.upload(np.zeros(2, np.int64))
        self._widths: dict[str, int] = {}  # of the columns; known once the model has been called
        self._table: Array | None = None
        self._scores = Compiled(self._score, compute.fusion)
        self._scores.recordable = recordable
        try:
            self._launch = self._make_launcher()
        except BaseException:
            self.close()
            raise

    def _make_launcher(self) -> Callable[[], None]:
        specs, work = self.batches.specs.values(), functools.partial(self._work, self.size)
        with evaluating(self.model):
            with self._modes(self.size):
                self._scores.record(*(Tensor(Spec(spec.shape, spec.dtype, self.backend)) for spec in specs))
            if not (self.compute.replay and self._scores.recordable and len(self.batches)):
                return work
            self.batches.prepare(0)
            self.backend.rehearse(work)  # so that its kernels compile beside the training step's
        return self.backend.replayable(work, rehearse=False)

    def require_metric(self, name: str) -> None:
        """A user's task may log any, which is known only once the model has been called."""
        logged = [each.removeprefix(_LOGGED) for each in self._widths if each.startswith(_LOGGED)]
        names = ["loss", *self.task.metrics, *logged]
        if name not in names and (self._widths or self.task.criterion is self.task):
            raise UserError(f"{self.task.name} has no {name} here: use {', '.join(names)}", ("train", "best_metric"))

    @contextmanager
    def _modes(self, samples: int) -> Iterator[None]:
        with no_grad(), self.compute.active(), random.keyed(self.backend, self.key, samples=samples):
            yield

    def _score(self, *fields: Tensor) -> tuple[Tensor, ...]:
        batch = dict(zip(self.batches.specs, fields, strict=True))
        losses = self.task.criterion.losses(self.model, batch, summed=False)
        sums = {"loss": losses.loss, "weight": losses.weight} | {
            _LOGGED + name: each for name, each in losses.logged.items()
        }
        columns = {name: per_sample(each) for name, each in sums.items()} | dict(
            self.task.observe(self.model, batch, losses)
        )
        self._widths = {name: math.prod(each.shape[1:]) for name, each in columns.items()}
        return tuple(columns.values())

    def _work(self, samples: int) -> None:
        with no_grad(), random.keyed(self.backend, self.key, samples=self.size):
            batch = self.batches.batch(self.key)
            fields = [batch[name] if samples == self.size else batch[name][:samples] for name in self.batches.specs]
        with self._modes(samples):
            columns = [column.array for column in self._scores(*fields)]
        if self._table is None:
            self._table = self.backend.empty((len(self.batches), self.size, sum(self._widths.values())), dtypes.float32)
        row, first = arrays.empty(self._table, self._table.shape[1:]), 0
        for values, width in zip(columns, self._widths.values(), strict=True):
            arrays.assign(row[:samples, first : first + width], arrays.reshape(values, (samples, width)))
            first += width
        write_step_row(self._table, self.key, row)
        arrays.store(Destination(self.key[1:], add=True), 1)

    def run(self) -> Evaluation:
        evaluation = self.run_unless(lambda: False)
        assert evaluation is not None
        return evaluation

    def try_one_batch(self) -> None:
        self.backend.write(self.key, np.zeros(2, np.int64))
        with evaluating(self.model), np.errstate(all="ignore"):
            self._run_batch(0)
        self.backend.download(self.key)

    def run_unless(self, stopped: Callable[[], object]) -> Evaluation | None:
        """None, on every rank, if `stopped()` became true on any of them."""
        shares = self.world.gather(self._own_share(stopped))
        if any(share is None for share in shares):
            return None
        parts = [share for share in shares if share and len(share[0])]
        if not parts:
            raise UserError(f"the {self.split} split has no samples", ("data",))
        columns = {name: np.concatenate([own[name] for _, own in parts]) for name in parts[0][1]}
        return self._sum_up(np.concatenate([samples for samples, _ in parts]), columns)

    def _run_batch(self, step: int) -> np.ndarray:
        """Returns its samples' numbers."""
        self.batches.prepare(step)
        ids = self.batches.sample_ids(step)
        if self.task.criterion is self.task or len(ids) in (0, self.size):
            self._launch()
        else:  # a user's loss may compare samples with one another, so it must not see the padding
            self._work(len(ids))
        return ids

    def _own_share(self, stopped: Callable[[], object]) -> tuple[np.ndarray, Columns] | None:
        """This rank's sample numbers, and their columns."""
        self.backend.write(self.key, np.zeros(2, np.int64))
        samples: list[np.ndarray] = []
        caught_up: Callable[[], object] | None = None
        with evaluating(self.model), np.errstate(all="ignore"):
            for step in range(len(self.batches)):
                if stopped():
                    return None
                samples.append(self._run_batch(step))
                if step % _AHEAD == _AHEAD - 1:
                    earlier, caught_up = caught_up, self.backend.download_later(self.key)
                    if earlier:
                        earlier()
        if not samples:
            return np.empty(0, np.int64), {}
        assert self._table is not None
        real = np.arange(self.size) < np.array([len(ids) for ids in samples])[:, None]
        columns = np.split(self.backend.download(self._table)[real], np.cumsum([*self._widths.values()])[:-1], axis=1)
        return np.concatenate(samples), dict(zip(self._widths, columns, strict=True))

    def _sum_up(self, samples: np.ndarray, columns: Columns) -> Evaluation:
        with np.errstate(all="ignore"):
            loss, weight = (float(columns[name].sum(dtype=np.float64)) for name in ("loss", "weight"))
            if not weight > 0:
                raise UserError(f"no {self.split} target counts: every one is ignored", ("data",))
            summary = self.task.summarize(columns) if math.isfinite(loss) else Summary()
            logged = {
                name.removeprefix(_LOGGED): float(values.sum(dtype=np.float64)) / weight
                for name, values in columns.items()
                if name.startswith(_LOGGED)
            }
        metrics = {"loss": loss / weight} | {
            name: value for name, value in (summary.metrics | logged).items() if math.isfinite(value)
        }
        count = self.dataset.count(self.split, samples)
        return Evaluation(metrics, summary.details, summary.thresholds, self.split, samples, columns, count)

    def close(self) -> None:
        self.batches.close()
