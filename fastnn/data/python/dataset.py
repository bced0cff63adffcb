"""`data.file`: samples from a class of the user's, or from objects that were given to `fastnn.train`."""

import functools
import hashlib
import inspect
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from fastnn.config import own_code
from fastnn.core.backend import Array, Backend
from fastnn.core.cpu import usable_cores
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data import order, stored
from fastnn.data.base import Batches, Dataset, Fields, ModelNeeds, Preprocessor, Split
from fastnn.data.order import InTurn, Order
from fastnn.data.prefetch import Job, Prefetcher
from fastnn.data.python.preprocessor import PythonPreprocessor
from fastnn.data.python.settings import PythonSettings
from fastnn.data.python.source import KEY, Source, fixed_seeds, seeds_for
from fastnn.data.python.survey import survey
from fastnn.data.python.workers import Load, Workers
from fastnn.data.resident import RowBatches, SampleDataset, Samples
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")

_MOST_WORKERS = 8  # by default
_CHECKED_FIRST = 2048  # samples of each split, before training; the others as they are loaded
_CHUNK, _CHUNK_OF_ARRAYS = 32, 1024
_ALONE_SECONDS = 0.3  # a scan that takes longer goes on in workers
_HELD_OUT = 0.1  # of the training data, where there is no other for validation
_ADVICE = "Raise data.workers if cores are free, or make the data set's __getitem__ quicker."


def open_class(settings: PythonSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    if (file := settings.file) is None:
        raise UserError(
            f"name the Python file that holds {settings.class_name}, as data.file; or, from Python, pass the objects "
            "as train_data= and val_data=",
            ("data", "class"),
        )
    factory = own_code.find_class(file, settings.class_name, object, KEY)
    shared = {
        name: getattr(settings, name)
        for name in settings.given(("task", "classes", "ignore_index", "vocab_size", "workers"))
    }

    def make(split: Split) -> Source:
        return Source(
            own_code.construct(file, factory, {**(settings.model_extra or {}), "split": split}, KEY, shared), split
        )

    if not any(
        each.name == "split" or each.kind is each.VAR_KEYWORD for each in inspect.signature(factory).parameters.values()
    ):
        raise UserError(f'{settings.class_name} must take the argument `split`, "train" or "val"', ("data", "class"))
    return PythonDataset(settings, needs, fitted, {"train": make("train"), "val": make("val")}, make)


def open_objects(
    objects: Mapping[Split, object], settings: PythonSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None
) -> Dataset:
    sources = {split: Source(data, split) for split, data in objects.items()}
    if "val" not in sources:
        logger.info("There is no val_data, so %.0f%% of train_data is held out.", 100 * _HELD_OUT)
        rows = order.split(np.zeros(len(sources["train"])), _HELD_OUT, seed)
        sources |= {
            "train": Source(objects["train"], "train", rows[0]),
            "val": Source(objects["train"], "val", rows[1]),
        }
    return PythonDataset(settings, needs, fitted, sources)


class PythonDataset(SampleDataset):
    """`make` opens the test split, only when that is asked for."""

    preprocessor: PythonPreprocessor

    def __init__(
        self,
        settings: PythonSettings,
        needs: ModelNeeds,
        fitted: Preprocessor | None,
        sources: dict[Split, Source],
        make: Callable[[Split], Source] | None = None,
    ) -> None:
        self._sources, self._make, self.source = sources, make, settings.file
        self._workers = min(_MOST_WORKERS, usable_cores()) if settings.workers is None else settings.workers
        self.sizes = {split: len(source) for split, source in sources.items()}
        if known := stored.expected(fitted, PythonPreprocessor):
            if settings.task not in ("auto", known.info.task):
                raise UserError(f"the model was trained for {known.info.task}", ("data", "task"))
            self.preprocessor = replace(known, ignore_index=settings.ignore_index)
        else:
            layout = sources["train"].layout()

            def unchecked(split: Split, whole: bool) -> Iterator[Fields]:
                return self._scan(split, functools.partial(sources[split].load, layout=layout), whole)

            self.preprocessor = survey(settings, needs, sources["train"], layout, unchecked)
        self.info, self.fingerprint = self.preprocessor.info, self._checked_digest()
        self.names = {split: _Names(source) for split, source in sources.items()}

    def _load(self, split: Split) -> Load:
        return functools.partial(self.preprocessor.checked, self._sources[split])

    def _scan(self, split: Split, load: Load, whole: bool) -> Iterator[Fields]:
        size, in_memory = self.sizes[split], self._sources[split].arrays is not None
        count, step = (
            (size if whole or in_memory else min(size, _CHECKED_FIRST)),
            _CHUNK_OF_ARRAYS if in_memory else _CHUNK,
        )
        chunks = deque(np.split(np.arange(count) * size // count, range(step, count, step)))
        deadline = time.monotonic() + _ALONE_SECONDS
        while chunks and (in_memory or time.monotonic() < deadline):
            yield load((ids := chunks.popleft()).tolist(), fixed_seeds(ids).tolist())
        waiting: deque[Callable[[], Fields]] = deque()
        with closing(Workers(load, self._workers)) as workers:
            while chunks or waiting:
                while chunks and len(waiting) <= 2 * workers.count:
                    waiting.append(workers.submit((ids := chunks.popleft()).tolist(), fixed_seeds(ids).tolist()))
                yield waiting.popleft()()

    def _checked_digest(self) -> str:
        digest, repeats = hashlib.sha256(repr([self.train_samples, self.val_samples]).encode()), self._repeats()
        for split in ("train", "val"):
            for chunk in self._scan(split, self._load(split), whole=False):
                for values in chunk.values() if repeats else ():
                    digest.update(values.tobytes())
        return digest.hexdigest()

    def _repeats(self) -> bool:
        for split in ("train", "val"):
            ids = list(range(min(8, self.sizes[split])))
            first, second = (self._load(split)(ids, ids) for _ in range(2))
            if not all(np.array_equal(first[name], second[name]) for name in first):
                logger.warning(
                    "The %s data differs each time, so runs will neither repeat nor resume exactly. Draw from "
                    "`random`, `np.random` or fastnn's own functions, which are seeded for each sample.",
                    split,
                )
                return False
        return True

    def require(self, split: Split) -> None:
        if split not in self.sizes and self._make:
            self._sources[split] = source = self._make(split)
            self.sizes[split], self.names = len(source), {**self.names, split: _Names(source)}
        super().require(split)

    def verify(self) -> None:
        for split in self.sizes:
            deque(self._scan(split, self._load(split), whole=True), maxlen=0)

    def targets(self, split: Split) -> np.ndarray | None:
        if "target" not in self.preprocessor.layout:
            return None
        whole = self.info.target.per != "pixel"  # some masks are enough to count each class's share of the pixels
        return np.concatenate([chunk["target"] for chunk in self._scan(split, self._load(split), whole)])

    def batches(self, backend: Backend, order: Order, split: Split) -> Batches:
        source, layout = self._sources[split], self.preprocessor.layout
        dtypes = {name: np.dtype(field.dtype) for name, field in layout.items()}
        if self.info.target.holds == "class":
            dtypes["target"] = np.dtype(np.int64)
        is_plain = list(dtypes) == ["input", "target"] and {each.name for each in dtypes.values()} <= {
            "float32",
            "int64",
        }
        if source.arrays and is_plain:  # they live on the device
            ids = list(range(len(source)))
            fields = self._load(split)(ids, ids)
            samples = Samples(fields["input"], fields["target"])
            return RowBatches(backend, samples if split == "train" else samples.with_padding(), order)
        specs = {name: Spec((order.size, *field.shape), dtypes[name]) for name, field in layout.items()}
        return LoadedBatches(backend, Workers(self._load(split), 0 if source.arrays else self._workers), specs, order)

    def picture(self, split: Split, sample_id: int) -> np.ndarray | None:
        field = self.preprocessor.layout.get("input")
        if field is None or len(field.shape) != 3 or min(field.shape[0], field.shape[2]) > 4:
            return None
        image = self._load(split)([sample_id], fixed_seeds(np.array([sample_id])).tolist())["input"][0].astype(
            np.float32
        )
        image = image.transpose(1, 2, 0) if len(image) <= 4 else image
        return np.rint((image - image.min()) * (255 / (np.ptp(image) or 1))).astype(np.uint8)


class _Names(Sequence[str]):
    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, sample_id: int) -> str:  # type: ignore[override]
        return f"sample {self._source.rows[sample_id]}"


class LoadedBatches(Batches):
    """Loaded ahead of the step, and sent to the device one batch at a time."""

    def __init__(self, backend: Backend, workers: Workers, specs: Mapping[str, Spec], order: Order) -> None:
        self.specs, self.first_sample = specs, order.first_sample
        self._backend, self._workers, self._order = backend, workers, order
        self._arrays = {name: backend.upload(np.zeros(spec.shape, spec.dtype)) for name, spec in specs.items()}
        end = order.steps if isinstance(order, InTurn) else None
        self._loader = Prefetcher(self._plan, min(workers.count, 2), end, _ADVICE)

    def _plan(self, step: int) -> tuple[Fields, list[Job]]:
        order, ids = self._order, self._order.ids(step, 1)[0]
        if isinstance(order, InTurn):
            seeds = fixed_seeds(ids := ids[ids < order.samples])
        else:  # by its place in the whole batch, so that the number of ranks changes nothing
            seeds = seeds_for(order.whole, order.seed, step)[order.first_sample :]
        batch = {name: np.zeros(spec.shape, spec.dtype) for name, spec in self.specs.items()}

        def fill(rows: np.ndarray, wait: Callable[[], Fields]) -> None:
            for name, values in wait().items():
                batch[name][rows] = values

        parts = np.array_split(np.arange(len(ids)), max(1, min(self._workers.count, len(ids) // 4)))
        waits = [self._workers.submit(ids[rows].tolist(), seeds[rows].tolist()) for rows in parts if len(rows)]
        return batch, [functools.partial(fill, rows, wait) for rows, wait in zip(parts, waits, strict=False)]

    def prepare(self, step: int) -> None:
        for name, values in self._loader.get(step).items():
            self._backend.write(self._arrays[name], values)

    def batch(self, key: Array) -> dict[str, Tensor]:
        return {name: Tensor(array) for name, array in self._arrays.items()}

    def close(self) -> None:
        self._workers.close()
        self._loader.close()
