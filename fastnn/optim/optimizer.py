"""`Optimizer`, as PyTorch has it: groups of parameters, and state for each. A subclass writes `step`."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastnn.core import arrays, trees
from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor

Group = dict[str, Any]  # "params", and the settings for them
StateDict = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
Closure = Callable[[], Tensor]

required = object()  # the default of an argument that has none, in optimizers written for PyTorch


def as_groups(params: Parameters) -> list[Group]:
    """Each group's `params` become a list, without any names."""

    def listed(members: Any) -> list[Any]:
        return [members] if isinstance(members, Tensor) else [x[1] if isinstance(x, tuple) else x for x in members]

    given = listed(params)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    return [{**group, "params": listed(group["params"])} for group in groups]


class Optimizer:
    def __init__(self, params: Parameters, defaults: Group, **others: object) -> None:
        refuse_unsupported(type(self).__name__, others, strict=True)
        self.defaults = defaults
        self.param_groups = [{**defaults, **group} for group in as_groups(params)]
        _check_parameters(self._parameters())

    @functools.cached_property
    def state(self) -> defaultdict[Tensor, StateDict]:
        """By parameter: tensors, numbers, and lists of those."""
        return defaultdict(dict)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: Group) -> None:
        (group,) = as_groups([param_group])
        _check_parameters([*self._parameters(), *group["params"]])
        self.param_groups.append({**self.defaults, **group})

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                arrays.assign(parameter.grad.array, 0)

    def step(self, closure: Closure | None = None) -> Tensor | None:
        """`closure`, if given, computes the loss and its gradients; `step` returns that loss."""
        raise NotImplementedError(f"{type(self).__name__} needs a step method")

    def _group_settings(self) -> list[Group]:
        return [{key: value for key, value in group.items() if key != "params"} for group in self.param_groups]

    def state_dict(self) -> StateDict:
        """Parameters go by number."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        state = {numbers.get(key, key): values for key, values in self.state.items()}
        return {"state": state, "param_groups": self._group_settings()}

    def load_state_dict(self, state_dict: StateDict) -> None:
        parameters, groups = dict(enumerate(self._parameters())), state_dict["param_groups"]
        if len(groups) != len(self.param_groups):
            raise ValueError(f"the saved state has {len(groups)} parameter groups, not {len(self.param_groups)}")
        with no_grad():
            own = copy.deepcopy([dict(state_dict["state"]), groups])
            state, groups = trees.mapped(lambda each: each.to(parameters[0].device), own, Tensor)
        self.state.clear()
        self.state.update({parameters.get(key, key): values for key, values in state.items()})
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update(saved)


def refuse_unsupported(owner: str, options: Mapping[str, object], strict: bool) -> None:
    """PyTorch's further options. Our own updates are fused, so `fused` and `foreach` ask for nothing more."""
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


def require_within(name: str, value: float, below: float = float("inf")) -> float:
    if not 0 <= value < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}")
    return value
