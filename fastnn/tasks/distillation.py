"""Training towards a teacher's outputs, whatever the task."""

from collections.abc import Sequence

import numpy as np

from fastnn import nn
from fastnn.core import dtypes
from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor, tensor
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.text.tokenizers import Tokenizer
from fastnn.errors import UserError
from fastnn.nn import functional as F
from fastnn.nn.functional.loss import widened
from fastnn.tasks.base import Batch, Criterion, Losses, Task
from fastnn.tasks.settings import DistillSettings
from fastnn.zoo.shapes import as_held

_KEY = ("distill", "teacher")


class Distillation:
    """(1 - weight) × the task's loss + weight × the divergence from the teacher. Validation scores the first alone.

    The teacher sees the student's batch, brought to its own image size and normalisation. Its outputs are brought to
    the student's order of classes, or scale of targets.
    """

    def __init__(
        self, settings: DistillSettings, task: Task, student: Criterion, teacher: nn.Module, teachers_task: Task
    ) -> None:
        self.settings, self.task, self.student = settings, task, student
        self.teacher, self.teachers_task = teacher, teachers_task
        self._device = next(teacher.parameters()).device
        if task.criterion is not task:
            raise UserError("a task of your own can call a teacher itself: remove this block", ("distill",))
        own, theirs = task.info, teachers_task.info
        if (own.task, own.input_kind) != (theirs.task, theirs.input_kind):
            raise UserError(
                f"the teacher does {theirs.task} on {theirs.input_kind}, and this is {own.task} on {own.input_kind}",
                _KEY,
            )
        self._check_inputs()
        self._pixels, self._units, self._order = self._pixel_map(), self._unit_map(), self._class_order()

    def _check_inputs(self) -> None:
        own, theirs = self.task.info.input_shape, self.teachers_task.info.input_shape
        fits = {
            "image": own[0] in (1, theirs[0]),
            "tokens": own[0] <= theirs[0],
            "features": own == theirs,
        }
        if not fits[self.task.info.input_kind]:
            raise UserError(f"the teacher takes samples of shape {theirs}, and this data's have {own}", _KEY)
        if self.task.info.input_kind == "features" and _scaling(self.task) != _scaling(self.teachers_task):
            raise UserError("the teacher's inputs are other columns than this model's, or are scaled otherwise", _KEY)
        first, second = (each.preprocessor.tokenizer for each in (self.task, self.teachers_task))
        if first and second and (first.size != second.size or _spelled(first) != _spelled(second)):
            raise UserError("the teacher has another tokenizer: leave data.tokenizer out, to use its own", _KEY)

    def _affine(self, scale: np.ndarray, shift: np.ndarray) -> tuple[Tensor, Tensor] | None:
        if np.all(scale == 1) and not np.any(shift):
            return None
        return tensor(scale, dtypes.float32, self._device), tensor(shift, dtypes.float32, self._device)

    def _pixel_map(self) -> tuple[Tensor, Tensor] | None:
        own, theirs = self.task.preprocessor, self.teachers_task.preprocessor
        if not (isinstance(own, ImagePreprocessor) and isinstance(theirs, ImagePreprocessor)):
            return None
        mean, std, their_mean, their_std = (
            np.reshape(each, (-1, 1, 1)) for each in (own.mean, own.std, theirs.mean, theirs.std)
        )
        return self._affine(std / their_std, (mean - their_mean) / their_std)

    def _unit_map(self) -> tuple[Tensor, Tensor] | None:
        if self.task.preprocessor.class_names or self.task.writes_text:
            return None
        if (count := self.task.info.outputs) != self.teachers_task.info.outputs:
            raise UserError(
                f"the teacher predicts {self.teachers_task.info.outputs} values, and this data has {count}", _KEY
            )
        probe = np.ones((2, count)) * [[0], [1]]
        (zero, one), (their_zero, their_one) = (
            each.preprocessor.target_values(probe) for each in (self.task, self.teachers_task)
        )
        return self._affine((their_one - their_zero) / (one - zero), (their_zero - zero) / (one - zero))

    def _class_order(self) -> Tensor | None:
        if not (own := self.task.preprocessor.class_names):
            return None
        theirs = [name.removeprefix("LABEL_") for name in self.teachers_task.class_names]
        if list(own) in (theirs, list(self.teachers_task.class_names)):
            return None
        if missing := [name for name in own if name not in theirs]:
            raise UserError(
                f"the teacher has no class {missing[0]!r}, but {_listed(theirs)}: train it on this data first", _KEY
            )
        return tensor([theirs.index(name) for name in own], device=self._device)

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.student.outputs(model, batch)

    def _taught(self, batch: Batch) -> Tensor:
        inputs, info = batch["input"], self.teachers_task.info
        if self._pixels:
            inputs = inputs * self._pixels[0] + self._pixels[1]
        if resized := info.input_kind == "image" and inputs.shape[2:] != info.input_shape[1:]:
            inputs = F.interpolate(inputs, info.input_shape[1:], mode="bilinear")
        with as_held(self.teacher):
            taught = self.teachers_task.criterion.outputs(self.teacher, {**batch, "input": inputs})
        if self._order is not None:
            taught = taught.index_select(1, self._order)
        if self._units:
            taught = widened(taught) * self._units[0] + self._units[1]
        return (
            F.interpolate(taught, batch["input"].shape[2:], mode="bilinear") if resized and taught.ndim == 4 else taught
        )

    def losses(self, model: nn.Module, batch: Batch, summed: bool) -> Losses:
        with no_grad():
            taught = self._taught(batch)
        own, share = self.student.losses(model, batch, summed=False), self.settings.weight
        assert own.outputs is not None
        divergence = self.task.divergence(own.outputs, taught, self.settings.temperature)
        if divergence.shape != own.weight.shape:  # the loss is one for all of a sample's targets
            divergence = divergence.reshape(*own.weight.shape, -1).mean(-1)
        hard, soft, weight = own.loss, divergence * own.weight, own.weight
        if summed:
            hard, soft, weight = hard.sum(), soft.sum(), weight.sum()
        return Losses((1 - share) * hard + share * soft, weight, {"target_loss": hard, "teacher_loss": soft})


def _scaling(task: Task) -> list[object]:
    """How a table's or an array's features are made."""
    return [list(getattr(task.preprocessor, name, ())) for name in ("columns", "mean", "std")]


def _spelled(tokenizer: Tokenizer) -> list[str]:
    """An even spread of its tokens."""
    return [tokenizer.decode([number]) for number in range(0, tokenizer.size, max(1, tokenizer.size // 500))]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + ", …" * (len(names) > 6)
