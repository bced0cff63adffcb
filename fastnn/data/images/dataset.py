"""Images that live on the device."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.op import Spec
from fastnn.core.random import Noise
from fastnn.core.tensor import Tensor
from fastnn.data.base import Batches, Split
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.settings import AugmentSettings
from fastnn.data.order import Order
from fastnn.data.resident import ArrayDataset, IdTable, Samples
from fastnn.errors import UserError
from fastnn.ops.augment import Draw, render_batch
from fastnn.ops.embedding import take_rows

_SITE = 1 << 32  # far from the sites of a model's dropout


class Renderer:
    """Makes one rank's batches from pixels on the device."""

    def __init__(
        self, backend: Backend, preprocessor: ImagePreprocessor, augment: AugmentSettings | None, order: Order
    ) -> None:
        self.how, self.order = preprocessor.rendering(**(vars(augment) if augment else {})), order
        self.partners = int(self.how.mixes)  # samples needed beyond this rank's own
        self._affine = backend.upload(preprocessor.affine())
        self._quantiles = backend.upload(self.how.mix_quantiles()) if self.how.mixes else None
        info = preprocessor.info()
        is_row = self.how.mixes or info.task == "regression"
        self.specs = {
            "input": Spec((order.size, *info.input_shape), dtypes.float32),
            "target": Spec((order.size, info.outputs), dtypes.float32) if is_row else Spec((order.size,), dtypes.int64),
        }

    def __call__(self, images: Array, labels: Array, ids: Array, key: Array) -> tuple[Array, Array]:
        noise = Noise(key, _SITE, 0, (self.order.whole, len(Draw)))
        first = self.order.first_sample
        pixels, targets = render_batch(images, labels, ids, noise, first, self._affine, self._quantiles, self.how)
        return arrays.channels_first(pixels), targets


class ImageBatches(Batches):
    def __init__(self, backend: Backend, samples: Samples, render: Renderer) -> None:
        self.specs, self.first_sample, self._render = render.specs, render.order.first_sample, render
        self._images, self._targets = (backend.upload(np.ascontiguousarray(part)) for part in samples.fields().values())
        self._ids = IdTable(backend, lambda first, steps: render.order.ids(first, steps, render.partners))

    def prepare(self, step: int) -> None:
        self._ids.prepare(step)

    def batch(self, key: Array) -> dict[str, Tensor]:
        labels = self._targets if self._targets.ndim == 1 else None
        pixels, targets = self._render(self._images, labels, self._ids.array, key)
        targets = take_rows(self._targets, self._ids.read(key)) if labels is None else targets
        return {"input": Tensor(pixels), "target": Tensor(targets)}


def check_augment(augment: AugmentSettings, preprocessor: ImagePreprocessor) -> None:
    side, channels = min(preprocessor.size), preprocessor.channels
    colours = "hue" if augment.hue else "color_jitter" if augment.color_jitter else None
    mixing = "mixup" if augment.mixup else "cutmix" if augment.cutmix else None
    problems = [
        ("crop_padding", augment.crop_padding >= side, f"must be less than the image's side, {side}"),
        (colours, preprocessor.full_scale != 255, "needs uint8 pixels"),
        (colours, channels not in (1, 3), f"needs grey or RGB images, and these have {channels} channels"),
        ("hue", augment.hue and channels == 1, "needs colour images, and these are grey"),
        (mixing, preprocessor.target_mean, "needs classes, and this is a regression"),
    ]
    for name, applies, problem in problems:
        if name and applies:
            raise UserError(f"{name} {problem}", ("data", "augment", name))


def picture(pixels: np.ndarray, preprocessor: ImagePreprocessor) -> np.ndarray:
    top, left, height, width = preprocessor.rendering().box
    seen = pixels[top : top + height, left : left + width, : 3 if preprocessor.channels >= 3 else 1]
    if seen.dtype != np.uint8:
        seen = np.rint((seen - seen.min()) * (255 / (np.ptp(seen) or 1)))
    return np.array(seen, np.uint8)


class ImageDataset(ArrayDataset):
    """Inputs are (N, H, W, C), uint8 or float32. Targets are int64 (N,) or float32 (N, outputs)."""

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
        render = Renderer(backend, self._images, self._augment if split == "train" else None, order)
        return ImageBatches(backend, self.samples(split), render)

    def picture(self, split: Split, sample_id: int) -> np.ndarray:
        return picture(self.splits[split].inputs[sample_id], self._images)
