"""What all optimizers share. A new one gives a `Rule`, and the settings that its rule reads."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastnn.core import arrays, dtypes, overlap
from fastnn.core.arrays import Formula
from fastnn.core.backend import Array
from fastnn.core.tensor import Tensor
from fastnn.ops.update import Control, GradScaling, Rule, Segments, apply_update, supervise_update
from fastnn.optim.flat import FlatBuffers

Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]

_CLIPPED = Formula(
    lambda g, limit, multiplier, applied: np.where(applied, np.clip(g, -limit / multiplier, limit / multiplier), g)
)


def as_groups(params: Parameters) -> list[dict[str, Any]]:
    def listed(members: Any) -> list[Any]:
        return [members] if isinstance(members, Tensor) else list(members)

    given = listed(params)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    return [{**group, "params": listed(group["params"])} for group in groups]


class Optimizer:
    rule: Rule
    clip_value: float | None = None  # the limit on each element of the gradient, in `scaled_step`
    supervised = False  # whether the step under way is the trainer's

    def __init__(self, params: Parameters, defaults: dict[str, Any], **others: Any) -> None:
        self.param_groups = [{**defaults, **group} for group in as_groups(params)]
        for options in (others, *self.param_groups):
            _refuse_unsupported(type(self).__name__, options, strict=options is others)
        _check_parameters([parameter for group in self.param_groups for parameter in group["params"]])
        self._uploaded = self._settings_table()
        self.flat = FlatBuffers([group["params"] for group in self.param_groups], len(self.rule.states))
        self.backend = self.flat.parameters[0].backend
        control = np.zeros(len(Control), self.flat.values.dtype)
        control[[Control.RATE, Control.LOSS_SCALE, Control.MULTIPLIER, Control.APPLIED]] = 1
        self.control = self.backend.upload(control)
        self._settings = self.backend.upload(np.array(self._uploaded, control.dtype))

    def settings_of(self, group: dict[str, Any]) -> list[float]:
        """The numbers that the rule reads, after the rate. Raises ValueError for values that make no sense."""
        raise NotImplementedError

    def _settings_table(self) -> list[list[float]]:
        for group in self.param_groups:
            require_within("lr", group["lr"])
        return [[group["lr"], *self.settings_of(group)] for group in self.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.flat.parameters:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                arrays.assign(parameter.grad.array, 0)

    def step(self) -> None:
        if (table := self._settings_table()) != self._uploaded:
            self.backend.write(self._settings, np.array(table, self.control.dtype))
            self._uploaded = table
        segments, self.supervised = self.flat.gather_gradients(), False
        overlap.before_write(self.flat.values)
        arrays.store(arrays.Destination(self.slot(Control.UPDATES), add=True), 1)
        arrays.assign(self.control[Control.MULTIPLIER : Control.APPLIED + 1], 1)
        self._apply(segments)

    def scaled_step(self, totals: Array, grad_scaling: GradScaling) -> None:
        """The trainer's step: it unscales, clips and skips what is not finite, all on the device."""
        segments, gradients, self.supervised = self.flat.gather_gradients(), self.flat.gradients, True
        supervise_update(gradients, totals, self.control, grad_scaling)
        if self.clip_value is not None:  # after the look for infinities, which clipping would hide
            controls = self.slot(Control.MULTIPLIER), self.slot(Control.APPLIED)
            arrays.pointwise(_CLIPPED, gradients, self.clip_value, *controls, out=gradients)
        self._apply(segments)

    def _apply(self, segments: Segments) -> None:
        flat = self.flat
        apply_update(
            flat.values,
            flat.half_values,
            flat.gradients,
            flat.states,
            segments,
            self._settings,
            self.control,
            self.rule,
        )

    def slot(self, place: Control) -> Array:
        return self.control[place, ...]

    def state_tensors(self, names: Mapping[Tensor, str] | None = None) -> dict[str, Tensor]:
        """Live views of all state, as `PARAMETER.STATE`. Parameters go by `names`, or else by number."""
        state = {"control": Tensor(self.control)}
        for index, parameter in enumerate(self.flat.parameters):
            for row, kind in enumerate(self.rule.states):
                name = names[parameter] if names else index
                state[f"{name}.{kind}"] = Tensor(self.flat.view(self.flat.states[row], index))
        return state

    def state_dict(self) -> dict[str, Any]:
        groups = [{key: value for key, value in group.items() if key != "params"} for group in self.param_groups]
        return {"state": self.state_tensors(), "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        own, given = self.state_tensors(), state_dict["state"]
        if {name: each.shape for name, each in own.items()} != {name: each.shape for name, each in given.items()}:
            raise ValueError("the saved state is from another kind of optimizer, or from other parameters")
        for name, tensor in own.items():
            tensor.copy_(given[name])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)


def _refuse_unsupported(owner: str, options: Mapping[str, Any], strict: bool) -> None:
    """PyTorch's further options. Every update here is fused, so `fused` and `foreach` ask for nothing more."""
    for name, value in options.items():
        if name in ("amsgrad", "maximize", "capturable", "differentiable"):
            if value:
                raise NotImplementedError(f"{owner} does not support `{name}`")
        elif strict and name not in ("fused", "foreach"):
            raise TypeError(f"{owner} has no argument `{name}`")


def _check_parameters(parameters: list[Tensor]) -> None:
    if not all(isinstance(parameter, Tensor) and parameter.is_leaf for parameter in parameters):
        raise ValueError("an optimizer takes leaf tensors, such as model.parameters()")
    if not parameters:
        raise ValueError("the optimizer was given no parameters")
    if len(set(map(id, parameters))) < len(parameters):
        raise ValueError("a parameter was given to the optimizer twice")
    kinds = {(parameter.device, parameter.dtype) for parameter in parameters}
    if len(kinds) > 1 or parameters[0].dtype not in (dtypes.float32, dtypes.float64):
        raise ValueError("parameters must be all float32 or all float64, on one device; for 16 bits use autocast")


def require_within(name: str, value: float, below: float = float("inf")) -> float:
    if not 0 <= value < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}")
    return value
