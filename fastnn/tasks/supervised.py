"""What the built-in tasks share: the model's outputs meet the targets in a loss that the `loss:` block names."""

import copy
from typing import ClassVar, Self

import numpy as np

from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo, Preprocessor
from fastnn.errors import UserError
from fastnn.nn.functional.loss import widened
from fastnn.nn.objective import ClassObjective, LossSettings, Objective
from fastnn.tasks.base import Batch, Json, Losses, Task, Threshold
from fastnn.tasks.pictures import png


class Supervised(Task):
    objective_type: ClassVar[type[Objective]]

    def bind(self, info: DataInfo, preprocessor: Preprocessor, loss: LossSettings, threshold: Threshold) -> None:
        super().bind(info, preprocessor, loss, threshold)
        self.objective = self.objective_type(loss)

    def losses(self, model: nn.Module, batch: Batch, summed: bool) -> Losses:
        outputs = self.outputs(model, batch)
        loss, weight, correct = self.objective(outputs, batch["target"], summed)
        return Losses(loss, weight, outputs=outputs, correct=correct)

    def judged_outputs(self, model: nn.Module, batch: Batch, losses: Losses) -> Tensor:
        return self.criterion.outputs(model, batch) if losses.outputs is None else losses.outputs

    def show_sample(self, picture: np.ndarray, target: np.ndarray) -> Json:
        return {"png": png(picture), "label": self.target_text(target)}

    def target_text(self, target: np.ndarray) -> str:
        """A class number, or a share for each class."""
        if not target.ndim:
            return self.class_names[int(target)] if target >= 0 else ""
        named = [(self.class_names[number], target[number]) for number in np.argsort(-target, kind="stable")[:4]]
        return ", ".join(name if share > 0.99 else f"{name} {share:.0%}" for name, share in named if share > 0.05)

    def trained_on(self, objective: Objective) -> Self:
        """A copy for training alone: the validation loss stays comparable with other runs'."""
        if self.criterion is not self or self.objective.settings.class_weights is not None:
            other = "loss.class_weights" if self.criterion is self else "your task's own loss"
            raise UserError(f"`weights` cannot go with {other}: use `sampling`, or remove one", ("data", "balance"))
        twin = copy.copy(self)
        twin.objective, twin.criterion = objective, twin
        return twin


class OnClasses(Supervised):
    """Each target is one of `info.outputs` classes."""

    objective_type: ClassVar[type[Objective]] = ClassObjective
    outputs_are = "classes"
    exported_name = "logits"

    def class_counts(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets[targets >= 0], minlength=self.info.outputs)

    def balanced(self, targets: np.ndarray) -> Self:
        counts = self.class_counts(targets)
        weights = np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / counts.clip(1), 1.0)
        settings = self.objective.settings.model_copy(update={"class_weights": weights.tolist()})
        return self.trained_on(self.objective_type(settings))

    def divergence(self, outputs: Tensor, teachers: Tensor, temperature: float) -> Tensor:
        """Hinton's: scaled by the temperature's square, so that the gradient's size does not depend on it."""
        own, taught = ((widened(each) / temperature).log_softmax(-1) for each in (outputs, teachers))
        return (taught.exp() * (taught - own)).sum(-1) * temperature**2


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -values))
