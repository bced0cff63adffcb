"""Mixed precision in a plain loop, with the names of `torch.amp`."""

from collections.abc import Mapping
from typing import Any, Protocol

from fastnn.core.modes import autocast
from fastnn.core.tensor import Tensor
from fastnn.ops.functions import stack

__all__ = ["GradScaler", "autocast"]


class _Optimizer(Protocol):
    param_groups: list[dict[str, Any]]

    def step(self) -> object: ...


class GradScaler:
    """Scales the loss so that float16 gradients do not vanish, and skips the steps at which they overflow.

    As in PyTorch, `step` waits for the device to learn which it is.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._scale, self._growth_factor, self._backoff_factor = init_scale, growth_factor, backoff_factor
        self._growth_interval, self._enabled, self._good_steps = growth_interval, enabled, 0
        self._finite: dict[_Optimizer, bool] = {}  # for each optimizer whose gradients have been unscaled

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._scale if self._enabled else 1.0

    def scale(self, outputs: Tensor) -> Tensor:
        return outputs * self._scale if self._enabled else outputs

    def unscale_(self, optimizer: _Optimizer) -> None:
        if not self._enabled:
            return
        if optimizer in self._finite:
            raise RuntimeError("this optimizer's gradients were unscaled already: call update() after each step")
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        finite = [each.grad.div_(self._scale).isfinite().all() for each in parameters if each.grad is not None]
        self._finite[optimizer] = not finite or bool(stack(finite).all())

    def step(self, optimizer: _Optimizer) -> None:
        if optimizer not in self._finite:
            self.unscale_(optimizer)
        if self._finite.get(optimizer, True):
            optimizer.step()

    def update(self, new_scale: float | None = None) -> None:
        finite, self._finite = all(self._finite.values()), {}
        if new_scale is not None:
            self._scale = new_scale
            return
        self._good_steps = (self._good_steps + 1) % self._growth_interval if finite else 0
        self._scale *= self._backoff_factor if not finite else 1 if self._good_steps else self._growth_factor

    def state_dict(self) -> dict[str, float]:
        return {"scale": self._scale, "_growth_tracker": self._good_steps} if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        if self._enabled:
            self._scale, self._good_steps = state_dict["scale"], int(state_dict["_growth_tracker"])
