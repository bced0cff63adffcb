"""Data sets, and ways to cut and join them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from fastnn.core.generator import Generator
from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.ops.constructors import randperm

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """A subclass has `__getitem__` and `__len__`."""

    if TYPE_CHECKING:

        def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} needs a __getitem__ method")

    def __add__(self, other: Dataset[Sample]) -> ConcatDataset[Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A subclass has `__iter__`. Each worker iterates over its own copy: see `get_worker_info`."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} needs an __iter__ method")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    def __init__(self, *tensors: Tensor) -> None:
        if len(lengths := {len(each) for each in tensors}) != 1:
            raise ShapeError(f"TensorDataset needs tensors of one length, and got lengths {sorted(lengths)}")
        self.tensors = tensors

    def __getitem__(self, index: int | Sequence[int]) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    def __init__(self, datasets: Iterable[Dataset[Sample]]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def random_split(
    dataset: Dataset[Sample], lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Sample]]:
    """`lengths` are counts, or fractions that add up to 1. What rounding leaves over goes to the first parts."""
    total, counts = len(dataset), [int(each) for each in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        spare = total - sum(counts)
        counts = [count + (part < spare) for part, count in enumerate(counts)]
    if sum(counts) != total or min(counts) < 0:
        raise ValueError(f"the lengths {list(lengths)} add up neither to the data set's {total} samples nor to 1")
    order = randperm(total, generator=generator).tolist()
    bounds = itertools.accumulate(counts, initial=0)
    return [Subset(dataset, order[start:end]) for start, end in itertools.pairwise(bounds)]
