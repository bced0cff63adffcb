"""The processes that train one model together. This is the world of one; `parallel/` has the others."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastnn.core.tensor import Tensor
from fastnn.data.base import Shard
from fastnn.step.train import TrainStep

T = TypeVar("T")


class World:
    """Every rank must call the same methods in the same order."""

    rank, size = 0, 1
    local_rank, local_size = 0, 1  # on this machine

    @property
    def leads(self) -> bool:
        """The leading rank alone writes the run folder and shows progress."""
        return self.rank == 0

    @property
    def shard(self) -> Shard:
        return Shard(self.rank, self.size)

    def describe(self) -> dict[str, str]:
        """Library versions, for env.json."""
        return {}

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        return [value]

    def adopt_leaders(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the leading rank's."""

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others run the block after the leader has, and so find its downloads in the cache."""
        yield

    @contextmanager
    def job(self) -> Iterator[None]:
        """Around the whole run. An error that leaves the block ends every rank."""
        yield

    def train_step(self, *args: Any, **kwargs: Any) -> TrainStep:
        return TrainStep(*args, **kwargs)
