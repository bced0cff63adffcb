"""A large table holds each category as one number, and a batch makes its one-hot inputs on the device."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo, Preprocessor, Split
from fastnn.data.cache import Blocks
from fastnn.data.order import Order
from fastnn.data.resident import ArrayDataset, RowBatches, Samples
from fastnn.data.tables.columns import Column

_BLOCK = 1 << 16  # values that are expanded at once, while they are in the cache
_WORTH_SAVING = 1 << 24  # values: a smaller table is expanded once, so that no step has to


class OneHot:
    """From rows as `columns.coded` gives them to a model's inputs."""

    def __init__(self, columns: Sequence[Column]) -> None:
        source: list[int] = []  # for each input, its place in a coded row
        category: list[int] = []  # and the category that it stands for, or -1
        self.coded_width = 0
        for column in columns:
            is_category = column.kind == "category"
            source += [self.coded_width + (0 if is_category else each) for each in range(column.width)]
            category += [each if is_category else -1 for each in range(column.width)]
            self.coded_width += column.coded_width
        self.source, self.category = np.array(source, np.int64), np.array(category, np.float32)

    def saves_memory(self, rows: int) -> bool:
        return len(self.source) > 2 * self.coded_width and rows * len(self.source) > _WORTH_SAVING

    def blocks(self, coded: np.ndarray) -> Blocks:
        rows = max(1, _BLOCK // len(self.source))
        parts = (coded[start : start + rows].take(self.source, axis=1) for start in range(0, len(coded), rows))
        inputs = (np.equal(part, self.category, out=part, where=self.category >= 0) for part in parts)
        return Blocks((len(coded), len(self.source)), coded.dtype, inputs)

    def expanded(self, coded: np.ndarray) -> np.ndarray:
        if (self.category < 0).all():
            return coded
        blocks, start = self.blocks(coded), 0
        inputs = np.empty(blocks.shape, blocks.dtype)
        for part in blocks.parts:
            inputs[start : start + len(part)] = part
            start += len(part)
        return inputs


class _CodedBatches(RowBatches):
    def __init__(self, backend: Backend, samples: Samples, order: Order, one_hot: OneHot) -> None:
        super().__init__(backend, samples, order)
        self._source, self._category = (Tensor(backend.upload(each)) for each in (one_hot.source, one_hot.category))
        self._is_category = Tensor(backend.upload(one_hot.category >= 0))
        self.specs = {**self.specs, "input": Spec((order.size, len(one_hot.source)), dtypes.float32)}

    def batch(self, key: Array) -> dict[str, Tensor]:
        batch = super().batch(key)
        values = batch["input"].index_select(1, self._source)
        return batch | {"input": (values == self._category).float().where(self._is_category, values)}


class CodedDataset(ArrayDataset):
    def __init__(
        self,
        info: DataInfo,
        splits: Mapping[Split, Samples],
        preprocessor: Preprocessor,
        fingerprint: str,
        source: Path,
        one_hot: OneHot,
    ) -> None:
        super().__init__(info, splits, preprocessor, fingerprint, source)
        self._one_hot = one_hot

    def batches(self, backend: Backend, order: Order, split: Split) -> RowBatches:
        return _CodedBatches(backend, self.samples(split), order, self._one_hot)
