"""Which samples make up each step's batch: a pure function of the seed and the step."""

from abc import ABC, abstractmethod

import numpy as np

from fastnn.data.base import Shard
from fastnn.errors import UserError

WINDOW = 256  # steps whose sample numbers are worked out, and sent to the device, at once
_SHUFFLE, _OFFSETS, _SPLIT = range(3)  # streams of one seed
_BATCH_SIZE = ("train", "batch_size")


class Order(ABC):
    """This rank has `size` samples, from `first_sample` on, of a batch of `whole`."""

    seed = 0

    def __init__(self, whole: int, shard: Shard) -> None:
        if whole % shard.ranks:
            raise UserError(f"a batch of {whole} cannot be shared evenly among {shard.ranks} ranks", _BATCH_SIZE)
        self.whole, self.size = whole, whole // shard.ranks
        self.first_sample = shard.rank * self.size

    @abstractmethod
    def whole_batches(self, first_step: int, steps: int) -> np.ndarray:
        """Sample numbers, as (steps, whole)."""

    def ids(self, first_step: int, steps: int, extra: int = 0) -> np.ndarray:
        """This rank's sample numbers, then the `extra` that follow them in the batch, which forms a ring."""
        columns = (self.first_sample + np.arange(self.size + extra)) % self.whole
        return self.whole_batches(first_step, steps).take(columns, axis=1)


def whole_batches_in(samples: int, batch_size: int) -> int:
    if samples < batch_size:
        raise UserError(
            f"there are {samples:,} training samples, fewer than one batch of {batch_size:,}: "
            f"set train.batch_size to {samples} or less",
            _BATCH_SIZE,
        )
    return samples // batch_size


class Shuffled(Order):
    """A new permutation for each epoch. The samples that do not fill a last batch wait for another epoch."""

    def __init__(self, samples: int, batch_size: int, seed: int, shard: Shard) -> None:
        super().__init__(batch_size, shard)
        self.samples, self.seed, self.steps_per_epoch = samples, seed % 2**63, whole_batches_in(samples, batch_size)
        self._latest: tuple[int, np.ndarray] = (-1, np.empty(0))

    def _draw(self, generator: np.random.Generator) -> np.ndarray:
        return generator.permutation(self.samples)

    def _epoch(self, epoch: int) -> np.ndarray:
        if self._latest[0] != epoch:
            order = self._draw(np.random.default_rng([_SHUFFLE, epoch, self.seed]))
            self._latest = epoch, order[: self.steps_per_epoch * self.whole].reshape(-1, self.whole)
        return self._latest[1]

    def whole_batches(self, first_step: int, steps: int) -> np.ndarray:
        parts, step, end = [], first_step, first_step + steps
        while step < end:
            epoch, start = divmod(step, self.steps_per_epoch)
            parts.append(self._epoch(epoch)[start : start + end - step])
            step += len(parts[-1])
        return np.concatenate(parts)


class Weighted(Shuffled):
    """An epoch has as many samples as the data, each as often as its weight says, to within one."""

    def __init__(self, weights: np.ndarray, batch_size: int, seed: int, shard: Shard) -> None:
        super().__init__(len(weights), batch_size, seed, shard)
        self.weights = weights

    def _draw(self, generator: np.random.Generator) -> np.ndarray:
        shuffled = generator.permutation(self.samples)
        ends = np.cumsum(self.weights[shuffled])
        marks = (np.arange(self.samples) + generator.random()) * (ends[-1] / self.samples)  # systematic resampling
        return generator.permutation(shuffled[ends.searchsorted(marks, "right").clip(max=self.samples - 1)])


class Drawn(Order):
    """Independent draws from 0 to `choices` - 1, as for the starts of windows in a text."""

    def __init__(self, choices: int, batch_size: int, seed: int, shard: Shard) -> None:
        super().__init__(batch_size, shard)
        self.choices, self.seed = choices, seed % 2**63
        self._latest: tuple[int, np.ndarray] = (-1, np.empty(0))

    def _block(self, block: int) -> np.ndarray:
        if self._latest[0] != block:
            generator = np.random.default_rng([_OFFSETS, block, self.seed])
            self._latest = block, generator.integers(self.choices, size=(WINDOW, self.whole))
        return self._latest[1]

    def whole_batches(self, first_step: int, steps: int) -> np.ndarray:
        blocks = range(first_step // WINDOW, (first_step + steps - 1) // WINDOW + 1)
        rows = self._block(blocks[0]) if len(blocks) == 1 else np.concatenate([*map(self._block, blocks)])
        return rows[first_step % WINDOW :][:steps]


class InTurn(Order):
    """Each of this rank's samples once, `batch_size` at a time. After the last comes padding: the number `samples`."""

    def __init__(self, samples: int, batch_size: int, shard: Shard) -> None:
        super().__init__(batch_size, Shard())
        self.samples = samples
        self.start, self.end = (samples * rank // shard.ranks for rank in (shard.rank, shard.rank + 1))
        self.steps = -((self.start - self.end) // batch_size)

    def whole_batches(self, first_step: int, steps: int) -> np.ndarray:
        ids = self.start + np.arange(first_step * self.size, (first_step + steps) * self.size)
        return np.where(ids < self.end, ids, self.samples).reshape(steps, self.size)


def split(strata: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation sample numbers. Every stratum gives its share, and keeps at least one for training."""
    if fraction == 1:
        return np.arange(0), np.arange(len(strata))
    generator = np.random.default_rng([_SPLIT, 0, seed % 2**63])
    shuffled = generator.permutation(len(strata))
    grouped = shuffled[np.argsort(strata[shuffled], kind="stable")]
    counts = np.unique(strata, return_counts=True)[1]
    held = np.minimum(np.maximum(np.rint(counts * fraction), 1), counts - 1)
    place_in_stratum = np.arange(len(strata)) - np.repeat(np.cumsum(counts) - counts, counts)
    is_held = place_in_stratum < np.repeat(held, counts)
    if not is_held.any():
        raise UserError(
            f"no sample can be held out for validation: there are {len(strata):,}, and no class has two",
            ("data", "path"),
        )
    return np.sort(grouped[~is_held]), np.sort(grouped[is_held])
