"""Data sets, samplers and `DataLoader`, with the names, argument order and defaults of `torch.utils.data`."""

from fastnn.utils.data.datasets import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, random_split
from fastnn.utils.data.loader import DataLoader, default_collate, get_worker_info
from fastnn.utils.data.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

# fmt: off
__all__ = [
    "BatchSampler", "ConcatDataset", "DataLoader", "Dataset", "IterableDataset", "RandomSampler", "Sampler",
    "SequentialSampler", "Subset", "SubsetRandomSampler", "TensorDataset", "WeightedRandomSampler", "default_collate",
    "get_worker_info", "random_split",
]
# fmt: on
