"""The `optimizer:` block, and the optimizer that it describes."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fastnn.config.base import Settings
from fastnn.core.tensor import Tensor
from fastnn.errors import UserError
from fastnn.optim.adam import Adam, AdamW
from fastnn.optim.optimizer import Optimizer
from fastnn.optim.patterns import matching
from fastnn.optim.schedules import ConstantSchedule, ScheduleSettings, rate_function
from fastnn.optim.sgd import SGD

__all__ = [
    "AdamWSettings",
    "ConstantSchedule",
    "OptimizerSettings",
    "ScheduleSettings",
    "build_optimizer",
    "rate_function",
]

Fraction = Annotated[float, Field(ge=0, lt=1)]


class GroupSettings(Settings):
    """Parameters with settings of their own."""

    match: str | list[str]
    """Patterns for parameter or module names, such as `head` or `blocks.*.attn`. The first group to match wins."""
    lr: float | None = Field(None, ge=0)
    """Their learning rate, which follows the schedule too."""
    lr_scale: float = Field(1.0, ge=0)
    """Multiplies their learning rate."""
    weight_decay: float | None = Field(None, ge=0)
    """Their weight decay, norms and biases included."""


class _Optimizer(Settings):
    makes: ClassVar[Any]

    lr: float = Field(1e-3, ge=0)
    """The learning rate, at the schedule's peak."""
    weight_decay: float = Field(0.0, ge=0)
    """How strongly weights are pulled towards zero."""
    decay_all: bool = False
    """Decay norms, biases and other vectors too."""
    groups: tuple[GroupSettings, ...] = ()
    """Parameters with their own rate or decay."""

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude={"type", "decay_all", "groups"})


class SGDSettings(_Optimizer):
    """Stochastic gradient descent."""

    makes = SGD
    type: Literal["sgd"] = "sgd"
    momentum: Fraction = 0.0
    """The share of the velocity that each step keeps."""
    dampening: Fraction = 0.0
    """The share of the gradient that the velocity does not get."""
    nesterov: bool = False
    """Use Nesterov's momentum."""


class _Moments(_Optimizer):
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """How slowly the averages of the gradient and of its square move."""
    eps: float = Field(1e-8, gt=0)
    """Added to the divisor."""


class AdamSettings(_Moments):
    """Adam, with weight decay added to the gradient."""

    makes = Adam
    type: Literal["adam"] = "adam"


class AdamWSettings(_Moments):
    """Adam, with weight decay apart from the gradient."""

    makes = AdamW
    type: Literal["adamw"] = "adamw"
    weight_decay: float = Field(0.01, ge=0)
    """How strongly weights are pulled towards zero."""


OptimizerSettings = Annotated[AdamWSettings | AdamSettings | SGDSettings, Field(discriminator="type")]


def build_optimizer(settings: OptimizerSettings, named_parameters: Iterable[tuple[str, Tensor]]) -> Optimizer:
    """An optimizer for those of the parameters that require a gradient. Move them to their device first."""
    named = dict(named_parameters)
    matched = [
        (matching(named, group.match, ("optimizer", "groups", index, "match")), group)
        for index, group in enumerate(settings.groups)
    ]
    groups: dict[tuple[Any, ...], list[Tensor]] = {}
    for name, parameter in named.items():
        if parameter.requires_grad:
            own = next((group for names, group in matched if name in names), GroupSettings(match=name))
            lr = (settings.lr if own.lr is None else own.lr) * own.lr_scale
            decay = settings.weight_decay if settings.decay_all or parameter.ndim > 1 else 0.0
            groups.setdefault((lr, decay if own.weight_decay is None else own.weight_decay), []).append(parameter)
    if not groups:
        raise UserError("the model has no parameter to train: add a layer with weights, or freeze less", ("model",))
    listed = [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]
    try:
        return settings.makes(listed, **settings.arguments())
    except ValueError as error:
        raise UserError(str(error), ("optimizer",)) from error
