"""A user's own optimizer in the trainer."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from fastnn.config.own_code import blamed_on
from fastnn.core import arrays, trees
from fastnn.core.modes import no_grad
from fastnn.core.nests import Nest, put_together, taken_apart
from fastnn.core.tensor import Tensor, tensor
from fastnn.errors import UserError
from fastnn.ops.update import Control, Rule, Segments
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.optimizer import Group, Optimizer, StateDict

_KEY = ("optimizer", "class")
_PREFIX, _LAYOUT = "own/", "own"  # in a checkpoint's optimizer file
_SAVED_ELSEWHERE = ("params", "lr", "state", "param_groups", "defaults", "_state", "_shown", "_uploaded")


class UserOptimizer(FusedOptimizer):
    """Unscales, clips and skips as ours do, and then calls the user's `step`, which is Python and runs every time."""

    rule = Rule("", (), lambda *_: None)
    replayable = False

    def __init__(self, groups: Sequence[Group], make: Callable[[list[Group]], Optimizer], file: Path) -> None:
        super().__init__([{"params": group["params"]} for group in groups], {"lr": 0})
        self.optimizer, self.file = make(list(groups)), file  # after packing, since it may keep views of the parameters
        self.flat.gather_gradients()  # takes the parameters back, if it is or holds one of our own optimizers
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._initial = [{name: _as_it_is(value) for name, value in each.items()} for each in self._holders()]
        self.host_state()  # what cannot be saved fails before training, if it is there already

    def settings_of(self, group: Group) -> list[float]:
        return []

    def _apply(self, segments: Segments) -> None:
        control, gradients = self.backend.download(self.control), self.flat.gradients
        if not control[Control.APPLIED]:
            return
        arrays.pointwise(arrays.MULTIPLY, gradients, self.slot(Control.MULTIPLIER), out=gradients)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * float(control[Control.RATE])
        with blamed_on(self.file, _KEY), no_grad():
            self.optimizer.step()
        self.flat.gather_gradients()  # takes in the parameters whose .data was assigned to
        self.flat.refresh_half_copy()

    def _holders(self) -> list[StateDict]:
        """Where, besides `state`, an optimizer may keep something: in its attributes, and in its groups."""
        return [vars(self.optimizer), *self.optimizer.param_groups]

    def _optimizers(self) -> list[tuple[str, Optimizer]]:
        """The user's, and any that it wraps."""
        inner = [(f"self.{name}", each) for name, each in vars(self.optimizer).items() if isinstance(each, Optimizer)]
        return [("self", self.optimizer), *inner]

    def _has_changed(self, name: str, value: Nest, initial: Mapping[str, Nest]) -> bool:
        if name in _SAVED_ELSEWHERE:
            return False
        if tensors := trees.leaves(value, Tensor):  # they may have changed in place
            return not any(each.requires_grad for each in tensors)
        return name not in initial or (value is not initial[name] and value != initial[name])

    def host_state(self) -> dict[str, np.ndarray]:
        """Of attributes and settings, only those that the optimizer changes: the others follow the config."""
        changed = [
            {name: value for name, value in holder.items() if self._has_changed(name, value, initial)}
            for holder, initial in zip(self._holders(), self._initial, strict=True)
        ]
        try:
            layout, values = taken_apart({"changed": changed, **{name: _state_of(x) for name, x in self._optimizers()}})
        except TypeError as error:
            raise UserError(f"a checkpoint {error}: keep tensors and numbers in self.state[parameter]", _KEY) from None
        text = np.frombuffer(json.dumps(layout).encode(), np.uint8)
        return {_LAYOUT: text} | {_PREFIX + name: each for name, each in values.items()}

    def load_host_state(self, values: Mapping[str, np.ndarray]) -> None:
        own = {name.removeprefix(_PREFIX): each for name, each in values.items() if name.startswith(_PREFIX)}
        tensors = {name: tensor(each, device=self.backend.device) for name, each in own.items()}
        saved = put_together(json.loads(values[_LAYOUT].tobytes()), tensors)
        if len(saved["changed"]) != len(self._holders()):
            raise UserError("the checkpoint's optimizer has other parameter groups: start a new run", ("optimizer",))
        for holder, changed in zip(self._holders(), saved["changed"], strict=True):
            holder.update(changed)
        with blamed_on(self.file, _KEY):
            for name, optimizer in self._optimizers():
                optimizer.load_state_dict({**saved[name], "param_groups": optimizer.state_dict()["param_groups"]})


def _as_it_is(value: Nest) -> Nest:
    """With lists and dicts of its own, so that a change to those shows."""
    if type(value) is dict:
        return {key: _as_it_is(each) for key, each in value.items()}
    return list(map(_as_it_is, value)) if type(value) is list else value


def _state_of(optimizer: Optimizer) -> dict[str, Nest]:
    return {name: value for name, value in optimizer.state_dict().items() if name != "param_groups"}
