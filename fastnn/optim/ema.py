"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, Formula
from fastnn.core.backend import Array
from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor
from fastnn.ops.update import Control
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.optimizer import require_within

# Until 1 / count falls to 1 - decay this is the plain mean, so the initial weights leave no trace.
_SHARE = Formula(lambda count, least, applied: applied * np.maximum(least, 1 / np.maximum(count, 1)))
_TOWARDS = Formula(lambda x, goal, share: x + share * (goal - x))


class EMA:
    """Averages the floating-point tensors of `model_state`, which is `model.state_dict()`.

    Given the `optimizer`, it leaves out the steps that were skipped, and averages all its parameters in one kernel.
    """

    def __init__(
        self, model_state: Mapping[str, Tensor], decay: float, optimizer: FusedOptimizer | None = None
    ) -> None:
        self.decay, self._live = require_within("decay", decay, below=1), dict(model_state)
        self._applied = optimizer.slot(Control.APPLIED) if optimizer else 1.0
        self._pairs: list[tuple[Array, Array]] = []
        self._averages: dict[Tensor, Tensor] = {}
        if optimizer:
            flat, average = optimizer.flat, self._follow(optimizer.flat.values)
            self._averages = {each: Tensor(flat.view(average, index)) for index, each in enumerate(flat.parameters)}
        for tensor in self._live.values():
            if tensor not in self._averages and dtypes.is_float(tensor.dtype):
                self._averages[tensor] = Tensor(self._follow(tensor.array))
        self._count = arrays.zeros(self._pairs[0][0], (), dtypes.float64)

    def _follow(self, live: Array) -> Array:
        average = arrays.assign(arrays.empty_like(live, dtypes.accumulator(live.dtype)), live)
        self._pairs.append((average, live))
        return average

    def update(self) -> None:
        """Take in the current weights. It runs on the device alone, so it can be part of a replayed step."""
        arrays.store(Destination(self._count, add=True), self._applied)
        dtype = self._pairs[0][0].dtype
        share = arrays.pointwise(_SHARE, self._count, 1.0 - self.decay, self._applied, dtype=dtype)
        for average, live in self._pairs:
            arrays.pointwise(_TOWARDS, average, live, share, out=average)

    def state_dict(self) -> dict[str, Tensor]:
        """The averaged weights, live, under the model's own names."""
        return {name: self._averages.get(tensor, tensor) for name, tensor in self._live.items()}

    def state_tensors(self) -> dict[str, Tensor]:
        """Live views of all that a checkpoint must keep. A tied parameter comes once, under its first name."""
        names = {tensor: name for name, tensor in reversed(self._live.items())}
        state = {names[tensor]: average for tensor, average in self._averages.items() if tensor in names}
        return {**state, "updates.count": Tensor(self._count)}

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Inside the block, the model holds the averaged weights."""
        with no_grad():
            own = {tensor: tensor.clone() for tensor in self._averages}
        try:
            _copy_into(self._averages)
            yield
        finally:
            _copy_into(own)


def _copy_into(sources: Mapping[Tensor, Tensor]) -> None:
    with no_grad():
        for tensor, source in sources.items():
            tensor.copy_(source)
