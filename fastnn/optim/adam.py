"""Adam, and AdamW, which decays the weights apart from the gradient."""

import math
from typing import Any

import numpy as np

from fastnn.ops.update import Rule
from fastnn.optim.optimizer import Optimizer, Parameters, require_within


def _adam(
    value: np.ndarray,
    g: np.ndarray,
    states: list[np.ndarray],
    settings: list[float],
    lr: float,
    updates: float,
) -> None:
    mean, square = states
    rate1, rate2, log_beta1, log_beta2, eps, l2, decay = settings
    if l2:
        g += l2 * value
    mean += rate1 * (g - mean)
    square += rate2 * (np.square(g, out=g) - square)
    correction1, correction2 = -math.expm1(updates * log_beta1), math.sqrt(-math.expm1(updates * log_beta2))
    step = np.sqrt(square, out=g)
    step += eps * correction2
    np.divide(mean, step, out=step)
    step *= lr * correction2 / correction1
    if decay:
        value *= 1 - lr * decay
    value -= step


class Adam(Optimizer):
    rule = Rule("Adam", ("exp_avg", "exp_avg_sq"), _adam)
    decoupled = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def settings_of(self, group: dict[str, Any]) -> list[float]:
        # 1 - beta and log(beta) keep their digits in float32, where beta itself does not.
        betas = [require_within("each of betas", beta, below=1) for beta in group["betas"]]
        logs = [math.log(beta) if beta else -math.inf for beta in betas]
        decay = require_within("weight_decay", group["weight_decay"])
        decays = (0, decay) if self.decoupled else (decay, 0)
        return [1 - betas[0], 1 - betas[1], *logs, require_within("eps", group["eps"]), *decays]


class AdamW(Adam):
    decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
