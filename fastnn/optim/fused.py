"""Our own optimizers, which update all parameters in one kernel. Each gives a `Rule` and its settings."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fastnn.core import arrays, dtypes, overlap
from fastnn.core.arrays import Formula
from fastnn.core.backend import Array
from fastnn.core.modes import enable_grad, modes
from fastnn.core.tensor import Tensor
from fastnn.ops.update import Control, GradScaling, Rule, Segments, apply_update, unscale_and_clip
from fastnn.optim.flat import FlatBuffers
from fastnn.optim.optimizer import Closure, Group, Optimizer, Parameters, StateDict, refuse_unsupported, require_within

_CLIPPED = Formula(
    lambda g, limit, multiplier, applied: np.where(applied, np.clip(g, -limit / multiplier, limit / multiplier), g)
)


class FusedOptimizer(Optimizer):
    rule: Rule
    clip_value: float | None = None  # the limit on each element of the gradient, in `scaled_step`
    in_trainer = False  # whether the step under way is the trainer's
    replayable = True  # the update does the same on the device every time, and nothing on the host
    _has_stepped = False

    def __init__(self, params: Parameters, defaults: Group, **others: object) -> None:
        super().__init__(params, defaults, **others)
        self._state: defaultdict[Tensor, StateDict] = defaultdict(dict)
        self._pack()

    def _pack(self) -> None:
        for group in self.param_groups:
            refuse_unsupported(type(self).__name__, group, strict=False)
        kinds = {(parameter.device, parameter.dtype) for parameter in self._parameters()}
        if len(kinds) > 1 or kinds.pop()[1] not in (dtypes.float32, dtypes.float64):
            raise ValueError("parameters must be all float32 or all float64, on one device; for 16 bits use autocast")
        self._uploaded = self._settings_table()
        self.flat = FlatBuffers([group["params"] for group in self.param_groups], len(self.rule.states))
        self.backend = self.flat.parameters[0].backend
        control = np.zeros(len(Control), self.flat.values.dtype)
        control[[Control.RATE, Control.LOSS_SCALE, Control.MULTIPLIER, Control.APPLIED]] = 1
        self.control = self.backend.upload(control)
        self._settings = self.backend.upload(np.array(self._uploaded, control.dtype))
        self._shown: dict[Tensor, dict[str, Tensor]] = {}  # the views that `state` has handed out

    @property
    def state(self) -> defaultdict[Tensor, StateDict]:
        """Live views of the flat buffers. As in PyTorch it is empty before the first step."""
        for index, parameter in enumerate(self.flat.parameters if self._has_stepped and not self._shown else ()):
            views = {kind: self.flat.view(self.flat.states[row], index) for row, kind in enumerate(self.rule.states)}
            self._shown[parameter] = {kind: Tensor(view) for kind, view in views.items()}
            self._shown[parameter]["step"] = Tensor(self.slot(Control.UPDATES))
            self._state[parameter].update(self._shown[parameter])
        return self._state

    def _take_in_state(self) -> None:
        """What the user has assigned to an entry of `state` is copied in; what was deleted starts again from zero."""
        for parameter, views in self._shown.items():
            entries = self._state[parameter]
            for kind, view in views.items():
                if entries.get(kind) is not view:
                    entries[kind] = view.copy_(entries.get(kind, 0))

    def add_param_group(self, param_group: Group) -> None:
        if self._has_stepped:
            raise NotImplementedError(
                f"{type(self).__name__} counts its updates once for all parameters, so a group cannot join after the "
                "first step: make a second optimizer for it"
            )
        super().add_param_group(param_group)
        self._pack()

    def settings_of(self, group: Group) -> list[float]:
        """The numbers that the rule reads, after the rate. Raises ValueError for values that make no sense."""
        raise NotImplementedError

    def _settings_table(self) -> list[list[float]]:
        for group in self.param_groups:
            require_within("lr", group["lr"])
        return [[group["lr"], *self.settings_of(group)] for group in self.param_groups]

    def step(self, closure: Closure | None = None) -> Tensor | None:
        with enable_grad():
            loss = closure() if closure else None
        first = self.flat.parameters[0]
        if not self._has_stepped and (first.backend, first.dtype) != (self.backend, self.control.dtype):
            self._pack()  # the model was moved after this optimizer was made
        if modes.recorder:
            modes.recorder.flush()
        if modes.kernel_recorder:
            modes.kernel_recorder.before_each_run.append(self._send_settings)
        else:
            self._send_settings()
        segments, self.in_trainer = self.flat.gather_gradients(), False
        overlap.before_write(self.flat.values)
        arrays.store(arrays.Destination(self.slot(Control.UPDATES), add=True), 1)
        arrays.assign(self.control[Control.MULTIPLIER : Control.APPLIED + 1], 1)
        self._apply(segments)
        return loss

    def _send_settings(self) -> None:
        self._take_in_state()
        self._has_stepped = True
        if (table := self._settings_table()) != self._uploaded:
            self.backend.write(self._settings, np.array(table, self.control.dtype))
            self._uploaded = table

    def scaled_step(self, totals: Array, grad_scaling: GradScaling) -> None:
        """The trainer's step: it unscales, clips and skips what is not finite, all on the device."""
        segments, gradients, self.in_trainer = self.flat.gather_gradients(), self.flat.gradients, True
        unscale_and_clip(gradients, totals, self.control, grad_scaling)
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

    def host_state(self) -> dict[str, np.ndarray]:
        """What a checkpoint must keep besides `state_tensors`, and whose names or shapes may change in a run."""
        return {}

    def load_host_state(self, values: Mapping[str, np.ndarray]) -> None:
        """`values` holds what `host_state` gave, among other things."""

    def state_dict(self) -> StateDict:
        self._take_in_state()
        return {"state": self.state_tensors(), "param_groups": self._group_settings()}

    def load_state_dict(self, state_dict: StateDict) -> None:
        own, given = self.state_tensors(), state_dict["state"]
        if {name: each.shape for name, each in own.items()} != {name: each.shape for name, each in given.items()}:
            raise ValueError("the saved state is from another kind of optimizer, or from other parameters")
        for name, tensor in own.items():
            tensor.copy_(given[name])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)
        self._has_stepped = True
