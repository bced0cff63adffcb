"""The `loss:` block, and what a training step minimises."""

import inspect
from typing import Annotated, Any

from pydantic import ConfigDict, Field, create_model

from fastnn.config import likely, validate
from fastnn.config.base import Settings
from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, apply, tensor
from fastnn.errors import UserError
from fastnn.nn.functional.loss import weighted_cross_entropy, widened
from fastnn.nn.loss_registry import LOSSES
from fastnn.ops.constructors import eye
from fastnn.ops.cross_entropy import CrossEntropy

_IGNORED = CrossEntropy.ignore_index


class LossSettings(Settings):
    """What training minimises. Further keys are the chosen loss's own settings."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(default="auto", examples=list(LOSSES))
    """A loss's name. `auto` is cross_entropy for classes and tokens, and mse for regression."""
    label_smoothing: float = Field(default=0.0, ge=0, le=1)
    """For cross_entropy: the share of each target that is spread over all classes."""
    class_weights: list[Annotated[float, Field(ge=0)]] | None = None
    """How much a sample of each class counts."""


class Objective:
    """`objective(outputs, targets)` gives the loss, the weight to divide it by, and the right guesses.

    Unless `summed`, each has an entry for every target.
    """

    def __init__(self, settings: LossSettings, task: str) -> None:
        self.settings, self.has_accuracy = settings, task != "regression"
        self.name = ("cross_entropy" if self.has_accuracy else "mse") if settings.type == "auto" else settings.type
        if self.name not in LOSSES:
            raise UserError(f"there is no loss `{self.name}`: use one of {', '.join(LOSSES)}", ("loss", "type"))
        self.loss = LOSSES[self.name]
        # Such a loss reads the targets as they are in the data, and the outputs are not in their units.
        self.needs_raw_targets = not self.has_accuracy and self.loss.regression == "raw"
        self.arguments = self._checked_arguments()
        self._refuse_what_does_not_fit()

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
        weights = self.settings.class_weights
        if not self.has_accuracy and self.loss.regression == "none":
            raise UserError(f"{self.name} needs classes, and this is a regression: try mse", ("loss", "type"))
        if self.settings.label_smoothing and self.name != "cross_entropy":
            raise UserError(f"this is for cross_entropy, not {self.name}: remove it", ("loss", "label_smoothing"))
        if weights is not None and not (self.has_accuracy and any(weights)):
            problem = "some class must weigh more than 0" if self.has_accuracy else "a regression has no classes"
            raise UserError(problem, ("loss", "class_weights"))
        if self.loss.built_in:
            try:
                self.loss.function(eye(2), eye(2), **self.arguments)
            except (ValueError, NotImplementedError) as error:
                raise UserError(f"{self.name}: {error}", ("loss", *list(self.settings.model_extra or ())[:1])) from None

    def __call__(self, outputs: Tensor, targets: Tensor, summed: bool = True) -> tuple[Tensor, ...]:
        smoothing, weights = self.settings.label_smoothing, self._class_weights(outputs)
        if self.name == "cross_entropy" and weights is None and not dtypes.is_float(targets.dtype):
            return apply(CrossEntropy(smoothing, summed=summed), outputs, targets)  # this fuses with the head
        if self.name == "cross_entropy":
            results = weighted_cross_entropy(outputs, targets, weights, _IGNORED, smoothing)
        elif self.has_accuracy:
            results = self._on_classes(widened(outputs), targets, weights)
        else:
            targets = targets.unsqueeze(-1) if targets.ndim < outputs.ndim else targets
            losses = self._losses(widened(outputs), targets, outputs.shape[:1])
            results = losses, losses.new_ones(losses.shape), losses.new_zeros(losses.shape)
        return tuple(each.sum() for each in results) if summed else results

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

    def _on_classes(self, outputs: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        shape, mixed = outputs.shape[:-1], dtypes.is_float(targets.dtype)
        labels = targets.argmax(-1) if mixed else targets
        counted = labels != _IGNORED
        labels = labels.where(counted, 0)
        losses = self._losses(outputs, targets if mixed else labels, shape)
        losses = losses.flatten(len(shape)).mean(-1) if losses.ndim > len(shape) else losses
        shares = counted.to(losses.dtype)
        if weights is not None:
            shares = shares * ((targets * weights).sum(-1) if mixed else weights[labels])
        correct = ((outputs.argmax(-1) == labels) & counted).to(losses.dtype)
        return losses.where(counted, 0.0) * shares, shares, correct


def build_objective(settings: LossSettings, task: str) -> Objective:
    return Objective(settings, task)
