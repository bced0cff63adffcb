"""Random data of a given shape, for benchmarks."""

import numpy as np

from fastnn.core.backend import Backend
from fastnn.data.base import Batches, DataInfo, Dataset, Shard, Split, ValidationBatches
from fastnn.data.images.dataset import ImageDataset
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.settings import AugmentSettings
from fastnn.data.npz.preprocessor import ArrayPreprocessor
from fastnn.data.resident import ArrayDataset, Samples
from fastnn.data.text.dataset import ResidentTokens
from fastnn.data.text.preprocessor import TextPreprocessor
from fastnn.data.text.tokenizers import NumberTokenizer

_FINGERPRINT = "synthetic"


class SyntheticDataset(Dataset):
    """Its batches take the same path as those of real data of the same kind."""

    def __init__(self, info: DataInfo, samples: int, augment: AugmentSettings | None = None) -> None:
        self._inner = inner = _filled(info, samples, augment or AugmentSettings())
        self.info, self.preprocessor, self.fingerprint = info, inner.preprocessor, _FINGERPRINT
        self.sizes = inner.sizes

    def steps_per_epoch(self, batch_size: int) -> int:
        return self._inner.steps_per_epoch(batch_size)

    def train_batches(self, backend: Backend, batch_size: int, seed: int, shard: Shard) -> Batches:
        return self._inner.train_batches(backend, batch_size, seed, shard)

    def eval_batches(self, split: Split, backend: Backend, batch_size: int, shard: Shard) -> ValidationBatches:
        return self._inner.eval_batches(split, backend, batch_size, shard)


def _filled(info: DataInfo, samples: int, augment: AugmentSettings) -> Dataset:
    generator, shape, held = np.random.default_rng(0), info.input_shape, max(1, samples // 10)
    vocabulary = info.vocabulary or info.outputs
    if info.target.per == "token":
        text = TextPreprocessor(NumberTokenizer(vocabulary), shape[0])
        tokens = generator.integers(vocabulary, size=samples * shape[0] + 1).astype(text.tokenizer.dtype)
        return ResidentTokens(info, tokens, tokens[: held * shape[0]], text, _FINGERPRINT)

    names, scale = None, ((0.0,) * info.outputs, (1.0,) * info.outputs)
    targets: np.ndarray = generator.standard_normal((samples, info.outputs), np.float32)
    if info.target.holds != "amounts":
        names, scale = [str(number) for number in range(info.outputs)], ((), ())
        targets = (targets > 0).astype(np.float32)
    if info.target.holds == "class":
        targets = generator.integers(info.outputs, size=(samples, *(shape[1:] if info.target.per == "pixel" else ())))
    if info.input_kind == "image":
        channels, size = shape[0], (shape[1], shape[2])
        train = Samples(generator.integers(256, size=(samples, *size, channels), dtype=np.uint8), targets)
        mean, std = (0.5,) * channels, (12**-0.5,) * channels
        images = ImagePreprocessor(
            size, size, size, mean, std, names, target_mean=scale[0], target_std=scale[1], task=info.task
        )
        return ImageDataset({"train": train, "val": train.take(np.arange(held))}, images, augment, _FINGERPRINT)
    if info.input_kind == "tokens":
        train = Samples(generator.integers(vocabulary, size=(samples, *shape), dtype=np.int32), targets)
    else:
        train = Samples(generator.standard_normal((samples, *shape), np.float32), targets)
    arrays = ArrayPreprocessor(shape, (0.0,), (1.0,), names, *scale, task=info.task)
    return ArrayDataset(info, {"train": train, "val": train.take(np.arange(held))}, arrays, _FINGERPRINT)
