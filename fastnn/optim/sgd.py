"""Stochastic gradient descent, with momentum."""

import numpy as np

from fastnn.ops.update import Rule
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.optimizer import Group, Parameters, require_within


def _sgd(
    value: np.ndarray,
    g: np.ndarray,
    states: list[np.ndarray],
    settings: list[float],
    lr: float,
    updates: float,
) -> None:
    (velocity,), (momentum, dampening, weight_decay, nesterov) = states, settings
    if weight_decay:
        g += weight_decay * value
    velocity *= momentum
    velocity += g * (1 - dampening) if dampening and momentum and updates > 1 else g
    value -= lr * (g + momentum * velocity if nesterov else velocity)


class SGD(FusedOptimizer):
    rule = Rule("Sgd", ("momentum_buffer",), _sgd)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **others: object,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov}, **others)

    def settings_of(self, group: Group) -> list[float]:
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs momentum, and no dampening")
        return [require_within(key, group[key]) for key in ("momentum", "dampening", "weight_decay", "nesterov")]
