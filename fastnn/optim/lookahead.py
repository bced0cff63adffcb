"""Lookahead: any optimizer runs ahead, and a slow copy of the weights follows it."""

from collections.abc import Mapping

import numpy as np

from fastnn.core import arrays
from fastnn.core.arrays import Formula, pointwise
from fastnn.core.tensor import Tensor
from fastnn.ops.update import Control, Segments
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.optimizer import Group

_IS_FIRST = Formula(lambda updates: updates == 1)
_IS_DUE = Formula(lambda updates, k, applied: applied * (updates % k == 0))
_FOLLOWED = Formula(lambda due, slow, fast, alpha: np.where(due, slow + alpha * (fast - slow), slow))
_REPLACED = Formula(lambda due, old, fresh: np.where(due, fresh, old))


class Lookahead(FusedOptimizer):
    """Every `k` updates the slow weights move `alpha` of the way to the fast ones, which start again from there."""

    def __init__(self, optimizer: FusedOptimizer, k: int = 5, alpha: float = 0.5) -> None:
        if k < 1 or not 0 < alpha <= 1:
            raise ValueError(f"Lookahead needs k of 1 or more and alpha above 0 and up to 1, not {k} and {alpha}")
        vars(self).update(vars(optimizer))  # one set of groups, buffers and counters serves both
        self.optimizer, self.rule, self.k, self.alpha = optimizer, optimizer.rule, k, alpha
        self.replayable = optimizer.replayable
        self.slow = arrays.assign(arrays.empty_like(self.flat.values), self.flat.values)

    def _pack(self) -> None:
        raise RuntimeError("Lookahead's parameters cannot change: call model.to(...) first, then make the optimizer")

    def host_state(self) -> dict[str, np.ndarray]:
        return self.optimizer.host_state()

    def load_host_state(self, values: Mapping[str, np.ndarray]) -> None:
        self.optimizer.load_host_state(values)

    def settings_of(self, group: Group) -> list[float]:
        return self.optimizer.settings_of(group)

    def _apply(self, segments: Segments) -> None:
        values, updates = self.flat.values, self.slot(Control.UPDATES)
        if not self.in_trainer:  # a plain loop may have loaded weights since this optimizer was made
            pointwise(_REPLACED, pointwise(_IS_FIRST, updates), self.slow, values, out=self.slow)
        self.optimizer._apply(segments)
        due = pointwise(_IS_DUE, updates, self.k, self.slot(Control.APPLIED))
        pointwise(_FOLLOWED, due, self.slow, values, self.alpha, out=self.slow)
        pointwise(_REPLACED, due, values, self.slow, out=values)
        self.flat.refresh_half_copy()

    def state_tensors(self, names: Mapping[Tensor, str] | None = None) -> dict[str, Tensor]:
        state = self.optimizer.state_tensors(names)
        for index, parameter in enumerate(self.flat.parameters):
            state[f"{names[parameter] if names else index}.slow"] = Tensor(self.flat.view(self.slow, index))
        return state
