"""The `optimizer:` block, and the optimizer that it describes."""

import builtins
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field

from fastnn.config import own_code
from fastnn.config.arguments import parameters_of
from fastnn.config.base import ConfigPath, Settings
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError, UserError
from fastnn.optim.adam import Adam, AdamW, RAdam
from fastnn.optim.adaptive import Adadelta, Adagrad, Lion, RMSprop
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.lookahead import Lookahead
from fastnn.optim.muon import Muon, is_matrix
from fastnn.optim.optimizer import Group, Optimizer
from fastnn.optim.patterns import matching
from fastnn.optim.schedules import ConstantSchedule, ScheduleSettings, rate_function
from fastnn.optim.sgd import SGD
from fastnn.optim.structure import Recording, Structure, declared_structure, layers_above, recorded_structure
from fastnn.optim.user_optimizer import UserOptimizer

__all__ = [
    "AdamWSettings",
    "ConstantSchedule",
    "OptimizerSettings",
    "ScheduleSettings",
    "build_optimizer",
    "rate_function",
]

logger = logging.getLogger("fastnn")

Fraction = Annotated[float, Field(ge=0, lt=1)]
NotNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]


class GroupSettings(Settings):
    """Parameters with settings of their own."""

    match: str | list[str]
    """Patterns for parameter or module names, such as `head` or `blocks.*.attn`. The first group to match wins."""
    lr: float | None = Field(default=None, ge=0)
    """Their learning rate, which follows the schedule too."""
    lr_scale: float = Field(default=1.0, ge=0)
    """Multiplies their learning rate."""
    weight_decay: float | None = Field(default=None, ge=0)
    """Their weight decay, norms and biases included."""


class LookaheadSettings(Settings):
    """A slow copy of the weights, which follows the optimizer and pulls it back."""

    k: int = Field(default=5, ge=1)
    """Updates between pulls."""
    alpha: float = Field(default=0.5, gt=0, le=1)
    """The share of the way that the slow weights move."""


class _Optimizer(Settings):
    makes: ClassVar[Any]

    lr: float = Field(default=1e-3, ge=0)
    """The learning rate, at the schedule's peak."""
    weight_decay: float = Field(default=0.0, ge=0)
    """How strongly weights are pulled towards zero."""
    decay_all: bool = False
    """Decay norms, biases and other vectors too."""
    groups: tuple[GroupSettings, ...] = ()
    """Parameters with their own rate or decay."""
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    """Each layer's rate is this times that of the layer after it. The head keeps `lr`."""
    clip_value: Positive | None = None
    """The limit on each element of the gradient, after any `train.clip_norm`."""
    lookahead: LookaheadSettings | None = None
    """Wrap the optimizer in Lookahead; `{}` takes its defaults."""

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(
            exclude={"type", "decay_all", "groups", "layer_decay", "clip_value", "lookahead", "adamw"}
        )

    @property
    def title(self) -> str:
        keys = self.model_dump(by_alias=True)
        return keys.get("class", keys["type"])

    def resolved(self) -> Self:
        """With what only the optimizer's class can tell filled in."""
        return self

    def make(self, groups: list[Group]) -> FusedOptimizer:
        return self.makes(groups, **self.arguments())

    def special_options(self, named: Mapping[str, Tensor], structure: Callable[[], Structure]) -> dict[str, Group]:
        """By parameter name, further entries for its group."""
        return {}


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
    eps: float = Field(default=1e-8, gt=0)
    """Added to the divisor."""


class AdamSettings(_Moments):
    """Adam, with weight decay added to the gradient."""

    makes = Adam
    type: Literal["adam"] = "adam"


class AdamWSettings(_Moments):
    """Adam, with weight decay apart from the gradient."""

    makes = AdamW
    type: Literal["adamw"] = "adamw"
    weight_decay: float = Field(default=0.01, ge=0)
    """How strongly weights are pulled towards zero."""


class RAdamSettings(_Moments):
    """Rectified Adam, which needs no warm-up."""

    makes = RAdam
    type: Literal["radam"] = "radam"
    decoupled_weight_decay: bool = False
    """Decay the weights apart from the gradient, as AdamW does."""


class RMSpropSettings(_Optimizer):
    """The gradient over the root of its mean square."""

    makes = RMSprop
    type: Literal["rmsprop"] = "rmsprop"
    lr: NotNegative = 1e-2
    """The learning rate, at the schedule's peak."""
    alpha: Fraction = 0.99
    """How slowly the mean square moves."""
    eps: Positive = 1e-8
    """Added to the divisor."""
    momentum: Fraction = 0.0
    """The share of the velocity that each step keeps."""
    centered: bool = False
    """Divide by the gradient's standard deviation instead."""


class AdagradSettings(_Optimizer):
    """The gradient over the root of the sum of its squares."""

    makes = Adagrad
    type: Literal["adagrad"] = "adagrad"
    lr: NotNegative = 1e-2
    """The learning rate, at the schedule's peak."""
    lr_decay: NotNegative = 0.0
    """The rate is divided by 1 + this × the updates so far."""
    initial_accumulator_value: NotNegative = 0.0
    """Where the sum of squares starts."""
    eps: Positive = 1e-10
    """Added to the divisor."""


class AdadeltaSettings(_Optimizer):
    """Steps scaled by the size of earlier steps."""

    makes = Adadelta
    type: Literal["adadelta"] = "adadelta"
    lr: NotNegative = 1.0
    """The learning rate, at the schedule's peak."""
    rho: Fraction = 0.9
    """How slowly the mean squares move."""
    eps: Positive = 1e-6
    """Added under both roots."""


class LionSettings(_Optimizer):
    """Steps of one size, by the sign of the momentum."""

    makes = Lion
    type: Literal["lion"] = "lion"
    lr: NotNegative = 1e-4
    """The learning rate, at the schedule's peak: a third to a tenth of AdamW's."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    """The average's share in the step's direction, and how slowly it moves."""


class MuonSettings(_Optimizer):
    """Orthogonalised momentum for hidden matrices, and AdamW for vectors, embeddings and the head."""

    makes = Muon
    type: Literal["muon"] = "muon"
    weight_decay: NotNegative = 0.1
    """How strongly weights are pulled towards zero."""
    momentum: Fraction = 0.95
    """How slowly the average gradient moves."""
    nesterov: bool = True
    """Use Nesterov's momentum."""
    ns_steps: int = Field(default=5, ge=1, le=99)
    """Newton-Schulz steps."""
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How a matrix's shape scales its step. With `match_rms_adamw`, a rate that suits AdamW suits both parts."""
    adamw: str | list[str] | None = None
    """Patterns for matrices to leave to AdamW. Default: those of the layers that no other follows."""
    adamw_betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's betas."""
    adamw_eps: Positive = 1e-8
    """AdamW's eps."""

    def special_options(self, named: Mapping[str, Tensor], structure: Callable[[], Structure]) -> dict[str, Group]:
        if self.adamw is None:
            chosen = {name for name in structure().heads if is_matrix(named[name])}
        else:
            chosen = matching(named, self.adamw, ("optimizer", "adamw"))
        return {name: {"use_muon": False} for name in chosen}


class OwnSettings(_Optimizer):
    """A subclass of `fastnn.optim.Optimizer`. Any other key is an argument of it."""

    model_config = ConfigDict(extra="allow")
    makes = UserOptimizer
    implied_by: ClassVar[str] = "file"

    type: Literal["python"] = "python"
    file: ConfigPath
    """The Python file that holds the class."""
    class_name: str = Field(alias="class")
    """The class."""
    lr: NotNegative = 1e-3
    """The learning rate, at the schedule's peak. Default: the class's own."""
    weight_decay: NotNegative = 0.0
    """How strongly weights are pulled towards zero. Default: the class's own."""

    def _class(self) -> builtins.type[Optimizer]:
        return own_code.find_class(self.file, self.class_name, Optimizer, ("optimizer",))

    def resolved(self) -> Self:
        defaults = {name: each.default for name, each in parameters_of(self._class()).items()}
        unset = {"lr", "weight_decay"} - self.model_fields_set
        return self.model_copy(
            update={key: defaults[key] for key in unset if isinstance(defaults.get(key), int | float)}
        )

    def make(self, groups: list[Group]) -> FusedOptimizer:
        own, options = self._class(), dict(self.model_extra or {})
        if any(group["weight_decay"] for group in groups):  # an error, unless the class takes it
            options["weight_decay"] = self.weight_decay

        def construct(groups: list[Group]) -> Optimizer:
            offered = {next(iter(parameters_of(own))): groups, "lr": self.lr, "weight_decay": self.weight_decay}
            return own_code.construct(self.file, own, options, ("optimizer",), offered)

        return UserOptimizer(groups, construct, self.file)


OptimizerSettings = Annotated[
    AdamWSettings
    | AdamSettings
    | SGDSettings
    | RAdamSettings
    | RMSpropSettings
    | AdagradSettings
    | AdadeltaSettings
    | LionSettings
    | MuonSettings
    | OwnSettings,
    Field(discriminator="type"),
]


def build_optimizer(
    settings: OptimizerSettings,
    named_parameters: Iterable[tuple[str, Tensor]],
    record: Callable[[], Recording] | None = None,
) -> FusedOptimizer:
    """An optimizer for those of the parameters that require a gradient. Move them to their device first.

    `record` lists the ops from a batch to its loss. It is called only if a setting depends on the model's graph.
    """
    named, settings = dict(named_parameters), settings.resolved()
    structure = functools.cache(lambda: _structure(named, record))
    if not any(parameter.requires_grad for parameter in named.values()):
        raise UserError("the model has no parameter to train: add a layer with weights, or freeze less", ("model",))
    chosen: dict[str, GroupSettings] = {}
    for index, group in enumerate(settings.groups):
        key = ("optimizer", "groups", index, "match")
        if not (names := matching(named, group.match, key) - chosen.keys()):
            raise UserError("earlier groups take all of this group's parameters: put it before them", key)
        chosen |= dict.fromkeys(names, group)
    special = settings.special_options(named, structure)
    above = layers_above(named, structure().order) if settings.layer_decay < 1 else dict.fromkeys(named, 0)
    groups: dict[tuple[object, ...], Group] = {}
    for name, parameter in named.items():
        if parameter.requires_grad:
            options = _options(settings, chosen.get(name), parameter, above[name]) | special.get(name, {})
            groups.setdefault(tuple(options.items()), {**options, "params": []})["params"].append(parameter)
    try:
        optimizer = settings.make(list(groups.values()))
    except UserError:
        raise
    except ValueError as error:
        raise UserError(str(error), ("optimizer",)) from error
    optimizer.clip_value = settings.clip_value
    return Lookahead(optimizer, settings.lookahead.k, settings.lookahead.alpha) if settings.lookahead else optimizer


def _structure(named: Mapping[str, Tensor], record: Callable[[], Recording] | None) -> Structure:
    try:
        return recorded_structure(named, record()) if record else declared_structure(named)
    except HostReadError:
        logger.warning("The model cannot be recorded, so the optimizer takes its layers in their declared order.")
        return declared_structure(named)


def _options(settings: _Optimizer, group: GroupSettings | None, parameter: Tensor, layers_after: int) -> Group:
    group = group or GroupSettings(match="*")
    decays = settings.decay_all or (parameter.ndim > 1 and getattr(parameter, "role", None) != "norm")
    return {
        "lr": (settings.lr * settings.layer_decay**layers_after if group.lr is None else group.lr) * group.lr_scale,
        "weight_decay": settings.weight_decay * decays if group.weight_decay is None else group.weight_decay,
    }
