import collections
import random

import numpy as np
import pytest
import torch

import fastnn
from fastnn.errors import ShapeError
from fastnn.utils import data

Pair = collections.namedtuple("Pair", "number name")


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(each) for key, each in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch).__name__, [plain(each) for each in batch]
    return (str(batch.dtype).removeprefix("torch."), batch.tolist()) if hasattr(batch, "dtype") else batch


def loaders(package):
    data, rows = package.utils.data, package.arange(14).reshape(7, 2)

    class Stream(data.IterableDataset):
        def __iter__(self):
            worker = data.get_worker_info()
            return iter(range(worker.id * 10, worker.id * 13 + 3) if worker else range(5))

    nests = [{"x": np.full(2, n, np.float32), "y": (n, n / 2, n > 1), "z": Pair(rows[n], str(n))} for n in range(5)]
    tensors = data.TensorDataset(rows, rows[:, 0].float())
    return [
        data.DataLoader(nests, 2),
        data.DataLoader(nests, None),
        data.DataLoader(data.Subset(data.Subset(tensors, [6, 4, 2, 0, 1]), [4, 0, 1]), 2),
        data.DataLoader(tensors + tensors, 4, drop_last=True, num_workers=2),
        data.DataLoader(tensors, batch_sampler=[[3], [0, 5]], collate_fn=len),
        data.DataLoader(Stream(), 2),
        data.DataLoader(Stream(), 2, num_workers=2),
    ]


@pytest.mark.filterwarnings("ignore")
def test_batches_are_pytorchs():
    for ours, theirs in zip(loaders(fastnn), loaders(torch), strict=True):
        assert [plain(each) for each in ours] == [plain(each) for each in theirs]
    assert [len(each) for each in loaders(fastnn)[:5]] == [3, 5, 2, 3, 2]


class Noisy(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, random.random() + np.random.rand() + fastnn.rand(())


def test_a_seed_repeats_the_order_and_the_workers_draws_and_each_pass_has_its_own():
    def passes():
        loader = data.DataLoader(Noisy(), 4, True, num_workers=2, generator=fastnn.Generator().manual_seed(3))
        return [[fastnn.cat(each).tolist() for each in zip(*loader, strict=True)] for _ in range(2)]

    (order, draws), (next_order, next_draws) = found = passes()
    assert sorted(order) == list(range(8)) and order != next_order and len({*draws, *next_draws}) == 16
    assert found == passes()


def test_splits_and_samplers():
    parts = data.random_split(range(10), [0.55, 0.25, 0.2])
    assert [len(part) for part in parts] == [6, 2, 2] and sorted(x for part in parts for x in part) == list(range(10))
    assert sorted(data.SubsetRandomSampler([5, 7, 9])) == [5, 7, 9]
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    draws = np.bincount(list(data.WeightedRandomSampler([0, 1] * 2500 + [2500], 4000)))
    assert not draws[:-1:2].any() and abs(draws[-1] / 4000 - 0.5) < 0.03


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: list(data.DataLoader([np.ones(2), np.ones(3)], 2, num_workers=1)), ShapeError, "collate_fn"),
        (lambda: list(data.DataLoader([object()])), TypeError, "cannot hold a object"),
        (lambda: data.DataLoader([1], shuffle=True, sampler=[0]), ValueError, "at most one"),
        (lambda: data.random_split(range(5), [2, 2]), ValueError, "5 samples"),
        (lambda: data.TensorDataset(fastnn.ones(2), fastnn.ones(3)), ShapeError, "one length"),
    ],
)
def test_mistakes_are_named(make, error, words):
    with pytest.raises(error, match=words):
        make()
