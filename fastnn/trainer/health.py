"""Noticing that a run has diverged, and finding the op at fault."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import backend_of
from fastnn.core.modes import using
from fastnn.errors import RunError
from fastnn.nn import Module
from fastnn.step.train import Record, TrainStep

_SMALLEST_LOSS_SCALE = 2.0**-14  # fp16's smallest normal number
_MEND = "Try a lower optimizer.lr, more schedule.warmup_steps, or train.clip_norm=1"


class DivergenceError(RunError):
    def __init__(self, step: int, fault: str, hint: str = "") -> None:
        super().__init__(f"training diverged at step {step}: {fault}. No checkpoint holds the damage. {_MEND}{hint}")
        self.step = step


class AnomalyWatch:
    """Reads every op's results. Infinities can be meant, as in a mask, so a NaN is the better clue."""

    def __init__(self, model: Module, step: TrainStep) -> None:
        self.model, self.step = model, step
        self.first: dict[str, str] = {}
        self._count = 0

    def _observe(self, op: str, results: tuple[Any, ...]) -> None:
        self._count += 1
        for array in results:
            if "NaN" in self.first or not (hasattr(array, "dtype") and dtypes.is_float(array.dtype)):
                continue
            backend_of(array).join()
            values = backend_of(array).download(array)
            for kind, found in [("an infinity", np.isinf), ("NaN", np.isnan)]:
                if kind not in self.first and found(values).any():
                    self.first[kind] = f"`{op}` (op {self._count} of the step, result of shape {values.shape})"

    def finding(self) -> str:
        """The step that has just failed changed no weight, so it can run again, op by op."""
        with using(observer=self._observe), np.errstate(all="ignore"):
            self.step.repeat_gradients()
        if self.first:
            return ", and ".join(f"the first op to make {kind} was {op}" for kind, op in reversed(self.first.items()))
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None and not np.isfinite(parameter.grad.numpy()).all():
                return f"it began in the gradient of {name}"
        return "no op on this rank made a NaN, so a sum overflowed or every target in the batch is ignored"


def check_skipped(record: Record, scaled: bool, watch: AnomalyWatch | None) -> None:
    """For a step that updated nothing. With a loss scale, gradients are meant to overflow now and then."""
    if not math.isfinite(record.loss):
        fault = f"the loss is {record.loss}"
    elif not scaled:
        fault = f"the gradient's norm is {record.grad_norm}"
    elif record.loss_scale < _SMALLEST_LOSS_SCALE:
        fault = "the gradient is not finite at any loss scale"
    else:
        return
    if watch:
        raise DivergenceError(record.step, f"{fault}; {watch.finding()}")
    ignored = " (as it also is if every target in a batch is ignored)" if math.isnan(record.loss) else ""
    raise DivergenceError(record.step, fault + ignored, "; --detect-anomaly names the first op that makes a NaN")


def check_weights(step: int, weights: Mapping[str, np.ndarray]) -> None:
    """An update can overflow although its loss was finite."""
    for name, values in weights.items():
        if values.size and not (np.isfinite(values.max()) and np.isfinite(values.min())):
            raise DivergenceError(step, f"{name} is no longer finite")
