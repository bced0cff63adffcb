"""Images that are too many for the device, and are decoded as they are needed."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.tensor import Tensor
from fastnn.data.base import Batches, Split
from fastnn.data.images.dataset import ImageDataset, Renderer, picture
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import read_image
from fastnn.data.images.settings import AugmentSettings
from fastnn.data.order import InTurn, Order
from fastnn.data.prefetch import Job, Prefetcher
from fastnn.data.resident import Samples

_IMAGES_IN_A_JOB = 4
_ADVICE = "Raise data.workers if cores are free, save the photos smaller, or set data.stream=false if they fit."


class StreamedBatches(Batches):
    """The same batches as `ImageBatches`: one batch's pixels are sent to the device, and rendered there."""

    def __init__(
        self, backend: Backend, files: Samples, how: ImagePreprocessor, render: Renderer, workers: int
    ) -> None:
        self.specs, self.first_sample = render.specs, render.order.first_sample
        self._backend, self._files, self._how, self._render = backend, files, how, render
        count = render.order.size + render.partners
        self._images = backend.upload(np.zeros((count, *how.kept, how.channels), np.uint8))
        self._labels = backend.upload(np.zeros(count, dtypes.int64))
        self._ids = backend.upload(np.arange(count, dtype=dtypes.int64)[None])
        end = render.order.steps if isinstance(render.order, InTurn) else None
        self._loader = Prefetcher(self._plan, workers, end, _ADVICE)

    def _plan(self, step: int) -> tuple[Samples, list[Job]]:
        files, targets = self._files.take(self._render.order.ids(step, 1, self._render.partners)[0]).fields().values()
        pixels = np.empty(self._images.shape, np.uint8)

        def fill(start: int) -> None:
            for row in range(start, min(start + _IMAGES_IN_A_JOB, len(files))):
                pixels[row] = read_image(files[row], self._how) if targets[row] >= 0 else 0

        return Samples(pixels, targets), [functools.partial(fill, at) for at in range(0, len(files), _IMAGES_IN_A_JOB)]

    def prepare(self, step: int) -> None:
        pixels, targets = self._loader.get(step).fields().values()
        self._backend.write(self._images, pixels)
        self._backend.write(self._labels, targets)

    def batch(self, key: Array) -> dict[str, Tensor]:
        pixels, targets = self._render(self._images, self._labels, self._ids, key)
        return {"input": Tensor(pixels), "target": Tensor(targets)}

    def close(self) -> None:
        self._loader.close()


class StreamedImages(ImageDataset):
    """Its inputs are file names."""

    def __init__(
        self,
        splits: Mapping[Split, Samples],
        images: ImagePreprocessor,
        augment: AugmentSettings,
        fingerprint: str,
        source: Path,
        workers: int,
    ) -> None:
        super().__init__(splits, images, augment, fingerprint, source)
        self._workers = workers

    def batches(self, backend: Backend, order: Order, split: Split) -> Batches:
        render = Renderer(backend, self._images, self._augment if split == "train" else None, order)
        files = self.samples(split)
        return StreamedBatches(backend, files, self._images, render, self._workers)

    def picture(self, split: Split, sample_id: int) -> np.ndarray:
        return picture(read_image(self.splits[split].inputs[sample_id], self._images), self._images)
