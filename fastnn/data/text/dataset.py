"""Token ids that live on the device."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import IGNORED, Batches, DataInfo, Dataset, Preprocessor, Shard, Split, ValidationBatches
from fastnn.data.order import Drawn, InTurn, Order
from fastnn.data.resident import IdTable, RowBatches, Samples, Validation
from fastnn.errors import UserError
from fastnn.ops.embedding import take_rows


class WindowBatches(Batches):
    """Windows of the text, and the same windows one token on. One gather makes both, so each is contiguous."""

    def __init__(self, backend: Backend, tokens: np.ndarray, context: int, order: Order) -> None:
        self.specs = dict.fromkeys(("input", "target"), Spec((order.size, context), dtypes.int64))
        self.first_sample = order.first_sample
        self._tokens = backend.upload(tokens[:, None])
        self._places = backend.upload(np.arange(context) + np.arange(2).reshape(2, 1, 1))
        self._starts = IdTable(backend, order.ids)

    def prepare(self, step: int) -> None:
        self._starts.prepare(step)

    def batch(self, key: Array) -> dict[str, Tensor]:
        places = arrays.pointwise(arrays.SUM, self._starts.read(key).reshape(1, -1, 1), self._places)
        both = take_rows(self._tokens, places, dtypes.int64).reshape(places.shape)
        return {"input": Tensor(both[0]), "target": Tensor(both[1])}


def require_one_window(tokens: int, context: int) -> None:
    if tokens <= context:
        raise UserError(
            f"the training text has {tokens:,} tokens, and a context of {context:,} needs at least {context + 1:,}: "
            "give more text, or lower data.context",
            ("data", "path"),
        )


class TokenDataset(Dataset):
    """Training windows start anywhere. An epoch is as many tokens as the training part has."""

    def __init__(
        self, info: DataInfo, train_tokens: int, val_targets: int, preprocessor: Preprocessor, fingerprint: str
    ) -> None:
        self.info, self.preprocessor, self.fingerprint = info, preprocessor, fingerprint
        self.context = info.input_shape[0]
        if val_targets < 1:
            raise UserError("no token is left for validation: raise data.val_fraction", ("data", "val_fraction"))
        self.sizes = {"train": (train_tokens - 1) // self.context, "val": -(-val_targets // self.context)}

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(1, self.train_samples // batch_size)


class ResidentTokens(TokenDataset):
    """`val` follows `train` in the text, so its first token is predicted from the last of `train`."""

    def __init__(
        self,
        info: DataInfo,
        train: np.ndarray,
        val: np.ndarray,
        preprocessor: Preprocessor,
        fingerprint: str,
        source: Path | None = None,
    ) -> None:
        super().__init__(info, len(train), len(val), preprocessor, fingerprint)
        self.train, self.val, self.source = train, val, source

    def show(self, count: int) -> Iterator[str]:
        for start in range(0, min(count, self.train_samples) * self.context, self.context):
            text = self.preprocessor.tokenizer.decode(self.train[start : start + self.context])
            yield f"Tokens {start:,} to {start + self.context - 1:,}, all trained on:\n{text}"

    def train_batches(self, backend: Backend, batch_size: int, seed: int, shard: Shard) -> Batches:
        require_one_window(len(self.train), self.context)
        order = Drawn(len(self.train) - self.context, batch_size, seed, shard)
        return WindowBatches(backend, self.train, self.context, order)

    def eval_batches(self, split: Split, backend: Backend, batch_size: int, shard: Shard) -> ValidationBatches:
        inputs, targets = np.zeros((2, self.val_samples * self.context), np.int32)
        inputs[0], inputs[1 : len(self.val)] = self.train[-1], self.val[:-1]
        targets[: len(self.val)], targets[len(self.val) :] = self.val, IGNORED
        windows = Samples(inputs.reshape(-1, self.context), targets.reshape(-1, self.context))
        order = InTurn(self.val_samples, batch_size, shard)
        return Validation(RowBatches(backend, windows.with_padding(), order), order)
