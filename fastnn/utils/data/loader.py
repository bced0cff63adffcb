"""`DataLoader`: batches from a data set, made in this process or ahead of time by workers."""

from __future__ import annotations

import itertools
import multiprocessing
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, NamedTuple, cast

import numpy as np

from fastnn.core.generator import Generator
from fastnn.core.random import manual_seed
from fastnn.core.tensor import Tensor, tensor
from fastnn.errors import ShapeError
from fastnn.ops.constructors import from_numpy, randint
from fastnn.ops.functions import stack
from fastnn.utils.data.datasets import Dataset, IterableDataset, Sample, Subset, TensorDataset
from fastnn.utils.data.samplers import BatchSampler, RandomSampler, SequentialSampler, batches_of, count_batches

Batch = Any  # whatever `collate_fn` makes


def default_collate(batch: Sequence[Any]) -> Batch:
    """Stacks tensors, arrays and numbers, inside any nest of dicts, tuples and lists. Text stays a list."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor | np.ndarray | np.generic | int | float):
        if len(shapes := {np.shape(each) for each in batch}) > 1:
            raise ShapeError(f"samples of shapes {sorted(shapes)} make no batch: pad them in a collate_fn")
        if not isinstance(first, Tensor):
            return from_numpy(np.stack(batch))
        on_host = not any(each.is_cuda or each.requires_grad for each in batch)
        return from_numpy(np.stack([each.array for each in batch])) if on_host else stack(batch)
    if isinstance(first, Mapping):
        return {key: default_collate([each[key] for each in batch]) for key in first}
    if not isinstance(first, Sequence):
        raise TypeError(f"a batch cannot hold a {type(first).__name__}: return an array, or give a collate_fn")
    if len(lengths := set(map(len, batch))) > 1:
        raise ShapeError(f"samples of lengths {sorted(lengths)} make no batch: pad them in a collate_fn")
    fields = [default_collate(each) for each in zip(*batch, strict=True)]
    return type(first)(*fields) if hasattr(first, "_fields") else fields


def _converted(sample: object) -> Batch:
    """One sample, with its arrays as tensors."""
    if isinstance(sample, Mapping):
        return {key: _converted(each) for key, each in sample.items()}
    if isinstance(sample, list | tuple):
        return type(sample)(*map(_converted, sample)) if hasattr(sample, "_fields") else list(map(_converted, sample))
    return tensor(sample) if isinstance(sample, np.ndarray | np.number) else sample


class DataLoader(Generic[Sample]):
    """Workers start with each pass, and take the batches in turn, so a seed gives the same batches every time.

    `pin_memory` and `persistent_workers` are hints about speed, which are accepted and change nothing.
    """

    def __init__(
        self,
        dataset: Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Batch] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | None = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        self._streams = isinstance(dataset, IterableDataset)
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if orders > (0 if self._streams else 1):
            raise ValueError("give at most one of shuffle, sampler and batch_sampler, and none for an IterableDataset")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("a batch_sampler makes the batches: leave out batch_size and drop_last")
        if sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.batch_size = batch_size if batch_sampler is None else None
        if self.batch_size is not None:
            batch_sampler = BatchSampler(sampler, self.batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler, self.drop_last = dataset, sampler, batch_sampler, drop_last
        self.collate_fn: Callable[[Any], Batch] = collate_fn or (
            _converted if batch_sampler is None else default_collate
        )
        self.num_workers, self.prefetch_factor, self.timeout = num_workers, prefetch_factor or 2, timeout
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context
        self.generator = generator

    def __len__(self) -> int:
        if self._streams:
            return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(cast(Sized, self._requests()))

    def __iter__(self) -> Iterator[Batch]:
        if self.num_workers:
            return self._from_workers()
        return self._stream() if self._streams else map(self._fetch, self._requests())

    def _requests(self) -> Iterable[Any]:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _stream(self) -> Iterator[Batch]:
        samples = iter(cast(IterableDataset[Sample], self.dataset))
        return map(
            self.collate_fn, batches_of(samples, self.batch_size, self.drop_last) if self.batch_size else samples
        )

    def _fetch(self, request: Any) -> Batch:
        if self.batch_sampler is None:
            return self.collate_fn(self.dataset[request])
        dataset: Any = self.dataset
        while type(dataset) is Subset:
            dataset, request = dataset.dataset, [dataset.indices[index] for index in request]
        if type(dataset) is TensorDataset and self.collate_fn is default_collate:
            return list(dataset[[int(index) for index in request]])  # one look-up for the whole batch
        return self.collate_fn([dataset[index] for index in request])

    def _from_workers(self) -> Iterator[Batch]:
        seed, context = (
            int(randint(2**31, (), generator=self.generator)),
            multiprocessing.get_context(self.multiprocessing_context),
        )
        with ExitStack() as undo:
            workers = []
            for number in range(self.num_workers):
                info = WorkerInfo(number, self.num_workers, seed + number, self.dataset)
                workers.append(ProcessPoolExecutor(1, context, _start_worker, (self, info)))
                undo.callback(workers[-1].shutdown, cancel_futures=True)
            requests = itertools.repeat(None) if self._streams else iter(self._requests())
            pending: deque[tuple[ProcessPoolExecutor, Future[list[Batch]]]] = deque()

            def ask(worker: ProcessPoolExecutor) -> None:
                pending.extend((worker, worker.submit(_work, request)) for request in itertools.islice(requests, 1))

            for worker in workers * self.prefetch_factor:
                ask(worker)
            while pending:
                worker, future = pending.popleft()
                for batch in future.result(self.timeout or None):
                    ask(worker)
                    yield batch


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Dataset[Any]


class _Worker:
    """The state of a worker process."""

    info: WorkerInfo | None = None
    loader: DataLoader[Any]
    stream: Iterator[Batch] | None = None


def get_worker_info() -> WorkerInfo | None:
    """None outside a worker."""
    return _Worker.info


def _start_worker(loader: DataLoader[Any], info: WorkerInfo) -> None:
    _Worker.loader, _Worker.info = loader, info
    for seed in (random.seed, np.random.seed, manual_seed):
        seed(info.seed)
    ForkingPickler.register(Tensor, lambda view: (Tensor, (view.numpy(),)))  # without the tensor that it is a view of
    if loader.worker_init_fn:
        loader.worker_init_fn(info.id)


def _work(request: object) -> list[Batch]:
    """One batch, or none at the end of this worker's stream."""
    if not _Worker.loader._streams:
        return [_Worker.loader._fetch(request)]
    _Worker.stream = _Worker.stream or _Worker.loader._stream()
    return list(itertools.islice(_Worker.stream, 1))
