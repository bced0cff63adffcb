"""The `loss:` block, and what a training step minimises."""

from typing import Literal

from pydantic import Field

from fastnn.config.base import Settings
from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.constructors import full_like, zeros_like
from fastnn.ops.cross_entropy import CrossEntropy


class LossSettings(Settings):
    """What training minimises."""

    type: Literal["auto", "cross_entropy", "mse"] = "auto"
    """`auto` is cross_entropy for classes and tokens, and mse for regression."""
    label_smoothing: float = Field(0.0, ge=0, le=1)
    """For cross_entropy: the share of each target that is spread over all classes."""


class Objective:
    def __init__(self, settings: LossSettings, task: str) -> None:
        self.settings, self.has_accuracy = settings, task != "regression"

    def __call__(self, outputs: Tensor, targets: Tensor, summed: bool = True) -> tuple[Tensor, ...]:
        smoothing = self.settings.label_smoothing
        if self.has_accuracy and not dtypes.is_float(targets.dtype):
            return apply(CrossEntropy(smoothing, summed=summed), outputs, targets)
        outputs = outputs.to(dtypes.accumulator(outputs.dtype))
        if self.has_accuracy:
            loss = -(outputs.log_softmax(-1) * (targets * (1 - smoothing) + smoothing / targets.shape[-1])).sum(-1)
            correct = (outputs.argmax(-1) == targets.argmax(-1)).to(loss.dtype)
        else:
            loss = (outputs - targets.reshape(outputs.shape)).square()
            correct = zeros_like(loss)
        results = loss, full_like(loss, 1), correct
        return tuple(each.sum() for each in results) if summed else results


def build_objective(settings: LossSettings, task: str) -> Objective:
    return Objective(settings, task)
