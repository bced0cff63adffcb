"""Samples that live on the device, and are gathered into batches inside the step."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import IGNORED, Batches, DataInfo, Dataset, Fields, Preprocessor, Shard, Split, ValidationBatches
from fastnn.data.order import WINDOW, InTurn, Order, Shuffled, Weighted, whole_batches_in
from fastnn.ops.clock import read_step_row
from fastnn.ops.embedding import take_rows


class IdTable:
    """The sample numbers of a window of steps, on the device: a `StepTable` whose rows are computed all at once."""

    def __init__(self, backend: Backend, rows: Callable[[int, int], np.ndarray]) -> None:
        self.backend, self.rows, self._window = backend, rows, 0
        self.array = backend.upload(np.ascontiguousarray(rows(0, WINDOW), dtypes.int64))

    def prepare(self, step: int) -> None:
        if step // WINDOW != self._window:
            self._window = step // WINDOW
            self.backend.write(self.array, np.ascontiguousarray(self.rows(self._window * WINDOW, WINDOW), dtypes.int64))

    def read(self, key: Array) -> Array:
        return read_step_row(self.array, key, self.backend.empty(self.array.shape[1:], dtypes.int64))


@dataclass(frozen=True)
class Samples:
    inputs: np.ndarray
    targets: np.ndarray
    extra: Fields = field(default_factory=dict)  # the model's keyword arguments

    def fields(self) -> Fields:
        return {"input": self.inputs, **self.extra, "target": self.targets}

    def take(self, ids: np.ndarray) -> "Samples":
        return Samples(self.inputs[ids], self.targets[ids], {name: part[ids] for name, part in self.extra.items()})

    def with_padding(self) -> "Samples":
        """One more sample at the end, to fill the last batch. As a class, its target does not count."""
        target = np.full_like(self.targets[:1], IGNORED if self.targets.dtype.kind == "i" else 0)
        extra = {name: np.concatenate([part, part[:1]]) for name, part in self.extra.items()}
        return Samples(np.concatenate([self.inputs, self.inputs[:1]]), np.concatenate([self.targets, target]), extra)


def batch_dtype(stored: np.ndarray) -> dtypes.DType:
    return dtypes.float32 if stored.dtype.kind == "f" else dtypes.int64


class RowBatches(Batches):
    def __init__(self, backend: Backend, samples: Samples, order: Order) -> None:
        fields = samples.fields()
        self.specs = {name: Spec((order.size, *part.shape[1:]), batch_dtype(part)) for name, part in fields.items()}
        self._gathered, self.first_sample = self.specs, order.first_sample
        self._tables = [backend.upload(np.ascontiguousarray(part).reshape(len(part), -1)) for part in fields.values()]
        self._ids = IdTable(backend, order.ids)

    def prepare(self, step: int) -> None:
        self._ids.prepare(step)

    def batch(self, key: Array) -> dict[str, Tensor]:
        ids = self._ids.read(key)
        return {
            name: Tensor(take_rows(table, ids, spec.dtype).reshape(spec.shape))
            for table, (name, spec) in zip(self._tables, self._gathered.items(), strict=True)
        }


class Validation(ValidationBatches):
    def __init__(self, batches: Batches, order: InTurn) -> None:
        self._batches, self._order, self.specs = batches, order, batches.specs

    def __len__(self) -> int:
        return self._order.steps

    def sample_ids(self, step: int) -> np.ndarray:
        ids = self._order.ids(step, 1)[0]
        return ids[ids < self._order.samples]

    def prepare(self, step: int) -> None:
        self._batches.prepare(step)

    def batch(self, key: Array) -> dict[str, Tensor]:
        return self._batches.batch(key)

    def close(self) -> None:
        self._batches.close()


class SampleDataset(Dataset):
    """Separate samples, shuffled for each epoch."""

    @abstractmethod
    def batches(self, backend: Backend, order: Order, split: Split) -> Batches: ...

    def steps_per_epoch(self, batch_size: int) -> int:
        return whole_batches_in(self.train_samples, batch_size)

    def train_batches(self, backend: Backend, batch_size: int, seed: int, shard: Shard) -> Batches:
        return self.batches(backend, Shuffled(self.train_samples, batch_size, seed, shard), "train")

    def weighted_batches(
        self, weights: np.ndarray, backend: Backend, batch_size: int, seed: int, shard: Shard
    ) -> Batches:
        return self.batches(backend, Weighted(weights, batch_size, seed, shard), "train")

    def eval_batches(self, split: Split, backend: Backend, batch_size: int, shard: Shard) -> ValidationBatches:
        order = InTurn(self.sizes[split], batch_size, shard)
        return Validation(self.batches(backend, order, split), order)


class ArrayDataset(SampleDataset):
    """Inputs and targets that are ready for the model."""

    def __init__(
        self,
        info: DataInfo,
        splits: Mapping[Split, Samples],
        preprocessor: Preprocessor,
        fingerprint: str,
        source: Path | None = None,
    ) -> None:
        self.info, self.preprocessor, self.fingerprint, self.source = info, preprocessor, fingerprint, source
        self.splits, self.sizes = splits, {split: len(samples.inputs) for split, samples in splits.items()}

    def samples(self, split: Split) -> Samples:
        """What an `Order` of that split indexes."""
        return self.splits[split] if split == "train" else self.splits[split].with_padding()

    def targets(self, split: Split) -> np.ndarray:
        return self.splits[split].targets

    def batches(self, backend: Backend, order: Order, split: Split) -> Batches:
        return RowBatches(backend, self.samples(split), order)
