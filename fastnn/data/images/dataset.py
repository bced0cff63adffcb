"""Images that live on the device."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fastnn.core.backend import Array, Backend
from fastnn.core.tensor import Tensor
from fastnn.data.base import Batches, Split
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.renderer import Renderer, check_augment
from fastnn.data.images.settings import AugmentSettings
from fastnn.data.order import Order
from fastnn.data.resident import ArrayDataset, IdTable, Samples


class ImageBatches(Batches):
    def __init__(self, backend: Backend, samples: Samples, render: Renderer) -> None:
        self.specs, self.first_sample, self._render = render.specs, render.order.first_sample, render
        self._images = backend.upload(np.ascontiguousarray(samples.inputs))
        self._targets = backend.upload(np.ascontiguousarray(samples.targets, render.target_dtype))
        self._ids = IdTable(backend, lambda first, steps: render.order.ids(first, steps, render.partners))

    def prepare(self, step: int) -> None:
        self._ids.prepare(step)

    def batch(self, key: Array) -> dict[str, Tensor]:
        return self._render(self._images, self._targets, self._ids.array, key)


def picture(pixels: np.ndarray, preprocessor: ImagePreprocessor) -> np.ndarray:
    top, left, height, width = preprocessor.rendering().box
    seen = pixels[top : top + height, left : left + width, : 3 if preprocessor.channels >= 3 else 1]
    if seen.dtype != np.uint8:
        seen = np.rint((seen - seen.min()) * (255 / (np.ptp(seen) or 1)))
    return np.array(seen, np.uint8)


class ImageDataset(ArrayDataset):
    """Inputs are (N, H, W, C), uint8 or float32. Targets are labels (N,), rows (N, outputs) or masks (N, H, W)."""

    def __init__(
        self,
        splits: Mapping[Split, Samples],
        images: ImagePreprocessor,
        augment: AugmentSettings,
        fingerprint: str,
        source: Path | None = None,
    ) -> None:
        check_augment(augment, images)
        super().__init__(images.info(), splits, images, fingerprint, source)
        self._images, self._augment = images, augment

    def batches(self, backend: Backend, order: Order, split: Split) -> Batches:
        render = Renderer(backend, self._images, self._augment if split == "train" else AugmentSettings(), order)
        return ImageBatches(backend, self.samples(split), render)

    def picture(self, split: Split, sample_id: int) -> np.ndarray:
        return picture(self.splits[split].inputs[sample_id], self._images)
