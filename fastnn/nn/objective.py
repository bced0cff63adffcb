"""The `loss:` block, and what a training step minimises."""

import inspect
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import ConfigDict, Field, create_model

from fastnn.config import likely, validate
from fastnn.config.base import Settings
from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, apply, tensor
from fastnn.errors import UserError
from fastnn.nn import functional as F
from fastnn.nn.functional.loss import focused, weighted_cross_entropy, widened
from fastnn.nn.loss_registry import LOSSES
from fastnn.ops.constructors import arange, eye, zeros
from fastnn.ops.cross_entropy import CrossEntropy

_IGNORED = CrossEntropy.ignore_index


class LossSettings(Settings):
    """What training minimises. Further keys are the chosen loss's own settings."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(default="auto", examples=list(LOSSES))
    """A loss's name. `auto` is cross_entropy for classes and tokens, bce_with_logits for labels, else mse."""
    label_smoothing: float = Field(default=0.0, ge=0, le=1)
    """For cross_entropy and for labels: the share of each target that is spread over all classes."""
    class_weights: list[Annotated[float, Field(ge=0)]] | None = None
    """How much a sample of each class counts."""


Results = tuple[Tensor, Tensor, Tensor | None]


class Objective(ABC):
    """`objective(outputs, targets)` gives the loss, the weight to divide it by and, for classes, the right guesses.

    Unless `summed`, each has an entry for every target. There is a subclass for each kind of target.
    """

    default: ClassVar[str]

    def __init__(self, settings: LossSettings) -> None:
        self.settings, self.name = settings, self.default if settings.type == "auto" else settings.type
        if self.name not in LOSSES:
            raise UserError(f"there is no loss `{self.name}`: use one of {', '.join(LOSSES)}", ("loss", "type"))
        self.loss = LOSSES[self.name]
        self.arguments = self._checked_arguments()
        self._refuse_what_does_not_fit()
        if settings.class_weights is not None and not any(settings.class_weights):
            raise UserError("some class must weigh more than 0", ("loss", "class_weights"))
        if self.loss.built_in:
            try:
                self.loss.function(eye(2), eye(2), **self.arguments)
            except (ValueError, NotImplementedError) as error:
                raise UserError(f"{self.name}: {error}", ("loss", *list(settings.model_extra or ())[:1])) from None

    def _checked_arguments(self) -> dict[str, Any]:
        parameters = list(inspect.signature(self.loss.function, eval_str=True).parameters.values())[2:]
        fields: dict[str, Any] = {
            each.name: (
                Any if each.annotation is each.empty else each.annotation,
                ... if each.default is each.empty else each.default,
            )
            for each in parameters
            if each.kind is not each.VAR_KEYWORD
        }
        given = self.settings.model_extra or {}
        takes_any, known = len(fields) < len(parameters), [*fields, *LossSettings.model_fields]
        if (unknown := next((key for key in given if key not in fields), None)) and not takes_any:
            guess = likely(unknown, known)
            hint = f"did you mean `{guess}`?" if guess else f"its keys are {', '.join(known)}"
            raise UserError(f"{self.name} has no such key: {hint}", ("loss", unknown))
        schema = create_model(self.name, __base__=Settings, **fields)
        return given | dict(validate(schema, {key: given[key] for key in given if key in fields}, ("loss",)))

    def _refuse_what_does_not_fit(self) -> None:
        if self.settings.label_smoothing and self.name != "cross_entropy":
            raise UserError(f"this is for cross_entropy, not {self.name}: remove it", ("loss", "label_smoothing"))

    def __call__(self, outputs: Tensor, targets: Tensor, summed: bool = True) -> Results:
        loss, weight, correct = self._each(outputs, targets)
        return (
            (loss.sum(), weight.sum(), None if correct is None else correct.sum())
            if summed
            else (loss, weight, correct)
        )

    @abstractmethod
    def _each(self, outputs: Tensor, targets: Tensor) -> Results: ...

    def _class_weights(self, outputs: Tensor) -> Tensor | None:
        weights, classes = self.settings.class_weights, outputs.shape[-1]
        if weights is not None and len(weights) != classes:
            raise UserError(f"there are {classes} classes, and {len(weights)} weights", ("loss", "class_weights"))
        return None if weights is None else tensor(weights, dtypes.accumulator(outputs.dtype), outputs.device)

    def _losses(self, outputs: Tensor, targets: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The loss function's results, which must start with `shape`."""
        losses = self.loss.function(outputs, targets, **self.arguments)
        if not isinstance(losses, Tensor) or losses.shape[: len(shape)] != shape:
            got = f"shape {losses.shape}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            problem = f"{self.name} must return a loss for each target, in shape {shape}, and returns {got}"
            raise UserError(f"{problem}: leave out the mean or sum", ("loss", "type"))
        return widened(losses)


class ValueObjective(Objective):
    """For regression."""

    default = "mse"

    def _refuse_what_does_not_fit(self) -> None:
        if self.loss.regression == "none":
            raise UserError(f"{self.name} needs classes, and this is a regression: try mse", ("loss", "type"))
        super()._refuse_what_does_not_fit()
        if self.settings.class_weights is not None:
            raise UserError("a regression has no classes", ("loss", "class_weights"))

    def _each(self, outputs: Tensor, targets: Tensor) -> Results:
        outputs = widened(outputs)
        targets = targets.reshape(outputs.shape) if targets.numel() == outputs.numel() else targets
        losses = self._losses(
            outputs, targets if dtypes.is_float(targets.dtype) else targets.float(), outputs.shape[:1]
        )
        return losses, losses.new_ones(losses.shape), None


class LabelObjective(Objective):
    """For labels that are each there or not. `boosts` are the weights of each label's positive samples."""

    default = "bce_with_logits"

    def __init__(self, settings: LossSettings, boosts: list[float] | None = None) -> None:
        super().__init__(settings)
        self.boosts = boosts

    def _refuse_what_does_not_fit(self) -> None:
        if (self.loss.regression == "none" and self.name != "focal") or self.name == "kl_div":
            raise UserError(f"{self.name} needs one class for each sample: try bce_with_logits", ("loss", "type"))

    def _each(self, outputs: Tensor, targets: Tensor) -> Results:
        outputs, smoothing = widened(outputs), self.settings.label_smoothing
        targets = targets.to(outputs.dtype)
        aims = targets * (1 - smoothing) + smoothing / 2 if smoothing else targets
        if self.name == "focal":
            plain = F.binary_cross_entropy_with_logits(outputs, aims, reduction="none")
            losses = focused(plain, self.arguments["gamma"])
        else:
            losses = self._losses(outputs, aims, outputs.shape[:1])
        shares, weights = losses.new_ones(losses.shape), self._class_weights(outputs)
        if (self.boosts or weights is not None) and losses.shape != outputs.shape:
            raise UserError(f"{self.name} gives no loss for each label, so labels cannot be weighted", ("loss", "type"))
        if self.boosts:  # like PyTorch's pos_weight, they leave the mean's divisor alone
            losses = losses * (1 + targets * (tensor(self.boosts, outputs.dtype, outputs.device) - 1))
        return (losses, shares, None) if weights is None else (losses * weights, shares * weights, None)


class ClassObjective(Objective):
    """For class numbers, or for probabilities where images are mixed. Classes run along the outputs' last axis."""

    default = "cross_entropy"
    takes_rows = False  # the loss function gets (targets, classes), whatever axes the targets have

    def __call__(self, outputs: Tensor, targets: Tensor, summed: bool = True) -> Results:
        if self.name == "cross_entropy" and self.settings.class_weights is None and not dtypes.is_float(targets.dtype):
            op = CrossEntropy(self.settings.label_smoothing, summed=summed)  # it fuses with a head
            loss, counted, correct = apply(op, outputs, targets)
            return loss, counted, correct
        return super().__call__(outputs, targets, summed)

    def _each(self, outputs: Tensor, targets: Tensor) -> Results:
        weights = self._class_weights(outputs)
        if self.name == "cross_entropy":
            return weighted_cross_entropy(outputs, targets, weights, _IGNORED, self.settings.label_smoothing)
        outputs, shape, mixed = widened(outputs), outputs.shape[:-1], dtypes.is_float(targets.dtype)
        labels = targets.argmax(-1) if mixed else targets
        counted = labels != _IGNORED
        labels = labels.where(counted, 0)
        if self.takes_rows:
            losses = self._losses(outputs.flatten(0, -2), labels.flatten(), (labels.numel(),)).unflatten(0, shape)
        else:
            losses = self._losses(outputs, targets if mixed else labels, shape)
        losses = losses.flatten(len(shape)).mean(-1) if losses.ndim > len(shape) else losses
        shares = counted.to(losses.dtype)
        if weights is not None:
            shares = shares * ((targets * weights).sum(-1) if mixed else weights[labels])
        correct = ((outputs.argmax(-1) == labels) & counted).to(losses.dtype)
        return losses.where(counted, 0.0) * shares, shares, correct

    def find_layout(self, classes: int) -> None:
        """For sequences: a user's loss that looks for the classes along axis 1, as `F.cross_entropy` does, gets rows.

        It is tried on sizes that all differ, since with as many positions as classes it would run, and be wrong.
        """
        if not self.loss.built_in:
            self.takes_rows = not self._runs_on((2, 4 if classes == 3 else 3), classes) and self._runs_on((6,), classes)

    def _runs_on(self, shape: tuple[int, ...], classes: int) -> bool:
        try:
            with np.errstate(all="ignore"):
                self._losses(zeros((*shape, classes)), zeros(shape, dtype=dtypes.int64), shape)
        except Exception:  # the real call will say what is wrong
            return False
        return True


class PixelObjective(ClassObjective):
    """For (N, classes, H, W) outputs. Here `dice` is over each image's pixels, and its mean over the classes."""

    takes_rows = True

    def __call__(self, outputs: Tensor, targets: Tensor, summed: bool = True) -> Results:
        return super().__call__(outputs.permute(0, 2, 3, 1), targets, summed)

    def _each(self, outputs: Tensor, targets: Tensor) -> Results:
        if self.name != "dice":
            return super()._each(outputs, targets)
        counted, smooth = (targets != _IGNORED).unsqueeze(-1), self.arguments["smooth"]
        guesses = widened(outputs).softmax(-1).where(counted, 0.0)
        truth = (targets.unsqueeze(-1) == arange(outputs.shape[-1], device=outputs.device)).to(guesses.dtype)
        losses = 1 - (2 * (guesses * truth).sum((1, 2)) + smooth) / ((guesses + truth).sum((1, 2)) + smooth)
        weights = self._class_weights(outputs)
        losses = losses.mean(-1) if weights is None else (losses * weights).sum(-1) / weights.sum()
        shares = counted.squeeze(-1).to(losses.dtype)  # an image counts for its pixels, as it does in other losses
        return losses.reshape(-1, 1, 1) * shares, shares, None
